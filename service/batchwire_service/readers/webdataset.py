"""WebDataset shards: tar files in which consecutive members with one key make a sample."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_service.cache import layout
from batchwire_service.core.errors import file_errors
from batchwire_service.readers import arrays, evidence, numpy
from batchwire_service.readers.base import CHUNK_BYTES, ORIGIN, Chunk, Part, Reader, numbered
from batchwire_service.readers.tar_members import Decompressor, members
from batchwire_service.storage.base import SourceFile

KEY = "__key__"

_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx")
_TEXTS = ("txt", "text", "transcript", "caption", "json", "id")
_KINDS = dict.fromkeys(_INTEGERS, pa.int64()) | dict.fromkeys(_TEXTS, pa.string())
_LACKING = (
    "the sample lacks this member (its members must be adjacent, as `tar --sort=name` has them, "
    "extensions that stand in for one another need one name in `rename`, and `columns` can leave "
    "out a member that only some samples have)"
)

# The field and content of each member that a sample has for one column.
_Found = Sequence[tuple[str, bytes]]


@evidence.rule
def _first_of_each(members: Sequence[str]) -> list[str]:
    """For each name among these schemas of one field, the first that has a type, if any has."""
    first: dict[str, str] = {}
    for text in members:
        name = layout.schema_in(text).names[0]
        if name not in first or layout.schema_in(first[name]).types == [pa.null()]:
            first[name] = text
    return sorted(first.values())


class WebDataset(Reader):
    """The reader of tar shards. Fields of one type that `rename` gives one name are one column."""

    def parts(self) -> list[Part]:
        """Finds the columns from all members of all shards, since any sample may add one."""
        own = self._fields()
        self.context.evidence.is_blank = not own
        shown = (layout.schema_text(pa.schema([each])) for each in own.items())
        decided = self.context.decide(_first_of_each, "the members of the samples", shown)
        kinds = {field.name: field.type for text in decided for field in layout.schema_in(text)}
        firsts: dict[tuple[str, pa.DataType], str] = {}
        self._columns = {
            field: firsts.setdefault((self.context.served(field), kind), field)
            for field, kind in sorted(kinds.items())
        }
        self._kinds = {field: kinds[field] for field in firsts.values()}
        schema = pa.schema({KEY: pa.string()} | self._kinds)
        merged = sorted(kinds.keys() - self._kinds.keys())
        return [Part(f, f.size, schema, partial(self._read, f), merged) for f in self.files]

    def _fields(self) -> dict[str, pa.DataType]:
        """The type of each field. It is null for an array that is unwanted or never readable."""
        kinds: dict[str, pa.DataType] = {}
        for file in self.files:
            decompressor = Decompressor(file, self.context)
            with file_errors(file):
                for key, field, content, _ in members(file, self.context):
                    if field in kinds and not pa.types.is_null(kinds[field]):
                        continue
                    if (extension := decompressor.extension(field)) != "npy":
                        kinds[field] = _KINDS.get(extension, pa.binary())
                        continue
                    kinds[field] = pa.null()
                    if self._is_wanted(field):
                        with contextlib.suppress(ValueError):
                            stored = decompressor(key, field, content())
                            array = numpy.from_bytes(stored, f"{key}.{field} in {file}")
                            kinds[field] = _nested(array).type
        return kinds

    def _is_wanted(self, field: str) -> bool:
        """Whether `columns` keeps a field, or another that `rename` gives the same name."""
        served = self.context.served(field)
        alike = (name for name, new in self.context.settings.rename.items() if new == served)
        return any(map(self.context.is_wanted, [field, *alike]))

    def _samples(
        self, file: SourceFile, columns: Sequence[str]
    ) -> Iterator[tuple[str, Mapping[str, _Found], float]]:
        for key, own in groupby(members(file, self.context), lambda member: member.key):
            sample: dict[str, list[tuple[str, bytes]]] = {n: [] for n in columns if n != KEY}
            for member in own:
                if (column := self._columns.get(member.field)) in sample:
                    sample[column].append((member.field, member.content()))
            yield key, sample, member.done

    def _read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        decompressor = Decompressor(file, self.context)
        rows: dict[int, dict[str, Any]] = {}
        size = 0
        for number, (key, sample, done) in enumerate(self._samples(file, columns)):
            row: dict[str, Any] = {KEY: key}
            for column, found in sample.items():
                field = found[0][0] if found else column
                try:
                    content = decompressor(key, field, _only(found))
                    if (extension := decompressor.extension(field)) == "npy":
                        row[column] = self._array(content, column, f"{key}.{field} in {file}")
                    else:
                        row[column] = _value(extension, content)
                except ValueError as error:
                    self.context.malformed(f"{file}, member {key}.{field}", str(error))
                    break
                size += len(content) + 100
            else:
                rows[number] = row
            if rows and size + 200 * len(rows) >= CHUNK_BYTES:
                yield self._batch(file, rows), done
                rows, size = {}, 0
        if rows:
            yield self._batch(file, rows), 1.0

    def _array(self, content: bytes, column: str, where: str) -> pa.Array:
        """An `.npy` member as one row of its column's type, if that changes no value."""
        array, kind = numpy.from_bytes(content, where), self._kinds[column]
        if (row := _nested(array)).type == kind:
            return row
        with contextlib.suppress(pa.ArrowException):
            # Arrow's cast would round a float, and make any number a boolean.
            values = (cast := row.cast(kind)).cast(row.type)
            for _ in range(array.ndim):
                values = values.flatten()
            if np.array_equal(values, array.ravel(), equal_nan=array.dtype.kind == "f"):
                return cast
        raise ValueError(f"its {array.dtype} {array.shape} does not fit the first sample's {kind}")

    def _batch(self, file: SourceFile, samples: Mapping[int, dict[str, Any]]) -> pa.RecordBatch:
        columns, rows = {}, list(samples.values())
        for name in rows[0]:
            values = [row[name] for row in rows]
            if isinstance(values[0], pa.Array):
                columns[name] = pa.concat_arrays(values)
            else:
                columns[name] = pa.array(values, self._kinds.get(name, pa.string()))
        origins = [f"{file}, sample {row[KEY]}" for row in rows]
        return numbered(pa.record_batch({**columns, ORIGIN: origins}), np.array(list(samples)))


def _only(found: _Found) -> bytes:
    """The content of a sample's one member for a column. Raises if it has none, or several."""
    if len(found) == 1:
        return found[0][1]
    if not found:
        raise ValueError(_LACKING)
    if found[0][0] == found[1][0]:
        raise ValueError("the sample has it twice")
    raise ValueError(f"the sample has {found[1][0]} too, and `rename` gives both one name")


def _value(extension: str, content: bytes) -> int | str | bytes:
    if extension in _INTEGERS:
        if not -(2**63) <= (number := int(content.decode())) < 2**63:
            raise ValueError("its number does not fit int64")
        return number
    return content.decode() if extension in _TEXTS else content


def _nested(array: Any) -> pa.Array:
    """An array as one row of nested lists, whose lengths may differ from sample to sample."""
    values = arrays.to_arrow(array.reshape(-1))
    for depth in reversed(range(array.ndim)):
        count = math.prod(array.shape[:depth])
        values = pa.ListArray.from_arrays(np.arange(count + 1) * array.shape[depth], values)
    return values
