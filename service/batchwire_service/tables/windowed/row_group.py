"""Fetching and decoding some columns of one row group."""

import io
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.readers import parquet
from batchwire_service.readers.base import CHUNK_BYTES, Chunk
from batchwire_service.readers.column_types import TypeDecoder
from batchwire_service.readers.parquet_fetch import range_of
from batchwire_service.storage.base import Range, SourceFile
from batchwire_service.storage.objects import joined
from batchwire_service.tables.windowed.footers import Footer
from batchwire_service.tables.windowed.versions import FileVersions

# Two ranges this close are cheaper to fetch as one.
_GAP_BYTES = 4096


class RowGroup:
    """Fetches and decodes some columns of one row group.

    If those columns take at most `most` bytes in the file, `fetch` gets them at once. Otherwise
    `read` gets them a block at a time.

    Attributes:
        is_whole: Whether they are fetched at once.
        stored_bytes: The memory that the undecoded pages take.
    """

    def __init__(
        self,
        footer: Footer,
        versions: FileVersions,
        metadata: pq.FileMetaData,
        number: int,
        names: Collection[str],
        most: int,
    ) -> None:
        self._footer = footer
        self._metadata = metadata
        self._number = number
        group = metadata.row_group(number)
        self._rows: int = group.num_rows
        chunks = [group.column(i) for i, owner in enumerate(footer.form.owners) if owner in names]
        self._ranges = joined((range_of(chunk, footer.file.size) for chunk in chunks), _GAP_BYTES)
        self._values = sum(8 * c.num_values if _is_wide(c) else 4 * c.num_values for c in chunks)
        self._has_text = any(chunk.physical_type.endswith("BYTE_ARRAY") for chunk in chunks)
        self._source = _FetchedFile(footer.file, partial(versions.read, footer))
        size = sum(size for _, size in self._ranges)
        self.is_whole = size <= most
        self._buffer = 0 if self.is_whole else max(parquet.BUFFER_BYTES, most // 2 // len(chunks))
        self.stored_bytes = size if self.is_whole else self._buffer * len(chunks)

    def fetch(self) -> None:
        if self.is_whole:
            self._source.fetch(self._ranges)

    def read(self, decoder: TypeDecoder, columns: Sequence[str]) -> Iterator[Chunk]:
        """Yields the decoded rows in chunks. Raises if their count is not the footer's."""
        most = max(1, CHUNK_BYTES * self._rows // (self._values + 1))
        # Text may decode to far more than a footer suggests, so its chunks start small.
        rows, done = min(most, parquet.FIRST_ROWS) if self._has_text else most, 0
        with parquet.reader(self._source, self._metadata, self._buffer) as file:
            for batch in parquet.batches(
                file, self._footer.file, rows, self._number, columns, False
            ):
                done += len(batch)
                if done > self._rows:
                    break
                yield decoder(batch, self._footer.file), 1.0
                rows = parquet.resize(file, batch, rows, most)
        if done != self._rows:
            raise pa.ArrowInvalid(f"its footer counts {self._rows} rows in a group that has {done}")


class _FetchedFile(io.RawIOBase):
    """A file object for Arrow. It serves the fetched ranges from memory, and reads any others."""

    def __init__(self, file: SourceFile, read: Callable[[list[Range]], list[pa.Buffer]]) -> None:
        self._file, self._read = file, read
        self._starts: list[int] = []
        self._buffers: list[pa.Buffer] = []
        self._at = 0

    def fetch(self, ranges: list[tuple[int, int]]) -> None:
        self._starts, self._buffers = [start for start, _ in ranges], self._read(ranges)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read_buffer(self, size: int) -> pa.Buffer:
        start, size = self._at, max(0, min(size, self._file.size - self._at))
        self._at += size
        if index := bisect_right(self._starts, start):
            buffer, within = self._buffers[index - 1], start - self._starts[index - 1]
            if within + size <= buffer.size:
                return buffer.slice(within, size)
        return self._read([(start, size)])[0]

    def read(self, size: int = -1) -> memoryview:
        return memoryview(self.read_buffer(size))


def _is_wide(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.physical_type not in ("BOOLEAN", "INT32", "FLOAT")
