"""WebDataset shards: tar files in which consecutive members with one key make a sample.

The key is a member's path up to the first dot of its name, and the rest is the column.
"""

import contextlib
import math
import tarfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_service.core.errors import file_errors
from batchwire_service.readers import arrays, compression, numpy
from batchwire_service.readers.base import CHUNK_BYTES, ORIGIN, Chunk, Part, Reader
from batchwire_service.storage.base import SourceFile

KEY = "__key__"

_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx")
_TEXTS = ("txt", "text", "transcript", "caption", "json", "id")


class WebDataset(Reader):
    """The reader of tar shards."""

    def parts(self) -> list[Part]:
        """Reads every header: a field that only late samples have is missing from the rest."""
        self._kinds: dict[str, pa.DataType] = {}
        for file in self.files:
            with file_errors(file):
                for _, field, content, _ in self._members(file):
                    if field not in self._kinds and self.context.is_wanted(field):
                        with contextlib.suppress(ValueError):
                            self._kinds[field] = _kind(field, content)
                    elif field not in self._kinds:
                        self._kinds[field] = pa.null()
        schema = pa.schema({KEY: pa.string()} | dict(sorted(self._kinds.items())))
        return [Part(file, file.size, schema, partial(self._read, file)) for file in self.files]

    def _members(self, file: SourceFile) -> Iterator[tuple[str, str, Callable[[], bytes], float]]:
        """Each member's key and field, a function that reads it, and the share of the file read."""
        with (
            compression.decompressed(file, self.context) as stream,
            tarfile.open(fileobj=stream, mode="r|", bufsize=2**16, tarinfo=_Strict) as tar,
        ):
            while member := tar.next():
                # It would otherwise remember every member.
                vars(tar)["members"].clear()
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, field = name.partition(".")
                if stem and field and not member.isdir() and "__MACOSX" not in folder:
                    if not member.isfile():
                        raise ValueError(f"{member.name} is a link, so archive its content")
                    self.context.check_row(member.size, f"{member.name} in {file}")
                    key = folder + slash + stem
                    yield key, field.lower(), partial(_content, tar, member), stream.done

    def _samples(
        self, file: SourceFile, columns: Sequence[str]
    ) -> Iterator[tuple[str, dict[str, list[bytes]], float]]:
        key, sample, done = "", dict[str, list[bytes]](), 0.0
        for found, field, content, done in self._members(file):
            if found != key and key:
                yield key, sample, done
                sample = {}
            key = found
            if field in columns:
                sample.setdefault(field, []).append(content())
        if key:
            yield key, sample, done

    def _read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        fields = [name for name in columns if name != KEY]
        rows: list[dict[str, Any]] = []
        size = 0
        for key, sample, done in self._samples(file, fields):
            row: dict[str, Any] = {KEY: key}
            for field in fields:
                try:
                    row[field] = _value(field, sample.get(field, []), f"{key}.{field} in {file}")
                except ValueError as error:
                    self.context.malformed(f"{file}, member {key}.{field}", str(error))
                    break
                size += len(sample[field][0]) + 100
            else:
                rows.append(row)
            if size + 200 * len(rows) >= CHUNK_BYTES:
                yield self._batch(file, rows), done
                rows, size = [], 0
        if rows:
            yield self._batch(file, rows), 1.0

    def _batch(self, file: SourceFile, rows: list[dict[str, Any]]) -> pa.RecordBatch:
        columns = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            if isinstance(values[0], pa.Array):
                columns[name] = pa.concat_arrays([v.cast(self._kinds[name]) for v in values])
            else:
                columns[name] = pa.array(values, self._kinds.get(name, pa.string()))
        origins = [f"{file}, sample {row[KEY]}" for row in rows]
        return pa.record_batch({**columns, ORIGIN: origins})


class _Strict(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end, which would lose rows."""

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


def _value(field: str, contents: list[bytes], where: str) -> Any:
    if len(contents) != 1:
        raise ValueError("the sample has it twice" if contents else "the sample lacks this member")
    kind = field.rpartition(".")[2]
    if kind in _INTEGERS:
        return int(contents[0].decode())
    if kind in _TEXTS:
        return contents[0].decode()
    if kind == "npy":
        return _nested(numpy.from_bytes(contents[0], where))
    return contents[0]


def _nested(array: Any) -> pa.Array:
    """One row of plain lists, since the next sample's array may have another shape."""
    values = arrays.to_arrow(array.reshape(-1))
    for depth in reversed(range(array.ndim)):
        count = math.prod(array.shape[:depth])
        values = pa.ListArray.from_arrays(np.arange(count + 1) * array.shape[depth], values)
    return values


def _kind(field: str, content: Callable[[], bytes]) -> pa.DataType:
    kind = field.rpartition(".")[2]
    if kind == "npy":
        return _nested(numpy.from_bytes(content(), field)).type
    return pa.int64() if kind in _INTEGERS else pa.string() if kind in _TEXTS else pa.binary()
