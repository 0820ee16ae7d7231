"""Reading a file that may be compressed, without letting it expand beyond reason."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchwire_service.core.errors import LimitError
from batchwire_service.core.sizes import human
from batchwire_service.readers.base import Context
from batchwire_service.storage.base import SourceFile

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".snappy", ".sz")

_CODECS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
# Text shrinks to a tenth or so. Small files may shrink by any amount.
_MAX_RATIO, _ALWAYS_ALLOWED = 200, 2**30


def check_size(size: int, file: SourceFile, context: Context) -> None:
    """Raises if a file has decompressed to more than `max_decompressed_size`."""
    limit = context.settings.max_decompressed_size or max(_ALWAYS_ALLOWED, _MAX_RATIO * file.size)
    if size > limit:
        raise LimitError(
            f"{file} decompresses to over {human(limit)}. "
            "If that is right, raise the dataset setting `max_decompressed_size`."
        )


class Decompressed(io.RawIOBase):
    """The content of a file, whether it is plain, gzip or zstd."""

    def __init__(self, raw: pa.NativeFile, file: SourceFile, context: Context) -> None:
        start = raw.read_at(4, 0) if file.size else b""
        codec = next((name for magic, name in _CODECS.items() if start.startswith(magic)), None)
        raw.seek(0)
        self._raw = raw
        self._stream = pa.CompressedInputStream(raw, codec) if codec else raw
        self._file = file
        self._context = context
        self._size = 0

    @property
    def done(self) -> float:
        """The share of the file that has been read."""
        return float(self._raw.tell() / max(1, self._file.size))

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Reads `size` bytes, or fewer only at the end of the content."""
        if size < 0:
            return self.readall()
        data: bytes = self._stream.read(size)
        self._size += len(data)
        self._context.tick()
        if self._stream is not self._raw:
            check_size(self._size, self._file, self._context)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def decompressed(file: SourceFile, context: Context) -> Iterator[Decompressed]:
    with file.open() as raw:
        yield Decompressed(raw, file, context)
