"""`.npy` and `.npz`. The `.npy` files of one folder are the columns of one table."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import PurePosixPath
from typing import IO

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers import arrays, compression, spool
from batchwire_service.readers.base import Chunk, Part, Reader
from batchwire_service.storage.base import SourceFile


class Numpy(Reader):
    """The reader of `.npy` and `.npz` files."""

    def parts(self) -> list[Part]:
        def table_of(file: SourceFile) -> str:
            return file.relative if _is_archive(file) else str(PurePosixPath(file.relative).parent)

        return [self._part(list(files)) for _, files in groupby(self.files, table_of)]

    def _part(self, files: list[SourceFile]) -> Part:
        outlines: dict[str, Array] = {}
        for file in files:
            with file_errors(file):
                outlines |= self._load(file, None)
        where = files[0] if len(files) == 1 else f"the folder of {files[0]}"
        schema = arrays.schema_of(outlines, where, self.context)
        return Part(files[0], sum(f.size for f in files), schema, partial(self._read, files))

    def _read(self, files: list[SourceFile], columns: Sequence[str]) -> Iterator[Chunk]:
        loaded: dict[str, Array] = {}
        for file in files:
            with file_errors(file):
                loaded |= self._load(file, columns)
        return arrays.chunks({name: loaded[name] for name in columns})

    def _load(self, file: SourceFile, columns: Sequence[str] | None) -> dict[str, Array]:
        """The file's arrays, mapped. Without `columns`, only their shapes and dtypes are real."""
        if not _is_archive(file):
            name = PurePosixPath(file.relative).name
            name = name[: name.lower().rfind(".npy")] if ".npy" in name.lower() else name
            if columns is not None and name not in columns:
                return {}
            if columns is not None:
                return {name: from_bytes(spool.content(file, self.context), file)}
            with compression.decompressed(file, self.context) as stream:
                return {name: self._outline(io.BufferedReader(stream), name, file)}
        found = {}
        with file.open() as opened, zipfile.ZipFile(opened) as archive:
            compression.check_size(sum(m.file_size for m in archive.infolist()), file, self.context)
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with archive.open(member) as content:
                    if columns is None:
                        found[name] = self._outline(content, name, file)
                    elif name in columns:
                        found[name] = from_bytes(spool.spooled(content, self.context), file)
        return found

    def _outline(self, stream: IO[bytes], name: str, file: SourceFile) -> Array:
        shape, _, dtype = _header(stream)
        if self.context.is_wanted(name):
            _refuse_objects(dtype, f"{name!r} in {file}")
        return np.broadcast_to(np.zeros((), dtype), shape)


def from_bytes(content: pa.Buffer | bytes, where: object) -> Array:
    """A view of the array in a whole `.npy` file."""
    with pa.BufferReader(content) as stream:
        shape, fortran, dtype = _header(stream)
        _refuse_objects(dtype, where)
        flat = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
    return flat.reshape(shape, order="F" if fortran else "C")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _refuse_objects(dtype: np.dtype[np.generic], where: object) -> None:
    if dtype.hasobject:
        raise DataError(
            f"{where} holds pickled Python objects, which batchwire never loads. "
            "Save numbers or strings, or leave it out with the dataset setting `columns`."
        )


def _is_archive(file: SourceFile) -> bool:
    with file_errors(file), file.open() as opened:
        return bool(opened.read(2) == b"PK")
