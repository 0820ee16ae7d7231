"""A dict of whole columns, each an array or a list, as a record batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto.casts import is_bfloat16
from batchwire_service.user_code.layouts import NumberLayout
from batchwire_service.user_code.values import MisfitError, as_array, is_sequence


def record_batch(columns: Mapping[Any, Any]) -> pa.RecordBatch:
    """Makes a batch of columns whose first dimension counts the rows. Raises `MisfitError`."""
    fields: list[pa.Field] = []
    arrays: list[pa.Array] = []
    for name, value in columns.items():
        if not isinstance(name, str):
            raise MisfitError(f"the key {name!r}, which is no text")
        try:
            array, layout = _column(name, value)
        except MisfitError as error:
            raise MisfitError(error.problem, name) from None
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise MisfitError(f"values that make no column ({error})", name) from None
        if arrays and len(array) != len(arrays[0]):
            problem = f"{len(array)} rows, where {fields[0].name!r} has {len(arrays[0])}"
            raise MisfitError(problem, name)
        field = pa.field(name, array.type)
        # Arrow has neither of these types, so only the stats can tell.
        needs_stats = layout and (is_bfloat16(layout.dtype) or layout.dtype.kind == "c")
        fields.append(layout.stats().attach(field) if layout and needs_stats else field)
        arrays.append(array)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _column(name: str, value: Any) -> tuple[pa.Array, NumberLayout | None]:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value if isinstance(value, pa.Array) else value.combine_chunks(), None
    is_numpy = isinstance(getattr(value, "dtype", None), np.dtype)
    if is_sequence(value) or (is_numpy and value.dtype.kind in "OUSTmM" and value.ndim == 1):
        if not any(map(_is_array, value)):
            return pa.array(value), None
        rows = [as_array(row) for row in value if row is not None]
        first = next((row for row in rows if row.size), rows[0])
        layout = NumberLayout(name, first.dtype, (None,) * first.ndim, len(rows) < len(value))
        return layout.array(list(map(layout.snapshot, value))), layout
    if isinstance(value, Mapping):
        raise MisfitError("a dict, which is no column. Give each of its members a key of its own")
    if hasattr(value, "__arrow_c_stream__"):
        return pa.chunked_array(value).combine_chunks(), None
    block = as_array(value)
    if not block.ndim or 0 in block.shape[1:]:
        raise MisfitError(f"shape {list(block.shape)}, which has no value for each row", name)
    layout = NumberLayout(name, block.dtype, block.shape[1:])
    return layout.shaped(np.ascontiguousarray(block).reshape(-1).view(np.uint8), ()), layout


def _is_array(value: object) -> bool:
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return is_array and not isinstance(value, np.generic)
