"""Dividing rows among their owners, such as sources or shards, and putting them back in order."""

import functools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices

# From here, a second copy of a row costs more than scattering each batch on its own.
_WIDE_ROW_BYTES = 2048
# Up to here, gathering rows is quicker than scattering them, even after joining them first.
_NARROW_ROW_BYTES = 16


def slots_by_owner(owners: Indices) -> Iterator[tuple[int, Indices]]:
    """Each number that is among `owners`, with the places at which it is."""
    counts = np.bincount(owners)
    # NumPy sorts narrow integers by radix, which is several times quicker.
    slots, start = owners.astype(np.min_scalar_type(len(counts))).argsort(kind="stable"), 0
    present = counts.nonzero()[0]
    for owner, stop in zip(present.tolist(), counts[present].cumsum().tolist(), strict=True):
        yield owner, slots[start:stop]
        start = stop


class Scatter:
    """Interleaves pieces of a column. `places` says where the rows of each piece go."""

    def __init__(self, places: Sequence[Indices]) -> None:
        self.rows = sum(map(len, places))
        self._places = places

    @functools.cached_property
    def _order(self) -> Indices:
        """For each place, its row among the pieces end to end."""
        order = np.empty(self.rows, np.int64)
        order[np.concatenate(self._places)] = np.arange(self.rows)
        return order

    def arrow(self, pieces: Sequence[pa.Array], kind: pa.DataType) -> pa.Array:
        pieces = [piece if piece.type == kind else piece.cast(kind) for piece in pieces]
        if len(pieces) == 1:
            return pieces[0]
        views = [view for piece in pieces if (view := nesting.dense_rows(piece)) is not None]
        if len(views) < len(pieces):
            return nesting.take(pa.concat_arrays(pieces), self._order, compact=False)
        rows = np.asarray(self.numpy(views, views[0].dtype))
        return nesting.from_dense(kind, self.rows, pa.py_buffer(rows.view(np.uint8)))

    def numpy(self, pieces: Sequence[Array], dtype: np.dtype[Any]) -> Any:
        """Interleaves arrays. Wide rows give a stand-in that scatters them when it is copied."""
        first = pieces[0]
        if any(piece.dtype != first.dtype for piece in pieces):
            pieces = [piece.astype(dtype) for piece in pieces]
        row_bytes = pieces[0][:1].nbytes
        if row_bytes <= _NARROW_ROW_BYTES:
            return np.concatenate(pieces).take(self._order, 0, mode="clip")
        # NumPy moves a row fastest as one opaque item.
        item = np.dtype((np.void, row_bytes))
        rows = [np.frombuffer(np.ascontiguousarray(piece).view(np.uint8), item) for piece in pieces]
        shape, pairs = (self.rows, *first.shape[1:]), zip(rows, self._places, strict=True)
        if row_bytes >= _WIDE_ROW_BYTES:
            parts = [(own, at, at.tolist()) for own, at in pairs]
            return _LazyScatter(parts, 0, shape, pieces[0].dtype)
        scattered = np.empty(self.rows, item)
        for own, at in pairs:
            scattered[at] = own
        return scattered.view(pieces[0].dtype).reshape(shape)


@dataclass
class _LazyScatter:
    """The part of an array's interface that conversion uses. Slices are lazy too."""

    parts: list[tuple[Array, Indices, list[int]]]
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.parts[0][0].itemsize

    def __getitem__(self, rows: slice) -> "_LazyScatter":
        shape = (rows.stop - rows.start, *self.shape[1:])
        return _LazyScatter(self.parts, self.start + rows.start, shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.astype(dtype or self.dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`np.copyto` scatters straight into a batch's memory, unless it must cast."""
        if function is not np.copyto:
            return NotImplemented
        target, _, *casting = args
        if target.dtype == self.dtype and target.flags.c_contiguous:
            return self._scatter(target)
        return np.copyto(target, self.astype(self.dtype), *casting, **kwargs)

    def astype(self, dtype: np.dtype[Any], order: str = "C") -> Array:
        self._scatter(array := np.empty(self.shape, self.dtype))
        return array.astype(dtype, copy=False)

    def _scatter(self, array: Array) -> None:
        start, stop = self.start, self.start + self.shape[0]
        into = np.frombuffer(array.view(np.uint8), self.parts[0][0].dtype)
        for rows, places, listed in self.parts:
            first, last = bisect_left(listed, start), bisect_left(listed, stop)
            if first < last:
                into[places[first:last] - start] = rows[first:last]
