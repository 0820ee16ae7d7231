"""What a Parquet or Arrow file says of itself, read from its two ends."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.readers import arrow, diagnosis
from batchwire_service.readers.column_types import StoredSchema, int96
from batchwire_service.storage.base import Range, SourceFile
from batchwire_service.storage.staging import RemoteFile

# Most footers fit, and a request for this much takes no longer than one for less.
_END_BYTES = 2**16
# Each end is fetched again with the rows, so it is kept to a small part of a small file.
_LEAST_END_BYTES, _END_SHARE = 2**12, 128


class FileMetadata(NamedTuple):
    """What is known of a file before its rows are read."""

    is_arrow: bool
    stored: StoredSchema
    is_empty: bool

    @property
    def schema(self) -> pa.Schema:
        return self.stored.schema


def of(file: SourceFile) -> FileMetadata:
    """Reads a file's metadata, or raises with the reason why it is neither Parquet nor Arrow."""
    with diagnosis.opening(file):
        head, tail = file.read([(0, _END_BYTES if _is_named_arrow(file) else 8), end_of(file)])
        if not _is_arrow(file, bytes(head)):
            return _of_parquet(_with_footer(file, bytes(tail), b"PAR1"))
        if isinstance(file, RemoteFile):
            return _of_remote_arrow(file, bytes(head), bytes(tail))
        return _of_arrow(file.mapped())


def footer(file: SourceFile, end: pa.Buffer, columns: Sequence[str]) -> pq.FileMetaData:
    """The footer by which a Parquet file's `columns` are read, given some bytes of its `end`."""
    tail = _with_footer(file, bytes(end), b"PAR1")
    stored = pq.read_metadata(pa.BufferReader(tail))
    diagnosis.refuse_encrypted(file, tail, stored, lambda name: name in columns)
    return int96.as_bytes(stored, tail)


def end_of(file: SourceFile) -> Range:
    """The range at a file's end that is likely to hold its footer."""
    size = min(max(file.size // _END_SHARE, _LEAST_END_BYTES), _END_BYTES, file.size)
    return file.size - size, size


def _with_footer(file: SourceFile, tail: bytes, magic: bytes) -> bytes:
    """Extends a file's `tail` to hold the whole footer, whose length stands before `magic`."""
    if not tail.endswith(magic):
        return tail
    size = int.from_bytes(tail[-len(magic) - 4 : -len(magic)], "little") + len(magic) + 4
    if size > file.size:
        return tail
    # Arrow wants room for the magic at a file's start too.
    start, stop = max(0, file.size - size - 8), file.size - len(tail)
    return bytes(file.read([(start, stop - start)])[0]) + tail if start < stop else tail


def _is_named_arrow(file: SourceFile) -> bool:
    return file.relative.lower().endswith((".arrow", ".arrows", ".feather", ".ipc"))


def _is_arrow(file: SourceFile, head: bytes) -> bool:
    return head.startswith(arrow.MAGIC) or (_is_named_arrow(file) and not head.startswith(b"PAR1"))


def _of_parquet(tail: bytes) -> FileMetadata:
    with pq.ParquetFile(pa.BufferReader(tail)) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        stored = StoredSchema.of(parquet.schema_arrow, parquet.metadata.schema)
        return FileMetadata(False, stored, not any(group.num_rows for group in groups))


def _of_arrow(content: pa.Buffer) -> FileMetadata:
    with pa.BufferReader(content) as source:
        schema, chunks = arrow.opened(source)
        is_empty = not any(len(batch) for batch, _ in chunks)
        return FileMetadata(True, StoredSchema.of(schema), is_empty)


def _of_remote_arrow(file: RemoteFile, head: bytes, tail: bytes) -> FileMetadata:
    """The metadata of an Arrow file in a store, from its two ends if it is large.

    Arrow stores no count of rows, so a file far larger than its schema is taken to have some.
    """
    if file.size <= len(head):
        return _of_arrow(pa.py_buffer(head))
    if head.startswith(b"ARROW1"):
        tail = _with_footer(file, tail, b"ARROW1")
        if file.size > 4 * max(len(tail), _END_BYTES):
            return FileMetadata(True, StoredSchema.of(pa.ipc.open_file(tail).schema), False)
    elif head.startswith(b"\xff\xff\xff\xff"):
        size = 8 + int.from_bytes(head[4:8], "little")
        if file.size > 4 * max(size, _END_BYTES):
            head = head if size <= len(head) else file.head(size)
            return FileMetadata(True, StoredSchema.of(pa.ipc.open_stream(head).schema), False)
    return _of_arrow(file.staging.sparse(file, [(0, file.size)]))
