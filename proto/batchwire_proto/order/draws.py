"""The rows that an epoch draws by weight or by class, each as often as it is due, to within one.

An epoch of N rows has N numbered draws, which the shuffle then permutes as it would rows. Any draw
is worked out on its own, in constant time.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from batchwire_proto.hashing import GOLDEN, hash64, keys
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.permutation import Permutation

# Beyond this, 62 bits no longer hold every row's share to within one draw.
MAX_ROWS = 2**30
AT_ONCE = 2**16

# Eight ends fill a cache line.
_BLOCK_BITS = 3
_BLOCK = 1 << _BLOCK_BITS


class Draws(Protocol):
    """Maps the numbers of an epoch's draws to rows."""

    def __call__(self, seed: int, epoch: int, numbers: Indices) -> Indices: ...


# Gives zeros of a length and type, which the draws keep.
Allocate = Callable[[int, DTypeLike], Array]
# Gives consecutive slices of at most `AT_ONCE` that cover a length. It raises to give up.
Chunks = Callable[[int], Iterator[slice]]


class WeightedDraws(Draws):
    """Draws `rows` in proportion to their float64 `weights`, which it overwrites.

    A row that is due 2.3 draws gets two in every epoch, and has a remainder of 0.3. The remainders
    lie end to end on a line, and each *extra* draw takes the one under a tooth of a comb whose
    teeth are one draw apart. No remainder is long enough to meet two.

    The line is in a scattered order, or rows that alternate would be drawn or missed all together.
    Each epoch moves the comb, and also rotates every block of the line on its own, since a few
    distinct weights would otherwise allow only a few distinct epochs.
    """

    def __init__(self, rows: Array, weights: Array, allocate: Allocate, chunks: Chunks) -> None:
        shares = _as_integers(weights, chunks)
        self._step = int(shares.sum()) // len(rows)
        # The row of each certain draw, and then for each extra one the first block it may meet.
        self._index = allocate(len(rows), rows.dtype)
        self._certain = 0
        for some in chunks(len(rows)):
            counts = shares[some] // self._step
            shares[some] -= counts * self._step
            firsts = self._certain + np.cumsum(counts) - counts
            self._index[firsts[counts > 0]] = rows[some][counts > 0]
            self._certain += int(counts.sum())
        # Rows only ever rise, so this fills in the later copies of each.
        np.maximum.accumulate(self._index[: self._certain], out=self._index[: self._certain])
        self._lay_out(rows, shares, allocate, chunks)
        for some in chunks(len(rows) - self._certain):
            teeth = np.arange(some.start, some.stop) * self._step
            self._index[self._certain :][some] = self._bounds.searchsorted(teeth, "right") - 1

    def _lay_out(self, rows: Array, remainders: Array, allocate: Allocate, chunks: Chunks) -> None:
        """Lays the remainders on the line: that of row `_owners[i]` begins at `_starts[i]`."""
        # Empty places fill the last block.
        places = -(-np.count_nonzero(remainders) // _BLOCK) * _BLOCK
        self._owners = allocate(int(places), rows.dtype)
        self._starts = allocate(int(places) + 1, np.int64)
        at = 0
        for indices in _scattered(len(rows), chunks):
            lengths = remainders.take(indices)
            indices, lengths = indices[lengths > 0], lengths[lengths > 0]
            self._owners[at : at + len(indices)] = rows.take(indices)
            self._starts[at + 1 : at + 1 + len(indices)] = self._starts[at] + np.cumsum(lengths)
            at += len(indices)
        self._starts[at:] = self._starts[at]
        self._bounds = allocate(int(places) // _BLOCK + 1, np.int64)
        self._bounds[:] = self._starts[::_BLOCK]

    def __call__(self, seed: int, epoch: int, numbers: Indices) -> Indices:
        found = self._index.take(numbers).astype(np.int64)
        extra = np.flatnonzero(numbers >= self._certain)
        teeth = (numbers.take(extra) - self._certain) * self._step
        teeth += _turned("weights", seed, epoch, self._step)
        blocks = self._blocks_under(teeth, found.take(extra))
        low, high = self._bounds.take(blocks), self._bounds.take(blocks + 1)
        at = blocks << _BLOCK_BITS
        first = hash64(keys("rotate", seed, epoch), blocks).view(np.int64) & (_BLOCK - 1)
        teeth += self._starts.take(at + first) - low
        teeth -= (high - low) * (teeth >= high)
        for bit in reversed(range(_BLOCK_BITS)):
            at += (self._starts.take(at + (1 << bit)) <= teeth) * (1 << bit)
        found[extra] = self._owners.take(at)
        return found

    def _blocks_under(self, teeth: Indices, blocks: Indices) -> Indices:
        """The block under each tooth, given the first block that the tooth may meet."""
        # A search of the whole line would miss the CPU's cache at every level, and few need one.
        blocks += self._bounds.take(blocks + 1) <= teeth
        further = np.flatnonzero(self._bounds.take(blocks + 1) <= teeth)
        blocks[further] = self._bounds.searchsorted(teeth[further], "right") - 1
        return blocks


class BalancedDraws(Draws):
    """Draws `rows` so that their `classes`, numbered from 0 with no gaps, take turns.

    The rows of a class stand in a ring, in a scattered order. An epoch goes round it from a place
    of its own, so it passes over some rows of a large class, and laps a small one.
    """

    def __init__(self, rows: Array, classes: Array, allocate: Allocate, chunks: Chunks) -> None:
        self._sizes = allocate(int(classes.max()) + 1, np.int64)
        for some in chunks(len(rows)):
            self._sizes += np.bincount(classes[some], minlength=len(self._sizes))
        self._members = allocate(len(rows), rows.dtype)
        self._starts = free = allocate(len(self._sizes), np.int64)
        free[1:] = np.cumsum(self._sizes[:-1])
        for indices in _scattered(len(rows), chunks):
            # One sort of numbers that hold both is several times quicker than a stable argsort.
            both = np.sort(classes.take(indices).astype(np.int64) << 32 | np.arange(len(indices)))
            own, indices = both >> 32, indices.take(both & (2**32 - 1))
            counts = np.bincount(own, minlength=len(free))
            places = (free - (np.cumsum(counts) - counts)).take(own) + np.arange(len(own))
            self._members[places] = rows.take(indices)
            free += counts
        self._starts -= self._sizes

    def __call__(self, seed: int, epoch: int, numbers: Indices) -> Indices:
        count = len(self._sizes)
        # The turns go on from epoch to epoch, so the classes with one draw more change.
        first = (_word("classes", seed) + epoch * len(self._members)) % count
        turns = numbers // count
        classes = numbers - turns * count + first
        classes -= count * (classes >= count)
        sizes = self._sizes.take(classes)
        turns += sizes * _turned("balance", seed, epoch, 2**32) >> 32
        places = self._starts.take(classes) + turns % sizes
        return self._members.take(places).astype(np.int64)


def _as_integers(weights: Array, chunks: Chunks) -> Indices:
    """Scales weights in place by a power of two, which is exact, to a sum of just under 2**62."""
    shift = 32 - math.frexp(weights.max())[1]
    rough = (np.ceil(np.ldexp(weights[some], shift)) for some in chunks(len(weights)))
    shift += 62 - sum(int(part.astype(np.int64).sum()) for part in rough).bit_length()
    shares = weights.view(np.int64)
    for some in chunks(len(weights)):
        shares[some] = np.ldexp(weights[some], shift).astype(np.int64)
    return shares


def _scattered(size: int, chunks: Chunks) -> Iterator[Indices]:
    permute = Permutation(size, keys("scatter"))
    return (permute(np.arange(some.start, some.stop)) for some in chunks(size))


def _word(purpose: str, seed: int) -> int:
    return int.from_bytes(keys(purpose, seed)[:8], "little")


def _turned(purpose: str, seed: int, epoch: int, size: int) -> int:
    """A place below `size`. Each epoch's is far from the last, and any few are spread evenly."""
    return (_word(purpose, seed) + epoch * GOLDEN) % 2**64 * size >> 64
