"""A whole file's content as mapped memory, so that its size costs no RAM."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import cramjam
import pyarrow as pa

from batchwire_service.readers import compression
from batchwire_service.readers.base import Context
from batchwire_service.storage.base import SourceFile

_SNAPPY_STREAM = b"\xff\x06\x00\x00sNaPpY"
_STREAMED = (".gz", ".gzip", ".zst", ".zstd")
_PIECE_BYTES = 2**20


def content(file: SourceFile, context: Context) -> pa.Buffer:
    """Maps a file, or a decompressed temporary copy if it is gzip, zstd or a Snappy stream."""
    with file.open() as opened:
        magic = opened.read(len(_SNAPPY_STREAM))
    if magic == _SNAPPY_STREAM:
        return _mapped(_snappy_stream(file, context), context)
    if file.relative.lower().endswith(_STREAMED):
        with compression.decompressed(file, context) as stream:
            return spooled(stream, context)
    return file.mapped()


def start(file: SourceFile, size: int, context: Context) -> bytes:
    """The first `size` bytes of a file's content. Only a Snappy stream is decompressed whole."""
    if file.relative.lower().endswith(_STREAMED):
        with compression.decompressed(file, context) as stream:
            return stream.read(size)
    head = file.head(size)
    return bytes(content(file, context)[:size]) if head.startswith(_SNAPPY_STREAM) else head


def spooled(stream: Any, context: Context) -> pa.Buffer:
    """Copies a stream to a temporary file, and maps that."""
    return _mapped(iter(lambda: stream.read(_PIECE_BYTES), b""), context)


def snappy_block(stored: pa.Buffer, file: SourceFile, context: Context) -> pa.Buffer:
    """Decompresses Snappy's raw format, which cannot be streamed, into a temporary file."""
    size = cramjam.snappy.decompress_raw_len(memoryview(stored))
    compression.check_size(size, file, context)
    # Really written, because a full disk would otherwise show only as a crash in the mapping.
    zeros = (bytes(min(_PIECE_BYTES, size - at)) for at in range(0, size, _PIECE_BYTES))
    result = _mapped(zeros, context)
    cramjam.snappy.decompress_raw_into(memoryview(stored), memoryview(result))
    return result


def _snappy_stream(file: SourceFile, context: Context) -> Iterator[memoryview]:
    """Decompresses Snappy's framed format a chunk at a time, so that the size can be limited."""
    stored, at, size = memoryview(file.mapped()), 0, 0
    while at < len(stored):
        # A chunk begins with its type and three bytes of length.
        end = at + 4 + int.from_bytes(stored[at + 1 : at + 4], "little")
        piece = memoryview(cramjam.snappy.decompress(_SNAPPY_STREAM + stored[at:end]))
        at, size = end, size + len(piece)
        compression.check_size(size, file, context)
        context.tick()
        yield piece


def _mapped(pieces: Iterable[bytes | memoryview], context: Context) -> pa.Buffer:
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        copy.writelines(pieces)
        copy.flush()
        return pa.py_buffer(mmap.mmap(copy.fileno(), 0) if copy.tell() else b"")
