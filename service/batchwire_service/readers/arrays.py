"""NumPy arrays as Arrow columns. The first dimension is the row."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.readers.base import CHUNK_BYTES, Chunk, Context


def to_arrow(array: Array) -> pa.Array:
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    if names := array.dtype.names:
        values = pa.StructArray.from_arrays([to_arrow(flat[name]) for name in names], names)
    elif array.dtype.kind in "US":
        # Arrow would cut each value at its first zero byte.
        values = pa.array(flat.tolist(), pa.string() if array.dtype.kind == "U" else pa.binary())
    else:
        values = pa.array(flat)
    if array.ndim == 1:
        return values
    kind = pa.list_(values.type, math.prod(array.shape[1:]))
    lists = pa.Array.from_buffers(kind, len(array), [None], children=[values])
    is_tensor = array.ndim > 2 and array.dtype.kind in "biuf"
    if not is_tensor:
        return lists
    return pa.fixed_shape_tensor(values.type, array.shape[1:]).wrap_array(lists)


def schema_of(
    arrays: Mapping[str, Array], where: object, context: Context, advice: str = ""
) -> pa.Schema:
    """The schema of the table that `arrays` make. `advice` ends the error if lengths differ."""
    fields, first = [], None
    for name, array in arrays.items():
        if not context.is_wanted(name):
            fields.append(pa.field(name, pa.null()))
            continue
        first = first or name
        if not array.ndim or len(array) != len(arrays[first]):
            other = f", but {first!r} has {arrays[first].shape}" if name != first else ""
            raise DataError(
                f"In {where}, {name!r} has the shape {array.shape}{other}. Every column needs one "
                "row for each index of the first dimension. Pick them with the setting `columns`."
                + advice
            )
        context.check_row(array.nbytes // max(1, len(array)), f"{name!r} in {where}")
        try:
            fields.append(pa.field(name, to_arrow(array[:0]).type))
        except pa.ArrowException:
            raise DataError(
                f"{name!r} in {where} has the dtype {array.dtype}, which Arrow lacks. "
                "Convert it, or leave it out with the dataset setting `columns`."
            ) from None
    return pa.schema(fields)


def chunks(arrays: Mapping[str, Array]) -> Iterator[Chunk]:
    total = len(next(iter(arrays.values())))
    rows = max(1, CHUNK_BYTES * total // (sum(array.nbytes for array in arrays.values()) + 1))
    for start in range(0, total, rows):
        columns = {name: to_arrow(array[start : start + rows]) for name, array in arrays.items()}
        yield pa.record_batch(columns), min(1, (start + rows) / total)
