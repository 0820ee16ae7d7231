"""Casts between NumPy's types that change no value silently."""

from typing import Any

import ml_dtypes
import numpy as np

from batchwire_proto.nesting import Array

DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def misfit(values: Array, dtype: DType, *, rounding: bool) -> Any:
    """A value that a cast to `dtype` would change, or None. Floats may round if `rounding`."""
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
