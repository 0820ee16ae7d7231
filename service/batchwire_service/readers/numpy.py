"""`.npy` and `.npz`. The `.npy` files of one folder are the columns of one table."""

import io
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import IO

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers import arrays, compression, spool
from batchwire_service.readers.base import Chunk, Part, Reader, Unit
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

MAGIC = np.lib.format.MAGIC_PREFIX
JOIN = (
    'To join shards of tokens, set format = "tokens". To join others, give them one name, each in '
    "a folder of its own."
)


class _NoHeaderError(ValueError):
    """A file that should be `.npy` does not begin with NumPy's header."""


def _tables(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    """Groups files into tables: each archive alone, and the other files by their folder."""
    tables: dict[PurePosixPath, list[SourceFile]] = {}
    for file, is_archive in zip(files, sources.each(_is_archive, files), strict=True):
        path = PurePosixPath(file.relative)
        tables.setdefault(path if is_archive else path.parent, []).append(file)
    return list(tables.values())


class Numpy(Reader):
    """The reader of `.npy` and `.npz` files."""

    unit = Unit(
        "folder(s) of .npy files or .npz file(s)",
        "save the rows in more of them, since the .npy files of one folder are one table",
        _tables,
    )

    def parts(self) -> list[Part]:
        return list(map(self._part, _tables(self.files)))

    def _part(self, files: list[SourceFile]) -> Part:
        outlines = self._arrays(files, None)
        where = files[0] if len(files) == 1 else f"the folder of {files[0]}"
        advice = f" {JOIN}" if len(files) > 1 and are_shards(outlines) else ""
        schema = arrays.schema_of(outlines, where, self.context, advice)
        return Part(files[0], sum(f.size for f in files), schema, partial(self._read, files))

    def _read(self, files: list[SourceFile], columns: Sequence[str]) -> Iterator[Chunk]:
        loaded = self._arrays(files, columns)
        return arrays.chunks({name: loaded[name] for name in columns})

    def _arrays(self, files: list[SourceFile], columns: Sequence[str] | None) -> dict[str, Array]:
        """The files' arrays, mapped. Without `columns`, only their shapes and dtypes are real."""
        found: dict[str, Array] = {}
        for file in files:
            with file_errors(file):
                found |= (self._load_archive if _is_archive(file) else self._load)(file, columns)
        return found

    def _load(self, file: SourceFile, columns: Sequence[str] | None) -> dict[str, Array]:
        name = PurePosixPath(file.relative).name
        name = name[: name.lower().rfind(".npy")] if ".npy" in name.lower() else name
        if columns is not None:
            is_read = name in columns
            return {name: from_bytes(spool.content(file, self.context), file)} if is_read else {}
        with compression.decompressed(file, self.context) as stream:
            try:
                return {name: self._outline(io.BufferedReader(stream), name, file)}
            except _NoHeaderError:
                raise DataError(
                    f'{file} has no NumPy header. If it holds raw tokens, set format = "tokens" '
                    'and give their type in `dtype`, such as dtype = "uint16".'
                ) from None

    def _load_archive(self, file: SourceFile, columns: Sequence[str] | None) -> dict[str, Array]:
        found = {}
        with file.open() as opened, _archive(opened) as archive:
            compression.check_size(sum(m.file_size for m in archive.infolist()), file, self.context)
            for member in archive.namelist():
                name, where = member.removesuffix(".npy"), f"{member} in {file}"
                with file_errors(where), archive.open(member) as content:
                    if columns is None:
                        found[name] = self._outline(content, name, file)
                    elif name in columns:
                        copy = spool.spooled(content, self.context)
                        found[name] = from_bytes(copy, where)
        return found

    def _outline(self, stream: IO[bytes], name: str, file: SourceFile) -> Array:
        """A stand-in with an array's shape and dtype, made from its header alone."""
        shape, _, dtype = header(stream)
        if self.context.is_wanted(name):
            _refuse_objects(dtype, f"{name!r} in {file}")
        return np.broadcast_to(np.zeros((), dtype), shape)


def are_shards(names: Iterable[str]) -> bool:
    """Whether any two of these names differ only in their numbers."""
    distinct = set(names)
    return len({re.sub("[0-9]+", "0", name) for name in distinct}) < len(distinct)


def from_bytes(content: pa.Buffer | bytes, where: object) -> Array:
    """A view of the array in the content of an `.npy` file."""
    with pa.BufferReader(content) as stream:
        shape, fortran, dtype = header(stream)
        start = stream.tell()
    _refuse_objects(dtype, where)
    if (end := start + math.prod(shape) * dtype.itemsize) > len(content):
        raise ValueError(
            f"it is cut short: {dtype} of the shape {shape} takes {end:,} bytes with the header, "
            f"and it has {len(content):,}"
        )
    refuse_second_array(content, end)
    flat = np.frombuffer(content, dtype, math.prod(shape), start)
    return flat.reshape(shape, order="F" if fortran else "C")


def refuse_second_array(content: pa.Buffer | bytes, end: int) -> None:
    """Raises if an array begins at `end`, as `np.save` leaves when given one open file twice."""
    if bytes(memoryview(content)[end : end + len(MAGIC)]) == MAGIC:
        raise ValueError(
            f"it has a second array after the first, from byte {end:,}, and each needs a file of "
            "its own"
        )


def header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """Reads an `.npy` header: the shape, whether it is in Fortran order, and the dtype."""
    start = stream.read(len(MAGIC) + 2)
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise _NoHeaderError("it has no NumPy header")
    try:
        if start[len(MAGIC) :] == b"\1\0":
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        raise ValueError(f"its header is cut short or damaged ({error})") from error


def _archive(opened: pa.NativeFile) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(opened)
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut short or damaged, and has no zip directory") from error


def _refuse_objects(dtype: np.dtype[np.generic], where: object) -> None:
    if dtype.hasobject:
        raise DataError(
            f"{where} holds pickled Python objects, which batchwire never loads. "
            "Save numbers or strings, or leave it out with the dataset setting `columns`."
        )


def _is_archive(file: SourceFile) -> bool:
    return file.head(4) in (b"PK\3\4", b"PK\5\6")
