"""Numbers that pyarrow gives as bytes: Parquet's intervals, and DuckDB's 128-bit integers."""

from functools import partial

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array
from batchwire_service.readers.column_types.stored import TypeConversion

_INTERVAL = pa.month_day_nano_interval()
_WIDE_INTEGER = pa.decimal256(39, 0)


def _intervals(array: pa.Array) -> pa.Array:
    """Converts Parquet's months, days and milliseconds. DuckDB writes the first two signed."""
    stored = nesting.values(array, np.dtype("<i4,<i4,<u4"))
    values = stored.astype("<i4,<i4,<i8")
    values["f2"] *= 10**6
    return _like(array, _INTERVAL, values)


def _wide_integers(signed: bool, array: pa.Array) -> pa.Array:
    words = np.zeros((len(array), 4), np.int64)
    words[:, :2] = nesting.values(array, np.dtype("V16")).view("<i8").reshape(-1, 2)
    if signed:
        words[:, 2:] = words[:, 1:2] >> 63
    return _like(array, _WIDE_INTEGER, words)


def _like(array: pa.Array, kind: pa.DataType, values: Array) -> pa.Array:
    """An array of the type `kind` that holds `values`, with the nulls of `array`."""
    valid = array.is_valid().buffers()[1] if array.null_count else None
    return pa.Array.from_buffers(kind, len(array), [valid, pa.py_buffer(values.tobytes())])


INTERVALS = TypeConversion(_INTERVAL, _intervals)
# By the name that DuckDB gives each in an `arrow.opaque` type.
DUCKDB = {
    "hugeint": TypeConversion(_WIDE_INTEGER, partial(_wide_integers, True)),
    "uhugeint": TypeConversion(_WIDE_INTEGER, partial(_wide_integers, False)),
}
