"""The one table from Arrow's types to NumPy's."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._convert import bfloat16
from batchwire._core import arrow
from batchwire_proto import nesting
from batchwire_proto.casts import DType, is_bfloat16
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array

_NAMES = ["bool", "float16", "float32", "float64"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]
_BY_ARROW: dict[pa.DataType, DType] = {pa.type_for_alias(name): np.dtype(name) for name in _NAMES}

# float64 tells apart any two decimals of 15 digits, and holds powers of ten up to 10**22 exactly.
_FLOAT_DIGITS, _EXACT_POWERS = 15, 22


def of(kind: pa.DataType, stats: ColumnStats) -> DType | None:
    """The dtype that a column of this type becomes, or None if it becomes Python objects."""
    if stats.bfloat16:
        return bfloat16.dtype()
    if stats.complex:
        return np.dtype(f"c{kind.byte_width}")
    if arrow.is_bool8(kind):
        return np.dtype(np.bool_)
    kind = nesting.plain_type(kind)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return np.dtype(np.int64)
    if pa.types.is_decimal(kind):
        fits = kind.precision <= _FLOAT_DIGITS and abs(kind.scale) <= _EXACT_POWERS
        return np.dtype(np.float64) if fits else None
    return _BY_ARROW.get(kind)


def read(array: pa.Array, dtype: DType) -> Array:
    """Reads a plain array's values in the dtype that `of` gave, as a view where possible."""
    kind = array.type
    if pa.types.is_boolean(kind):
        return nesting.values(array, dtype)
    if pa.types.is_decimal(kind):
        word = min(8, kind.byte_width)
        words = nesting.values(array, np.dtype(f"V{kind.byte_width}")).view(f"<i{word}")
        digits: Array = words[:: kind.byte_width // word]
        power = float(10 ** abs(kind.scale))
        return digits / power if kind.scale >= 0 else digits * power
    if dtype.kind == "b" or kind.byte_width != dtype.itemsize:
        return nesting.values(array, np.dtype(f"i{kind.byte_width}")).astype(dtype)
    return nesting.values(array, dtype)


def parse(key: str, given: Any) -> DType:
    """The dtype that an option gives as a torch dtype, a NumPy dtype or the name of one."""
    name = str(given).removeprefix("torch.")
    if name == "bfloat16":
        return bfloat16.dtype()
    try:
        dtype = np.dtype(given if name == str(given) else name)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if given is None or dtype is None or not (dtype.name in _NAMES or is_bfloat16(dtype)):
        raise OptionError(f"dtypes[{key!r}] is {given!r}. Use bfloat16, {', '.join(_NAMES)}.")
    return np.dtype(dtype.name)


def promote(dtypes: list[DType]) -> DType:
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.result_type(*(np.float32 if is_bfloat16(dtype) else dtype for dtype in dtypes))
