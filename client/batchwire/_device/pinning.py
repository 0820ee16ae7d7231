"""Putting batches in pinned memory, on the background thread."""

from collections.abc import Collection
from typing import Any

import numpy as np

from batchwire._convert.memory import Shape
from batchwire._core import lazy_torch
from batchwire._core.structure import map_leaves
from batchwire._device.backend import Backend
from batchwire_proto.casts import DType, is_bfloat16
from batchwire_proto.nesting import Array

# By the size of an element, a type in which NumPy can copy its bits, whatever they mean.
_BITS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


def pinned_empty(pinner: Backend, shape: Shape, dtype: DType) -> tuple[Array, Any]:
    """Allocates a pinned tensor. Gives a NumPy view to fill, and the tensor."""
    torch = lazy_torch.load()
    if is_bfloat16(dtype):
        tensor = pinner.pinned_empty(shape, torch.bfloat16)
        return tensor.view(torch.int16).numpy().view(dtype), tensor
    tensor = pinner.pinned_empty(shape, getattr(torch, dtype.name))
    return tensor.numpy(), tensor


def pinned_copy(pinner: Backend, skip_keys: Collection[str], batch: Any) -> Any:
    """Copies the tensors of a user's `collate_fn` to pinned memory, in the same memory format."""
    torch = lazy_torch.load()

    def pin(leaf: Any) -> Any:
        plain = type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided
        if not plain or leaf.is_nested or leaf.is_quantized or pinner.is_pinned(leaf):
            return leaf
        pinned = pinner.pinned_like(leaf)
        _copy_on_this_thread(pinned, leaf)
        return pinned

    return map_leaves(pin, batch, skip_keys)


def _copy_on_this_thread(target: Any, source: Any) -> None:
    """Copies a tensor's values without starting any thread.

    Torch's own copy would start a thread for each core, in each rank, and let them spin.
    `torch.set_num_threads(1)` is no remedy, since threads that start later inherit it.
    """
    has_names = any(getattr(source, "names", ()))
    if source.requires_grad or source.is_conj() or source.is_neg() or has_names:
        target.copy_(source)  # There is more to these than their bits.
    else:
        bits = getattr(lazy_torch.load(), _BITS[source.element_size()])
        # `numpy()` would stop a `collate_fn` from ever resizing a buffer that it reuses.
        np.copyto(target.view(bits).numpy(), np.from_dlpack(source.view(bits)))
