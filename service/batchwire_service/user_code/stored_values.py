"""Stored rows as the NumPy values that a `map` is given."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.casts import DType, bfloat16
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array
from batchwire_service.user_code.learning import Known
from batchwire_service.user_code.values import dotted


def values(array: pa.Array, stats: ColumnStats) -> Array | list[Any]:
    """The value of each row: one array if they are numbers of one shape, none of them null."""
    if (block := _block(array, stats)) is not None:
        return block
    if (valid := nesting.validity(nesting.plain(array))) is not None:
        present = iter(
            values(nesting.take(array, np.flatnonzero(valid)), stats) if any(valid) else ()
        )
        return [next(present) if is_valid else None for is_valid in valid]
    array = nesting.plain(array)
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        bounds = pairwise(nesting.offsets_of(lengths).tolist())
        if (block := _block(items, stats.children[0])) is not None:
            return [block[start:stop] for start, stop in bounds]
        return [values(items[start:stop], stats.children[0]) for start, stop in bounds]
    if pa.types.is_struct(array.type):
        names, members = array.type.names, list(map(values, array.flatten(), stats.children))
        rows = ([member[row] for member in members] for row in range(len(array)))
        return [dict(zip(names, row, strict=True)) for row in rows]
    return list(array.to_pylist())


def _block(array: pa.Array, stats: ColumnStats) -> Array | None:
    kind, array = array.type, nesting.plain(array)
    if array.null_count:
        return None
    if (dtype := _dtype(kind, stats)) is not None:
        if dtype.kind in "mM" or isinstance(kind, pa.Bool8Type):
            return nesting.values(array, np.dtype(f"i{array.type.byte_width}")).astype(dtype)
        sent = dtype if stats.bfloat16 else nesting.dtype_of(array.type)
        return nesting.values(array, sent).astype(dtype, copy=False)
    if not nesting.is_list(array.type) or stats.length is None:
        return None
    if (items := _block(nesting.unnest(array)[1], stats.children[0])) is None:
        return None
    block = items.reshape(len(array), *getattr(kind, "shape", [stats.length]), *items.shape[1:])
    axes = getattr(kind, "permutation", None)
    return block.transpose(0, *(axis + 1 for axis in axes)) if axes else block


def _dtype(kind: pa.DataType, stats: ColumnStats) -> DType | None:
    if stats.bfloat16 or stats.int64:
        return bfloat16() if stats.bfloat16 else np.dtype(np.int64)
    if isinstance(kind, pa.Bool8Type):
        return np.dtype(np.bool_)
    kind = nesting.plain_type(kind)
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if kind == pa.date32() else "M8[ms]")
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    return nesting.dtype_of(kind) if is_number else None


def known(key: str, kind: pa.DataType, stats: ColumnStats) -> Iterator[tuple[str, Known]]:
    """What holds of a stored column in all rows, for a `map` that passes it on."""
    shape: list[int | None] = []
    optional = stats.nulls
    while nesting.is_list(plain := nesting.plain_type(kind)):
        sizes = getattr(kind, "shape", [stats.length])
        shape += [sizes[axis] for axis in getattr(kind, "permutation", None) or range(len(sizes))]
        kind, stats = plain.field(0).type, stats.children[0]
    if (dtype := _dtype(kind, stats)) is not None:
        classes = None if shape else stats.classes
        yield key, Known(dtype.name, tuple(size or None for size in shape), optional, classes)
        return
    name = "string" if nesting.is_text(plain) else "bytes" if nesting.is_bytes(plain) else None
    yield key, Known(name, (None,) * len(shape) or None, optional)
    if pa.types.is_struct(plain):
        for member, its_stats in zip(plain, stats.children, strict=True):
            yield from known(dotted(key, member.name), member.type, its_stats)
