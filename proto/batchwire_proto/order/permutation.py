"""The shuffle: a keyed permutation that is computed for each position on its own.

It uses only SHA-256 and wrapping integer arithmetic, and none of NumPy's generators.
"""

import numpy as np
from numpy.typing import NDArray

from batchwire_proto.hashing import hash64, keys
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import joined

# A Feistel network mixes poorly over a small domain, so up to here rows are sorted by a hash.
_SORTED_UP_TO = 4096
_ROUNDS = 8
# The arrays of so many positions stay in the CPU's cache through all the rounds.
_AT_ONCE = 40_000


class Permutation:
    """A keyed permutation of `range(size)` that is computed per position."""

    def __init__(self, size: int, key: bytes) -> None:
        self._size = size
        self._table: Indices | None = None
        if size <= _SORTED_UP_TO:
            self._table = np.argsort(hash64(key, np.arange(size)), kind="stable")
            return
        # A position is a pair (high, low) in a grid that exceeds `size` by less than one line.
        self._low_bits = (size - 1).bit_length() // 2
        self._lines = -(-size >> self._low_bits)
        self._round_keys = np.frombuffer(key, "<u4", _ROUNDS)

    def __call__(self, positions: Indices) -> Indices:
        if self._table is not None:
            return self._table[positions]
        starts = range(0, len(positions) or 1, _AT_ONCE)
        rows = joined([self._encrypt(positions[start : start + _AT_ONCE]) for start in starts])
        outside = np.flatnonzero(rows >= self._size)
        while len(outside):
            rows[outside] = self._encrypt(rows[outside])
            outside = outside[rows[outside] >= self._size]
        return rows

    def _encrypt(self, positions: Indices) -> Indices:
        high = (positions >> self._low_bits).astype(np.uint32)
        low = (positions & ((1 << self._low_bits) - 1)).astype(np.uint32)
        for even, odd in self._round_keys.reshape(-1, 2):
            low ^= _scramble(high, even) >> (32 - self._low_bits)
            high += _scramble(low, odd) >> 1
            # NumPy vectorises division by a constant, but not the remainder.
            high -= high // self._lines * self._lines
        return high.astype(np.int64) << self._low_bits | low


def _scramble(half: NDArray[np.uint32], key: np.uint32) -> NDArray[np.uint32]:
    x = half ^ key
    x *= np.uint32(0x9E3779B1)
    x ^= x >> 15
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    return x


def in_split(rows: Indices, start: float, stop: float) -> NDArray[np.bool_]:
    """Which rows a split keeps. Each row has one fixed, random place from 0 to 1."""
    place = (hash64(keys("split"), rows) >> np.uint64(11)) / 2**53
    return (start <= place) & (place < stop)


def shuffled(rows: int, seed: int, epoch: int) -> Permutation:
    return Permutation(rows, keys("shuffle", seed, epoch))
