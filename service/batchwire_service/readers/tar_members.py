"""The members of a tar shard that belong to samples, by WebDataset's rules.

A member's key is its path up to the first dot of its name. The rest, in lower case, is its field.
"""

import gzip
import io
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from batchwire_service.core.errors import DataError
from batchwire_service.readers import compression
from batchwire_service.readers.base import Context
from batchwire_service.storage.base import SourceFile

_METADATA = re.compile(r"__[^/]*__($|/)")


class TarMember(NamedTuple):
    """One file of a sample.

    Attributes:
        content: Reads the file's bytes. It works only until the next member is taken.
        done: The share of the shard that has been read.
    """

    key: str
    field: str
    content: Callable[[], bytes]
    done: float


def members(file: SourceFile, context: Context) -> Iterator[TarMember]:
    with (
        compression.decompressed(file, context) as stream,
        tarfile.open(fileobj=stream, mode="r|", bufsize=2**16, tarinfo=_Strict) as tar,
    ):
        while member := tar.next():
            # It would otherwise remember every member.
            vars(tar)["members"].clear()
            path = member.name.removeprefix("./")
            folder, slash, name = path.rpartition("/")
            stem, _, field = name.partition(".")
            if not stem or not field or member.isdir() or "__MACOSX" in folder:
                continue
            if _METADATA.match(path):
                continue
            if not member.isfile():
                # WebDataset passes over it, which would lose a value.
                raise DataError(
                    f"{member.name} in {file} is a link or a device, and has no content. "
                    "Make the shard again with `tar --dereference --hard-dereference`."
                )
            context.check_row(member.size, f"{member.name} in {file}")
            content = partial(_content, tar, member)
            yield TarMember(folder + slash + stem, field.lower(), content, stream.done)


class Decompressor:
    """Applies the `decompress` setting to one shard's members, within the size limits."""

    def __init__(self, file: SourceFile, context: Context) -> None:
        self._file = file
        self._context = context
        self._size = 0

    def extension(self, field: str) -> str:
        """The extension that gives a field's type: its last, or the one before a removed `.gz`."""
        return f".{field}"[: -3 if self._applies(field) else None].rpartition(".")[2]

    def __call__(self, key: str, field: str, content: bytes) -> bytes:
        if not self._applies(field):
            return content
        result = io.BytesIO()
        try:
            with gzip.open(io.BytesIO(content)) as stream:
                while size := result.write(stream.read(2**16)):
                    self._size += size
                    self._context.check_row(result.tell(), f"{key}.{field} in {self._file}")
                    compression.check_size(self._size, self._file, self._context)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"it cannot be decompressed ({error})") from error
        return result.getvalue()

    def _applies(self, field: str) -> bool:
        return self._context.settings.decompress and f".{field}".endswith(".gz")


class _Strict(tarfile.TarInfo):
    """Makes a damaged or missing header an error. `tarfile` takes it for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(f"it is cut short or damaged ({error})") from error


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    opened = tar.extractfile(member)
    return opened.read() if opened else b""
