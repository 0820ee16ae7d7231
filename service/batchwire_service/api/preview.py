"""Rows as JSON, for people to look at."""

import base64
import json
import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Indices
from batchwire_service.core.sizes import human

# A value's weight is about its length as JSON: text counts its bytes, and anything else this.
_ITEM_WEIGHT = 8
_SUMMARY_WEIGHT = 256
_HEAD_ITEMS, _HEAD_CHARACTERS = 8, 120


class Abridged(NamedTuple):
    """Rows in which each large value is replaced by a description.

    Attributes:
        summarised: The row and column of each value that was replaced.
        weight: About the length of the rows as JSON.
    """

    rows: list[dict[str, Any]]
    summarised: list[tuple[int, str]]
    weight: int


def rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """The rows as JSON values. Bytes become base64, and any other type that JSON lacks, text."""
    columns = {
        field.name: _values(column, ColumnStats.of(field), short_floats=False)
        for field, column in zip(batch.schema, batch.columns, strict=True)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def abridged(
    batch: pa.RecordBatch, max_value: int, max_total: int, *, short_floats: bool = False
) -> Abridged:
    """Like `rows`, but a value that weighs over `max_value` becomes a sentence about it.

    Rows end with the one that passes `max_total`. Nothing heavy is ever made a Python object.
    `short_floats` gives a float the fewest digits that identify it in its own type: a float32
    39.1 is then 39.1, and not its exact value, 39.099998474121094.
    """
    heavy, totals = [], np.zeros(len(batch), np.int64)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        weights = np.broadcast_to(_weights(column), len(batch))
        heavy.append(weights > max_value)
        totals += np.where(heavy[-1], _SUMMARY_WEIGHT + len(name), weights) + len(name)
    count = min(len(batch), int(np.cumsum(totals).searchsorted(max_total)) + 1)
    found: list[dict[str, Any]] = [{} for _ in range(count)]
    summarised = []
    for field, column, flags in zip(batch.schema, batch.columns, heavy, strict=True):
        light = nesting.take(nesting.plain(column), np.flatnonzero(~flags[:count]))
        stats = ColumnStats.of(field)
        values = iter(_values(light, stats, short_floats))
        for index, row in enumerate(found):
            if flags[index] and column[index].is_valid:
                row[field.name] = _summary(column.slice(index, 1), stats, short_floats)
                summarised.append((index, field.name))
            else:
                row[field.name] = None if flags[index] else next(values)
    summarised.sort(key=lambda place: place[0])
    return Abridged(found, summarised, int(totals[:count].sum()))


def _weights(array: pa.Array) -> Indices | int:
    """The weight of each value in the array, or one number if all weigh the same."""
    array = nesting.plain(array)
    weights: Indices | int = _ITEM_WEIGHT
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        each = _weights(items)
        if isinstance(each, int):
            return weights + lengths * each
        return weights + np.diff(nesting.offsets_of(each)[nesting.offsets_of(lengths)])
    if pa.types.is_struct(array.type):
        for name, member in zip(array.type.names, array.flatten(), strict=True):
            weights = weights + len(name) + _weights(member)
    elif pa.types.is_fixed_size_binary(array.type):
        weights += array.type.byte_width
    elif nesting.is_text(array.type) or nesting.is_bytes(array.type):
        sizes = pc.binary_length(array.cast(pa.large_binary()))
        weights += sizes.fill_null(0).to_numpy()
    return weights


def _summary(one: pa.Array, stats: ColumnStats | None, short_floats: bool) -> str:
    """Describes the only value of `one`: its kind, its size and how it begins."""
    shape = getattr(one.type, "shape", None)
    one = nesting.plain(one)
    if pa.types.is_struct(one.type):
        return f"a struct of {one.type.num_fields:,} fields, {human(one.nbytes)}"
    if not nesting.is_list(one.type):
        if not hasattr(one[0], "as_buffer"):
            return f"one {one.type}"
        data = one[0].as_buffer()
        if not nesting.is_text(one.type):
            return f"{data.size:,} bytes, starting {data[:_HEAD_ITEMS].to_pybytes().hex(' ')}"
        start = data[:_HEAD_CHARACTERS].to_pybytes().decode(errors="ignore")
        return f"{data.size:,} bytes of text, starting: {start}"
    items = nesting.unnest(one)[1]
    what = f"a tensor of shape {list(shape)}" if shape else f"a list of length {len(items):,}"
    head = items.slice(0, _HEAD_ITEMS)
    if np.max(_weights(head), initial=0) > _SUMMARY_WEIGHT // _HEAD_ITEMS:
        return what
    first = _values(head, stats.children[0] if stats else None, short_floats)
    return f"{what}, starting {json.dumps(first, ensure_ascii=False)[1:-1]}"


def _values(array: pa.Array, stats: ColumnStats | None, short_floats: bool) -> list[Any]:
    array = nesting.plain(array)
    below = stats.children if stats else [None] * array.type.num_fields
    found: list[Any]
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        flat, ends = _values(items, below[0], short_floats), np.cumsum(lengths)
        found = [flat[end - length : end] for length, end in zip(lengths, ends, strict=True)]
    elif pa.types.is_struct(array.type):
        members = {
            name: _values(member, its_stats, short_floats)
            for name, member, its_stats in zip(
                array.type.names, array.flatten(), below, strict=True
            )
        }
        found = [{name: member[i] for name, member in members.items()} for i in range(len(array))]
    elif stats and stats.bfloat16:
        bits = nesting.values(array, np.dtype(np.uint16)).astype(np.uint32) << 16
        exact = bits.view(np.float32).tolist()
        found = [_scalar(_short_bfloat16(value) if short_floats else value) for value in exact]
    elif short_floats and array.type in (pa.float16(), pa.float32()):
        # NumPy prints the fewest digits.
        narrow = nesting.values(array, np.dtype(f"f{array.type.byte_width}"))
        found = [_scalar(float(str(value))) for value in narrow]
    elif pa.types.is_temporal(array.type) and not pa.types.is_interval(array.type):
        # Python's datetime holds neither nanoseconds nor every year.
        found = array.cast(pa.string()).to_pylist()
    else:
        found = [_scalar(value) for value in array.to_pylist()]
    valid = nesting.validity(array)
    if valid is None:
        return found
    return [value if ok else None for value, ok in zip(found, valid, strict=True)]


def _short_bfloat16(value: float) -> float:
    """The shortest decimal that rounds to `value` at bfloat16's 8 significant bits."""
    if not math.isfinite(value):
        return value
    for digits in range(1, 5):
        short = float(f"{value:.{digits}g}")
        fraction, exponent = math.frexp(short)
        if math.ldexp(round(fraction * 2**8), exponent - 8) == value:
            return short
    return value


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
