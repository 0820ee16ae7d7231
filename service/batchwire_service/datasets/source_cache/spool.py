"""The listing of a spool, and the reader by which its files are prepared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_service.cache import layout
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.readers import arrow
from batchwire_service.readers.base import Chunk, Context, FileReader
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.local import LocalFile

# A file's size, the hash of its bytes, and the source's number for its first row.
Written = tuple[int, int, int]


def file_name(number: int) -> str:
    return f"rows-{number:06}.arrow"


class Spool(NamedTuple):
    """The listing of a spool, which is saved as JSON and outlives the files.

    Attributes:
        schema: The last file's schema in base64. The rows of all files fit it.
    """

    schema: str
    files: Sequence[Written]

    def found(self, source: str, folder: Path) -> DatasetFiles:
        """Lists the spool's files in `folder` as a dataset, so that they can be prepared."""
        files: list[SourceFile] = [
            _SpooledFile(file_name(n), size, (digest,), str(folder / file_name(n)), source, first)
            for n, (size, digest, first) in enumerate(self.files)
        ]
        content = xxhash.xxh3_64_hexdigest(str([file.times for file in files]).encode())
        reader = partial(_SpoolReader, self.schema)
        return DatasetFiles(
            "source", reader, {"": files}, facts=self.schema, version=content, is_portable=True
        )


@dataclass(frozen=True)
class _SpooledFile(LocalFile):
    """A file of a spool. Errors name the source's rows, since the file is gone by then."""

    source: str
    first_row: int

    def __str__(self) -> str:
        start = f" from its row {self.first_row} on" if self.first_row else ""
        return f"the source {self.source}{start}"

    def origin(self) -> tuple[None, int]:
        return None, self.first_row


class _SpoolReader(FileReader):
    """Reads every file under the last one's schema, whose metadata marks tuples and bfloat16."""

    partitioned = False

    def __init__(self, schema: str, files: Sequence[SourceFile], context: Context) -> None:
        super().__init__(files, context)
        settings = context.settings
        # These settings give columns names of their own, so a row is a dict from then on.
        is_named = bool(settings.rename or settings.tokenize or settings.pack)
        fields = layout.schema_in(schema)
        self._schema = pa.schema(_with_hint(field, is_named) for field in fields)

    def schema(self, file: SourceFile) -> pa.Schema:
        return self._schema

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        with pa.BufferReader(file.mapped()) as source:
            held = arrow.opened(source)[0].names
        lacking = [name for name in columns if name not in held]
        for batch, done in arrow.read(file, [name for name in columns if name in held] or held[:1]):
            for name in lacking:
                batch = batch.append_column(name, pa.nulls(len(batch)))
            yield batch, done


def _with_hint(field: pa.Field, is_named: bool) -> pa.Field:
    """Marks a column of bfloat16 arrays at its top too, where `types` and the fingerprint look."""
    kind, hint = field.type, stats_of(field)
    leaf = hint
    while nesting.is_list(kind):
        kind, leaf = kind.value_type, leaf.children[0]
    member_of = None if is_named else hint.member_of
    return replace(hint, bfloat16=leaf.bfloat16, member_of=member_of).attach(field)
