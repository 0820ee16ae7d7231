"""Casts between NumPy's types that change no value silently."""

import functools
from typing import Any

import numpy as np

from batchwire_proto.nesting import Array

DType = np.dtype[Any]


@functools.cache
def bfloat16() -> DType:
    """NumPy's bfloat16 dtype. ml_dtypes is imported only here, since that import is slow."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def named(name: Any) -> DType:
    """The dtype of a name. `np.dtype` knows bfloat16 only once ml_dtypes has been imported."""
    return bfloat16() if str(name) == "bfloat16" else np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def misfit(values: Array, dtype: DType, *, rounding: bool) -> Any:
    """Finds a value that a cast to `dtype` would change, or None. `rounding` lets floats round."""
    if values.dtype == dtype:
        return None
    rounds = values.dtype.kind in "iu" and values.itemsize == 8 and is_float(dtype)
    if np.can_cast(values.dtype, dtype) and (rounding or not rounds):
        return None
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if is_float(dtype) and rounding:
            changed = np.isinf(cast) & ~np.isinf(values)
        else:
            changed = (cast != values) | (cast.astype(values.dtype) != values)
    return values[changed][0].item() if changed.any() else None
