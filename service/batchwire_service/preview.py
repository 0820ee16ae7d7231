"""Rows as JSON, for people to look at."""

import base64
import math
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.facts import Facts


def rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Bytes become base64, and any other value that JSON lacks becomes text."""
    columns = {
        field.name: _values(column, Facts.of(field))
        for field, column in zip(batch.schema, batch.columns, strict=True)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _values(array: pa.Array, facts: Facts | None) -> list[Any]:
    array = nesting.plain(array)
    below = facts.children if facts else [None] * array.type.num_fields
    found: list[Any]
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        flat, ends = _values(items, below[0]), np.cumsum(lengths)
        found = [flat[end - length : end] for length, end in zip(lengths, ends, strict=True)]
    elif pa.types.is_struct(array.type):
        members = dict(zip(array.type.names, map(_values, array.flatten(), below), strict=True))
        found = [{name: member[i] for name, member in members.items()} for i in range(len(array))]
    elif facts and facts.bfloat16:
        bits = nesting.values(array, np.dtype(np.uint16)).astype(np.uint32) << 16
        found = [_scalar(value) for value in bits.view(np.float32).tolist()]
    elif pa.types.is_temporal(array.type) and not pa.types.is_interval(array.type):
        # Python's datetime holds neither nanoseconds nor every year.
        found = array.cast(pa.string()).to_pylist()
    else:
        found = [_scalar(value) for value in array.to_pylist()]
    valid = nesting.validity(array)
    return (
        found if valid is None else [v if ok else None for v, ok in zip(found, valid, strict=True)]
    )


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
