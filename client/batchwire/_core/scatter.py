"""Putting the decoded rows of a mixture's sources into the blend's order."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwire._convert.dtypes import DType
from batchwire_proto.nesting import Array, Indices

# From here, a second copy of a row costs more than dealing each batch on its own.
_WIDE_ROW_BYTES = 2048
# Up to here, gathering rows is quicker than scattering them, even after joining them first.
_NARROW_ROW_BYTES = 16


class Scatter:
    """Deals the columns of one frame. `places` says where the rows of each piece go."""

    def __init__(self, places: Sequence[Indices]) -> None:
        self._places = places
        self._rows = sum(map(len, places))
        self._order: Indices | None = None

    def __call__(self, pieces: Sequence[Array], dtype: DType) -> Any:
        """An array of the dealt rows, or for wide rows something that deals them when copied."""
        first = pieces[0]
        if any(piece.dtype != first.dtype for piece in pieces):
            pieces = [piece.astype(dtype) for piece in pieces]
        row_bytes = pieces[0][:1].nbytes
        if row_bytes <= _NARROW_ROW_BYTES:
            if self._order is None:
                self._order = np.empty(self._rows, np.int64)
                self._order[np.concatenate(self._places)] = np.arange(self._rows)
            return np.concatenate(pieces).take(self._order, 0, mode="clip")
        # NumPy moves a row fastest as one opaque item.
        item = np.dtype((np.void, row_bytes))
        rows = [np.frombuffer(np.ascontiguousarray(piece).view(np.uint8), item) for piece in pieces]
        shape, pairs = (self._rows, *first.shape[1:]), zip(rows, self._places, strict=True)
        if row_bytes >= _WIDE_ROW_BYTES:
            return _Undealt(
                [(own, at, at.tolist()) for own, at in pairs], 0, shape, pieces[0].dtype
            )
        dealt = np.empty(self._rows, item)
        for own, at in pairs:
            dealt[at] = own
        return dealt.view(pieces[0].dtype).reshape(shape)


class _Undealt:
    """The part of an array's interface that `Plan` and `Memory` use. Slices are lazy too."""

    def __init__(
        self,
        parts: list[tuple[Array, Indices, list[int]]],
        start: int,
        shape: tuple[int, ...],
        dtype: DType,
    ) -> None:
        self._parts = parts
        self._start = start
        self.shape = shape
        self.dtype = dtype
        self.nbytes = shape[0] * parts[0][0].itemsize

    def __getitem__(self, rows: slice) -> "_Undealt":
        shape = (rows.stop - rows.start, *self.shape[1:])
        return _Undealt(self._parts, self._start + rows.start, shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.astype(dtype or self.dtype)

    def astype(self, dtype: DType, order: str = "C") -> Array:
        array = np.empty(self.shape, self.dtype)
        start, stop = self._start, self._start + self.shape[0]
        into = np.frombuffer(array.view(np.uint8), self._parts[0][0].dtype)
        for rows, places, listed in self._parts:
            first, last = bisect_left(listed, start), bisect_left(listed, stop)
            if first < last:
                into[places[first:last] - start] = rows[first:last]
        return array.astype(dtype, copy=False)
