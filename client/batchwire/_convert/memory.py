"""Allocating a batch's arrays. Each array gets memory of its own, of exactly its size."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire_proto.casts import DType
from batchwire_proto.nesting import Array

Shape = tuple[int, ...]

# The Python and C++ objects behind one tensor. They outweigh the values of a tiny batch.
OBJECT_BYTES = 512
_POOLED_FROM = 2**21
_IDLE_BYTES = 2**26


class Pool:
    """Reuses large blocks of memory, since faulting in a fresh block costs as much as filling it.

    A block comes back when the last array or tensor that views it is freed. That can happen on any
    thread, even inside this class, so it takes no lock.
    """

    def __init__(self) -> None:
        self._idle: deque[Array] = deque()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        block = self._take(math.prod(shape) * dtype.itemsize)
        # Every view of `lease` refers to it, because its own base is not an array.
        lease = np.frombuffer(block.data, dtype)
        weakref.finalize(lease, self._give, weakref.ref(self), block).atexit = False
        return lease.reshape(shape)

    def _take(self, size: int) -> Array:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._idle)):
                block = self._idle.pop()
                if len(block) == size:
                    return block
                self._idle.appendleft(block)
        return _fresh(size)

    @staticmethod
    def _give(owner: "weakref.ref[Pool]", block: Array) -> None:
        if (pool := owner()) is not None:
            pool._idle.append(block)
            with contextlib.suppress(IndexError):
                while len(pool._idle) > 2 and sum(map(len, pool._idle.copy())) > _IDLE_BYTES:
                    pool._idle.popleft()


def _fresh(size: int) -> Array:
    """Maps a new block from the kernel. malloc would keep freed blocks in each thread's arena."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(size, np.uint8)
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size} bytes for a batch.") from error
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(block, np.uint8)


class Allocator:
    """Hands out ordinary host memory. `wrap` makes a tensor of an array without copying it.

    Attributes:
        used: A running total of the bytes handed out.
    """

    def __init__(self, wrap: Callable[[Array], Any], pool: Pool | None = None) -> None:
        self.used = 0
        self._wrap = wrap
        self._pool = pool

    def empty(self, shape: Shape, dtype: DType) -> tuple[Array, Any]:
        """Allocates an array to fill, and the user's tensor or array, which shares its memory."""
        size = math.prod(shape) * dtype.itemsize
        self.used += size + OBJECT_BYTES
        pool = self._pool if size >= _POOLED_FROM else None
        array = pool.empty(shape, dtype) if pool else np.empty(shape, dtype)
        return array, self._wrap(array)

    def copy(self, view: Array, dtype: DType) -> Any:
        if view.nbytes >= _POOLED_FROM:
            return self._fill(view, dtype)
        array = view.astype(dtype, "C")
        self.used += array.nbytes + OBJECT_BYTES
        return self._wrap(array)

    def _fill(self, view: Array, dtype: DType) -> Any:
        array, value = self.empty(view.shape, dtype)
        np.copyto(array, view, "unsafe")
        return value


class PinnedAllocator(Allocator):
    """Hands out pinned memory, so that the copy out of a frame also pins the batch."""

    def __init__(self, allocate: Callable[[Shape, DType], tuple[Array, Any]]) -> None:
        self.used = 0
        self._allocate = allocate

    def empty(self, shape: Shape, dtype: DType) -> tuple[Array, Any]:
        self.used += pinned_size(math.prod(shape) * dtype.itemsize) + OBJECT_BYTES
        return self._allocate(shape, dtype)

    def copy(self, view: Array, dtype: DType) -> Any:
        return self._fill(view, dtype)


def pinned_size(size: int) -> int:
    """The memory that a pinned block takes, which torch rounds up to a power of two."""
    return size and 1 << (size - 1).bit_length()
