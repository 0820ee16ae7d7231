"""Finding and reading a column's leaves: the plain values inside its structs and lists."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._convert import dtypes
from batchwire_proto import nesting
from batchwire_proto.casts import DType
from batchwire_proto.column_stats import ColumnStats, Container
from batchwire_proto.errors import BatchwireError
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.tokens import IGNORED, means_labels

Path = tuple[str, ...]


@dataclass(frozen=True)
class Level:
    """One level of lists.

    Attributes:
        shape: The dimensions that the level adds to a tensor, or None if the lists are ragged.
        limit: Longer lists are cut to this length.
        axes: For a permuted tensor, the stored axis of each dimension.
    """

    shape: tuple[int, ...] | None
    limit: int | None = None
    axes: tuple[int, ...] | None = None

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


@dataclass(frozen=True)
class Leaf:
    """The plain values at one path of a column, and the steps that reach them.

    `steps` lead from the column to the values: each is a level or a struct field's index.
    `nulls` says that a null may occur at any step, and `null_values` that a value may be null.
    `int64` says that narrower integers are delivered as int64. `fill` is the default for padding
    and nulls, if that is not 0 or NaN.
    """

    path: Path
    column: int
    steps: tuple[Level | int, ...]
    dtype: DType | None
    nulls: bool
    null_values: bool
    int64: bool
    fill: int | None

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def levels(self) -> list[Level]:
        return [step for step in self.steps if isinstance(step, Level)]

    def numbers(self, batch: pa.RecordBatch) -> tuple[list[Indices], Array, Array | None]:
        """Reads the lengths at each level, the values end to end, and a mask of non-null values."""
        array, lengths = batch.column(self.column), []
        for step in self.steps:
            array = self._checked(array)
            if isinstance(step, Level):
                found, array = self._descend(array, step)
                lengths.append(found)
            else:
                array = _member(array, step)
        array = self._checked(array)
        valid = nesting.validity(array) if self.nulls else None
        values = dtypes.read(array, np.dtype(self.dtype))
        if valid is not None:
            values = np.where(valid, values, np.zeros((), values.dtype))
        return lengths, values, valid

    def objects(self, batch: pa.RecordBatch) -> list[Any]:
        array, above = nesting.plain(batch.column(self.column)), []
        for step in self.steps:
            if isinstance(step, Level):
                lengths, items = self._descend(array, step)
                above.append((nesting.offsets_of(lengths).tolist(), array.is_valid().to_pylist()))
                array = nesting.plain(items)
            else:
                array = nesting.plain(_member(array, step))
        values: list[Any] = array.to_pylist()
        for offsets, valid in reversed(above):
            bounds = zip(offsets, offsets[1:], valid, strict=False)
            values = [values[start:stop] if real else None for start, stop, real in bounds]
        return values

    def _checked(self, array: pa.Array) -> pa.Array:
        array = nesting.plain(array)
        if array.null_count and not self.nulls:
            raise self._contradiction("holds a null")
        return array

    def _descend(self, array: pa.Array, level: Level) -> tuple[Indices, pa.Array]:
        lengths, items = nesting.unnest(array)
        if level.limit is not None and lengths.max(initial=0) > level.limit:
            starts, lengths = nesting.offsets_of(lengths)[:-1], np.minimum(lengths, level.limit)
            items = nesting.take(items, nesting.expand(starts, lengths))
        if level.size is not None:
            if np.count_nonzero(lengths != level.size) > array.null_count:
                raise self._contradiction(f"holds a list whose length is not {level.size}")
            if level.axes is not None:
                items = _transposed(items, level.shape or (), level.axes)
        return lengths, items

    def _contradiction(self, what: str) -> BatchwireError:
        return BatchwireError(
            f"Column {self.key!r} {what}, which its field's metadata rules out. "
            "Give a changed column a new field, as `set_column(index, name, array)` does."
        )


def leaves(field: pa.Field, column: int, stats: ColumnStats) -> Iterator[Leaf]:
    def walk(
        kind: pa.DataType,
        stats: ColumnStats,
        path: Path,
        steps: tuple[Level | int, ...],
        nulls: bool,
    ) -> Iterator[Leaf]:
        plain, nulls = nesting.plain_type(kind), nulls or stats.nulls
        if pa.types.is_map(plain):
            entries = pa.struct([("keys", plain.key_type), ("values", plain.item_type)])
            yield from walk(entries, stats.children[0], path, (*steps, _level(kind, stats)), nulls)
        elif nesting.is_list(plain):
            below = (*steps, _level(kind, stats))
            yield from walk(plain.value_type, stats.children[0], path, below, nulls)
        elif pa.types.is_struct(plain) and plain.num_fields:
            for index, (member, known) in enumerate(zip(plain, stats.children, strict=True)):
                yield from walk(member.type, known, (*path, member.name), (*steps, index), nulls)
        else:
            int64 = stats.int64 and pa.types.is_integer(kind)
            is_list = any(isinstance(step, Level) for step in steps)
            are_labels = is_list and pa.types.is_integer(plain) and means_labels(path)
            fill = IGNORED if are_labels and not stats.bfloat16 else column_fill
            yield Leaf(path, column, steps, dtypes.of(kind, stats), nulls, stats.nulls, int64, fill)

    column_fill = stats.fill
    return walk(field.type, stats, (field.name,), (), False)


def containers(field: pa.Field, stats: ColumnStats) -> Iterator[tuple[Path, Container]]:
    """Yields each path in a column that was a member of a tuple or the like, with that kind."""
    if stats.member_of:
        yield (field.name,), stats.member_of
    kind = field.type
    while nesting.is_list(kind) and not pa.types.is_map(kind):
        kind, stats = kind.value_type, stats.children[0]
    if pa.types.is_struct(kind):
        for member, known in zip(kind, stats.children, strict=True):
            yield from (((field.name, *path), held) for path, held in containers(member, known))


def _member(struct: pa.Array, index: int) -> pa.Array:
    """A struct's member, with the struct's nulls. `flatten` is slow if there are many members."""
    return struct.flatten()[index] if struct.null_count else struct.field(index)


def _level(kind: pa.DataType, stats: ColumnStats) -> Level:
    if not isinstance(kind, pa.FixedShapeTensorType):
        return Level(None if stats.length is None else (stats.length,))
    axes = tuple(kind.permutation or ())
    if axes == tuple(sorted(axes)):
        return Level(tuple(kind.shape))
    return Level(tuple(kind.shape[axis] for axis in axes), axes=axes)


def _transposed(items: pa.Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> pa.Array:
    def reorder(flat: Array) -> Array:
        stored = flat.reshape(-1, *(shape[axes.index(axis)] for axis in range(len(axes))))
        return stored.transpose(0, *(axis + 1 for axis in axes)).ravel()

    if items.null_count or not (
        pa.types.is_integer(items.type) or pa.types.is_floating(items.type)
    ):
        return nesting.take(items, reorder(np.arange(len(items))))
    return pa.array(reorder(items.to_numpy()))
