"""Reading every Parquet footer once, for the sizes, types and nulls of the row groups."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from batchwire_service.cache import private
from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError
from batchwire_service.readers import diagnosis, parquet
from batchwire_service.readers.base import Context
from batchwire_service.readers.column_types import StoredSchema, int96
from batchwire_service.storage import threads
from batchwire_service.storage.base import SourceFile, changed
from batchwire_service.tables.windowed import nulls

_FIRST_TAIL_BYTES = 4096
_TRAILER_BYTES = 8
_MAX_PARSED_BYTES = 8 * 2**20

# Weights decide the windows, and so the order. These may never change.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 12, "FLOAT": 4, "DOUBLE": 8}
_NARROW = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
_OFFSET_BYTES = 8


@dataclass(eq=False)
class FileSchema:
    """The schema that some files share, and what their footers say of its columns.

    Attributes:
        stored: The schema in the files.
        leaves: The innermost levels of its columns, which Parquet stores apart.
        nullable: The numbers of the leaves in or above which any file may have a null.
        weights: About how many bytes each column decodes to, in all of these files.
    """

    stored: StoredSchema
    leaves: list[nulls.Level]
    nullable: set[int] = field(default_factory=set)
    weights: Counter[str] = field(default_factory=Counter)

    @cached_property
    def owners(self) -> list[str]:
        """The column of each leaf."""
        return [str(leaf[0]) for leaf in self.leaves]


@dataclass(frozen=True)
class Footer:
    """A summary of one Parquet file's footer.

    Attributes:
        digest: The hash of the footer's bytes.
        groups: The number, rows and weight of each row group that is not empty.
        place: The start and size of the footer's copy in the file that `Footers` keeps.
    """

    file: SourceFile
    form: FileSchema
    digest: str
    groups: list[tuple[int, int, int]]
    place: tuple[int, int]


class Footers:
    """Reads a dataset's footers, and keeps copies in one file, as they may not fit in memory."""

    def __init__(self, path: Path, context: Context, claim: Callable[[int], None]) -> None:
        self._path = path
        self._context = context
        self._claim = claim
        self._forms: dict[StoredSchema, FileSchema] = {}
        self._tail_bytes = _FIRST_TAIL_BYTES
        self._parsed: dict[tuple[int, int], pq.FileMetaData] = {}
        self._lock = threading.Lock()

    def read(self, files: Sequence[SourceFile]) -> Iterator[Footer]:
        """Fetches many footers at a time, copies them, and yields their summaries in order."""
        pool = ThreadPoolExecutor(threads.CONNECTIONS, "batchwire-footer")
        fetched = ordered_map(pool, self._fetch, files, 2 * threads.CONNECTIONS)
        with contextlib.ExitStack() as stack, private.appending(self._path) as spool:
            # After an error, requests that hang are not waited for.
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            for file, raw in zip(files, fetched, strict=True):
                with diagnosis.opening(file), parquet.reader(pa.BufferReader(raw)) as opened:
                    diagnosis.refuse_encrypted(file, raw, opened.metadata, self._context.is_wanted)
                    form = self._form(StoredSchema.of(opened.schema_arrow, opened.metadata.schema))
                    groups = self._weigh(opened.metadata, form)
                self._claim(len(raw))
                place = spool.tell(), len(raw)
                spool.write(raw)
                yield Footer(file, form, xxhash.xxh3_128_hexdigest(raw), groups, place)

    def metadata(self, footer: Footer) -> pq.FileMetaData:
        """A file's whole parsed footer. The latest few are kept in memory."""
        with self._lock:
            if footer.place not in self._parsed:
                if sum(size for _, size in self._parsed) > _MAX_PARSED_BYTES:
                    self._parsed.clear()
                raw = self._raw(footer)
                stored = pq.read_metadata(pa.BufferReader(raw))
                self._parsed[footer.place] = int96.as_bytes(stored, raw)
            return self._parsed[footer.place]

    def _raw(self, footer: Footer) -> bytes:
        """A footer's bytes, from its copy. If the copy is deleted or damaged, from the file."""
        start, size = footer.place
        try:
            with self._path.open("rb") as spool:
                spool.seek(start)
                raw = spool.read(size)
        except OSError:
            raw = b""
        if xxhash.xxh3_128_hexdigest(raw) != footer.digest:
            raw = self._fetch(footer.file)
            if xxhash.xxh3_128_hexdigest(raw) != footer.digest:
                raise changed(footer.file)
        return raw

    def _fetch(self, file: SourceFile) -> bytes:
        """Reads a file's footer. Guessing its size from the last one's usually saves a request."""
        guess = min(file.size, self._tail_bytes)
        tail: bytes = file.read([(file.size - guess, guess)])[0].to_pybytes() if guess else b""
        size = int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
        if not tail.endswith(b"PAR1") or size > file.size:
            raise diagnosis.of(file) or DataError(
                f'{file} is not Parquet, or is damaged. mode = "stream" reads only Parquet: '
                "replace the file, or leave `mode` out to serve another format."
            )
        self._tail_bytes = size + size // 8
        if size > guess:
            tail = file.read([(file.size - size, size - guess)])[0].to_pybytes() + tail
        return tail[-size:]

    def _form(self, stored: StoredSchema) -> FileSchema:
        if stored not in self._forms:
            leaves = [leaf for f in stored.schema for leaf in nulls.leaves(f.type, (f.name,))]
            self._forms[stored] = FileSchema(stored, leaves)
        return self._forms[stored]

    def _weigh(self, metadata: pq.FileMetaData, form: FileSchema) -> list[tuple[int, int, int]]:
        """The number, rows and weight of each row group. A weight is about the decoded size.

        Also adds the file's weights and nulls to `form`.
        """
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        filled = [(number, group) for number, group in enumerate(groups) if group.num_rows]
        weights = [0] * len(filled)
        for leaf, owner in enumerate(form.owners):
            if not self._context.is_wanted(owner):
                continue
            column = metadata.schema.column(leaf)
            kind, optional = column.physical_type, column.max_definition_level
            width = _NARROW.get(column.converted_type) or _WIDTHS.get(kind) or column.length
            for index, (_, group) in enumerate(filled):
                chunk = group.column(leaf)
                if kind == "BYTE_ARRAY":
                    weight = chunk.total_uncompressed_size + _OFFSET_BYTES * chunk.num_values
                else:
                    weight = width * chunk.num_values
                weights[index] += weight
                form.weights[owner] += weight
                is_open = optional and leaf not in form.nullable
                if is_open and getattr(chunk.statistics, "null_count", None) != 0:
                    form.nullable.add(leaf)
        return [
            (number, group.num_rows, max(1, weight))
            for (number, group), weight in zip(filled, weights, strict=True)
        ]
