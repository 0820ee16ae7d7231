"""A whole file's content as mapped memory, so that its size costs no RAM."""

import mmap
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import cramjam
import pyarrow as pa

from batchwire_service.readers import compression
from batchwire_service.readers.base import Context
from batchwire_service.storage.base import SourceFile

_SNAPPY_STREAM = b"\xff\x06\x00\x00sNaPpY"
_STREAMED = (".gz", ".gzip", ".zst", ".zstd")


def content(file: SourceFile, context: Context) -> pa.Buffer:
    """Maps a file, or a decompressed temporary copy if it is gzip, zstd or a Snappy stream."""
    with file.open() as opened:
        magic = opened.read(len(_SNAPPY_STREAM))
    if magic == _SNAPPY_STREAM:
        return _snappy_stream(file.mapped(), file, context)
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
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        shutil.copyfileobj(stream, copy, 2**20)
        return _mapped(copy)


def snappy_block(stored: pa.Buffer, file: SourceFile, context: Context) -> pa.Buffer:
    """Decompresses Snappy's raw format, which cannot be streamed, into a temporary file."""
    size = cramjam.snappy.decompress_raw_len(memoryview(stored))
    compression.check_size(size, file, context)
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        # Really written, because a full disk would otherwise show only as a crash in the mapping.
        for at in range(0, size, 2**20):
            copy.write(bytes(min(2**20, size - at)))
        result = _mapped(copy)
    cramjam.snappy.decompress_raw_into(memoryview(stored), memoryview(result))
    return result


def _snappy_stream(stored: pa.Buffer, file: SourceFile, context: Context) -> pa.Buffer:
    """Decompresses Snappy's framed format into a temporary file.

    cramjam does so in one call, so it writes through a pipe, where the size can be limited.
    """
    reading, writing = os.pipe()

    def decompress() -> None:
        with os.fdopen(writing, "wb"):
            path = f"/dev/fd/{writing}"
            cramjam.snappy.decompress_into(memoryview(stored), cramjam.File(path, read=False))

    with ThreadPoolExecutor(1) as pool, os.fdopen(reading, "rb") as pipe:
        done = pool.submit(decompress)
        with tempfile.TemporaryFile(dir=context.scratch) as copy:
            while copy.write(pipe.read(2**20)):
                compression.check_size(copy.tell(), file, context)
                context.tick()
            done.result()
            return _mapped(copy)


def _mapped(file: IO[bytes]) -> pa.Buffer:
    file.flush()
    return pa.py_buffer(mmap.mmap(file.fileno(), 0) if file.tell() else b"")
