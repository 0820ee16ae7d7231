"""bfloat16 with or without ml_dtypes, which gives NumPy that type.

The client does not depend on ml_dtypes, since installing it may upgrade NumPy. Without it, values
reach torch as `BITS`, which NumPy can copy but not cast. They are cast here, as a frame is decoded.
"""

import functools
from typing import Any

import numpy as np

from batchwire_proto import casts
from batchwire_proto.casts import DType
from batchwire_proto.nesting import Array

# `casts.is_bfloat16` goes by the name of the scalar type.
BITS: DType = np.dtype((type("bfloat16", (np.void,), {}), [("bfloat16", np.uint16)]))
_NAN = 0x7FC0


@functools.cache
def dtype() -> DType:
    try:
        return casts.bfloat16()
    except ImportError:
        return BITS


def is_bits(kind: DType) -> bool:
    return kind.names is not None


def castable(values: Array, target: DType) -> Array:
    """Converts values to or from `BITS` if NumPy could not otherwise cast them to `target`."""
    if is_bits(values.dtype) == is_bits(target):
        return values
    return _rounded(values) if is_bits(target) else _widened(values)


def element(number: float, target: DType) -> Any:
    """The value to assign to an array of `target`, so that the array holds `number`."""
    return _rounded(np.array([number])).view(np.uint16).item() if is_bits(target) else number


def misfit(values: Array, target: DType, *, rounding: bool) -> Any:
    """`casts.misfit`, with `BITS` allowed on either side."""
    if is_bits(values.dtype) or not is_bits(target):
        return casts.misfit(castable(values, target), target, rounding=rounding)
    cast = _widened(_rounded(values))
    changed = np.isinf(cast) & ~np.isinf(values) if rounding else cast != values
    return values[changed][0].item() if changed.any() else None


def _widened(values: Array) -> Array:
    """Converts bfloat16 bits to float32, of which they are the upper half."""
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _rounded(values: Array) -> Array:
    """The nearest bfloat16 to each value, or the even one of two, as torch rounds."""
    with np.errstate(over="ignore"):
        singles = values.astype(np.float32)
    bits = singles.view(np.uint32)
    upper = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(singles), _NAN, upper).astype(np.uint16).view(BITS)
