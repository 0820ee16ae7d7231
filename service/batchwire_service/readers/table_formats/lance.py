"""Lance tables, through `pylance`."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from posixpath import basename
from typing import Any

import lance

from batchwire_service.cache import layout
from batchwire_service.core.concurrency import read_ahead
from batchwire_service.readers import huggingface
from batchwire_service.readers.base import CHUNK_BYTES, Chunk, Context, Part, numbered
from batchwire_service.readers.table_formats import object_store
from batchwire_service.readers.table_formats.base import Snapshot, TableFolder, as_number
from batchwire_service.storage.base import SourceFile

_RETRIES = {"client_max_retries": "5", "client_retry_timeout": "20"}
# A scan holds a page of each column, and pages grow with their files, up to some MiB.
_ROWS_A_SCAN = 2**17
# By default it reads ahead by gigabytes.
_SCAN: dict[str, Any] = {
    "batch_size": 2**15,
    "batch_size_bytes": CHUNK_BYTES,
    "batch_readahead": 2,
    "fragment_readahead": 4,
    "io_buffer_size": 4 * CHUNK_BYTES,
    "scan_in_order": True,
    # Otherwise a blob column gives where its bytes lie.
    "blob_handling": "all_binary",
}


def load(folder: TableFolder) -> Snapshot:
    options = object_store.options(folder)
    with _trusting(os.environ.get("AWS_CA_BUNDLE") if options else None):
        table = lance.dataset(
            object_store.url(folder),
            storage_options=options | _RETRIES,
            metadata_cache_size_bytes=2 * CHUNK_BYTES,
        )
    if (wanted := folder.settings.version) is not None:
        tags = table.tags.list()
        numbers = sorted((each["version"] for each in table.version_refs()), reverse=True)
        version = wanted if wanted in tags else as_number(wanted)
        if version is None or version not in (*tags, *numbers):
            raise folder.no_version([*sorted(tags), *numbers])
        table = table.checkout_version(version)
    return _LanceSnapshot(folder, table)


@contextlib.contextmanager
def _trusting(bundle: str | None) -> Iterator[None]:
    """Makes Lance trust a CA bundle while it opens a table. It takes that only from a variable."""
    if not bundle:
        yield
        return
    before, os.environ["SSL_CERT_FILE"] = os.environ.get("SSL_CERT_FILE"), bundle
    try:
        yield
    finally:
        del os.environ["SSL_CERT_FILE"]
        os.environ.update({} if before is None else {"SSL_CERT_FILE": before})


class _LanceSnapshot(Snapshot):
    """A version whose rows the library reads, fragment by fragment."""

    def __init__(self, folder: TableFolder, table: lance.LanceDataset) -> None:
        self._folder = folder
        self._table = table
        self._schema = table.scanner(**_SCAN).projected_schema.with_metadata(
            table.schema.metadata or {}
        )
        self.version = str(table.version)
        # Newer writers count down, so that a listing begins with the latest.
        names = f"{table.version}.manifest", f"{2**64 - 1 - table.version:020}.manifest"
        own = (file for file in folder.marks if basename(file.relative) in names)
        self.record = next(own, folder.marks[0])
        self.facts = layout.schema_text(self._schema)
        # Data and deletion files have random names, and are never written again.
        self._described = {}
        for fragment in table.get_fragments():
            described = fragment.metadata.to_json()
            size = sum(file["file_size_bytes"] or 0 for file in described["files"])
            name = f"fragment {fragment.fragment_id}"
            known = f"data/{basename(described['files'][0]['path'])}"
            unit = replace(self.record, relative=name, size=size, times=(), known_as=known)
            self._described[unit] = json.dumps(described, sort_keys=True, default=str)
        self.units = list(self._described)

    def facts_of(self, unit: SourceFile) -> object:
        return self._described.get(unit)

    @cached_property
    def _fragments(self) -> dict[SourceFile, range]:
        """The rows that each unit stands for."""
        counts = (fragment.count_rows() for fragment in self._table.get_fragments())
        spans = pairwise(accumulate(counts, initial=0))
        return {unit: range(*span) for unit, span in zip(self.units, spans, strict=True)}

    def parts(self, files: Sequence[SourceFile], context: Context) -> list[Part]:
        media = huggingface.media_columns(self._schema, context.is_decoded)
        schema = huggingface.with_features(self._schema, media)
        fragments = self._folder.call(lambda: self._fragments, context.tick)
        reads = (partial(self._read, fragments.get(file, range(0)), context) for file in files)
        return [Part(f, f.size, schema, read) for f, read in zip(files, reads, strict=True)]

    def _read(self, rows: range, context: Context, names: Sequence[str]) -> Iterator[Chunk]:
        media, done = huggingface.media_columns(self._schema, context.is_decoded), 0
        batches = read_ahead(
            batch
            for start in rows[::_ROWS_A_SCAN]
            for batch in self._table.scanner(
                list(names),
                offset=start,
                limit=min(_ROWS_A_SCAN, rows.stop - start),
                with_row_address=True,
                **_SCAN,
            ).to_batches()
        )
        while (batch := self._folder.call(lambda: next(batches, None), context.tick)) is not None:
            done += len(batch)
            # The lower half of an address is the row's place in its fragment.
            numbers = batch.column("_rowaddr").to_numpy() % 2**32
            batch = numbered(huggingface.unwrap(batch.drop_columns("_rowaddr"), media), numbers)
            yield batch, done / max(len(rows), done, 1)
        if done != len(rows):
            raise self._folder.error(
                f"it counts {len(rows)} rows but holds {done}", "Check that the table is whole."
            )
