"""Laying nested lists out as a rectangle, with a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire._convert.leaves import Level
from batchwire._convert.memory import Allocator
from batchwire_proto import nesting
from batchwire_proto.casts import DType
from batchwire_proto.nesting import Array, Indices

_BOOL = np.dtype(np.bool_)


@dataclass(slots=True)
class Lists:
    """Some rows of nested lists: the lengths at each level, and the values end to end."""

    lengths: list[Indices]
    values: Array
    valid: Array | None
    _offsets: list[Indices] | None = None

    def rows(self, start: int, stop: int) -> "Lists":
        if self._offsets is None:
            self._offsets = [nesting.offsets_of(level) for level in self.lengths]
        lengths = []
        for level, offsets in zip(self.lengths, self._offsets, strict=True):
            lengths.append(level[start:stop])
            start, stop = offsets[start], offsets[stop]
        valid = None if self.valid is None else self.valid[start:stop]
        return Lists(lengths, self.values[start:stop], valid)


@dataclass(frozen=True)
class Padding:
    """The rule by which one key's lists are padded. Each value has the shape `inner`."""

    levels: Sequence[Level]
    inner: tuple[int, ...]
    dtype: DType
    fill: Any
    masked: bool
    left: bool
    multiple: int

    def __call__(self, pieces: Sequence[Lists], memory: Allocator) -> tuple[Any, ...]:
        """Pads the rows of all pieces into one array. Gives that, and its mask if one is wanted."""
        rows = sum(len(piece.lengths[0]) for piece in pieces)
        sizes, shape = [], [rows]
        for depth, level in enumerate(self.levels):
            size = level.size
            if size is None:
                longest = max(int(piece.lengths[depth].max(initial=0)) for piece in pieces)
                size = -(-longest // self.multiple) * self.multiple
            sizes.append(size)
            shape += [size] if level.shape is None else level.shape
        array, value = memory.empty((*shape, *self.inner), self.dtype)
        array = array.reshape(rows, *sizes, *self.inner)
        if self.fill == 0:
            array.reshape(-1).view(np.uint8).fill(0)
        else:
            array.fill(self.fill)
        flags, mask = memory.empty((*shape, *self.inner), _BOOL) if self.masked else (None, None)
        start = 0
        for piece in pieces:
            stop = start + len(piece.lengths[0])
            filled = self._slots(piece.lengths, sizes)
            array[start:stop][filled] = piece.values
            if flags is not None:
                if piece.valid is not None:
                    filled[filled.copy()] = piece.valid
                spread = filled.reshape(*filled.shape, *(1 for _ in self.inner))
                flags.reshape(array.shape)[start:stop] = spread
            start = stop
        return (value, mask) if self.masked else (value,)

    def _slots(self, lengths: list[Indices], sizes: list[int]) -> Array:
        """A mask of the padded array, which is True where a value goes, built level by level."""
        # The narrowest type lets the comparison cover the most slots an instruction.
        narrow = np.int16 if max(sizes) < 2**15 else np.int64
        filled: Array | None = None
        for level, size in zip(lengths, sizes, strict=True):
            counts: Array = level.astype(narrow)
            if filled is not None:
                counts = np.zeros(filled.shape, narrow)
                counts[filled] = level
            places = np.arange(size, dtype=narrow)
            filled = (size - 1 - places if self.left else places) < counts[..., None]
        return np.asarray(filled)
