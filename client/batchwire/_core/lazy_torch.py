"""torch is optional, so it is imported here, when it is first needed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire_proto.casts import is_bfloat16
from batchwire_proto.errors import BatchwireError
from batchwire_proto.nesting import Array


@functools.cache
def load() -> Any:
    try:
        import torch
    except ImportError as error:
        raise BatchwireError(
            "This needs torch. Install it with `pip install 'torch>=2.6'`, "
            "or get NumPy arrays with `collate_fn=batchwire.Arrays()`."
        ) from error
    return torch


def wrapper() -> Callable[[Array], Any]:
    """Gives a function that wraps a NumPy array as a tensor, without a copy."""
    torch = load()
    from_numpy = torch.from_numpy

    def wrap(array: Array) -> Any:
        if array.itemsize == 2 and is_bfloat16(array.dtype):
            return from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return from_numpy(array)

    return wrap
