"""A whole file's content as mapped memory, so that its size costs no RAM."""

import errno
import mmap
import os
import shutil
import tempfile
from typing import IO, Any

import cramjam
import pyarrow as pa

from batchwire_service.readers import compression
from batchwire_service.readers.base import Context
from batchwire_service.storage.base import SourceFile

_SNAPPY_STREAM = b"\xff\x06\x00\x00sNaPpY"


def content(file: SourceFile, context: Context) -> pa.Buffer:
    """The file itself, or a temporary copy if it is gzip, zstd or a Snappy stream."""
    with file.open() as opened:
        start = opened.read(len(_SNAPPY_STREAM))
    if start == _SNAPPY_STREAM:
        return _snappy_stream(file.mapped(), file, context)
    if file.relative.lower().endswith((".gz", ".gzip", ".zst", ".zstd")):
        with compression.decompressed(file, context) as stream:
            return spooled(stream, context)
    return file.mapped()


def spooled(stream: Any, context: Context) -> pa.Buffer:
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        shutil.copyfileobj(stream, copy, 2**20)
        return _mapped(copy)


def snappy_block(stored: pa.Buffer, file: SourceFile, context: Context) -> pa.Buffer:
    """Snappy's raw format, which can only be decompressed whole."""
    size = cramjam.snappy.decompress_raw_len(memoryview(stored))
    compression.check_size(size, file, context)
    with tempfile.TemporaryFile(dir=context.scratch) as copy:
        # Really written, because a full disk would otherwise show only as a crash in the mapping.
        for start in range(0, size, 2**20):
            copy.write(bytes(min(2**20, size - start)))
        result = _mapped(copy)
    cramjam.snappy.decompress_raw_into(memoryview(stored), memoryview(result))
    return result


def _snappy_stream(stored: pa.Buffer, file: SourceFile, context: Context) -> pa.Buffer:
    """Snappy expands 22 times at the most, so it is safe to check the size afterwards."""
    with tempfile.NamedTemporaryFile(dir=context.scratch) as copy:
        try:
            cramjam.snappy.decompress_into(memoryview(stored), cramjam.File(copy.name))
        except cramjam.DecompressionError as error:
            # cramjam reports a full disk as it does a damaged file.
            for number in (errno.ENOSPC, errno.EDQUOT):
                if f"(os error {number})" in str(error):
                    raise OSError(number, os.strerror(number)) from error
            raise
        compression.check_size(copy.seek(0, os.SEEK_END), file, context)
        return _mapped(copy)


def _mapped(file: IO[bytes]) -> pa.Buffer:
    file.flush()
    return pa.py_buffer(mmap.mmap(file.fileno(), 0) if file.tell() else b"")
