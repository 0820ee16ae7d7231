"""The row at each position of a stream: shuffled, grouped by length, and run on across epochs.

Like `permutation`, on which it builds, **nothing computed here may ever change**.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order import permutation
from batchwire_proto.order.draws import Draws
from batchwire_proto.steps import MAX_GROUP_ROWS, ORDER_VERSION, SAMPLED_ORDER_VERSION

# Lengths rise and fall twice in a group. Fewer sweeps would tie length more closely to the step,
# and more would widen the range of lengths in a batch.
_SWEEPS = 4


class EpochOrder:
    """Maps positions to indices below `size`.

    Args:
        lengths: Gives the rows' lengths, for grouping.
        check: Called between epochs and sweeps, of which one block of positions may touch
            thousands. It raises to give up.
        draws: If given, the shuffled indices number an epoch's draws, and their rows are returned.
    """

    def __init__(
        self,
        size: int,
        asked: pb.Order,
        lengths: Callable[[Indices], Indices] | None,
        check: Callable[[], None],
        draws: Draws | None = None,
    ) -> None:
        self._size = size
        self._asked = asked
        self._lengths = lengths
        self._check = check
        self._draws = draws
        # A stream moves forwards, so it needs only the latest of each.
        self._shuffled: tuple[int, Callable[[Indices], Indices]] | None = None
        self._sorted: tuple[tuple[int, int], Indices] | None = None

    def __call__(self, positions: Indices) -> Indices:
        if not self._asked.run_on:
            return self._within(self._asked.epoch, positions)
        laps, positions = np.divmod(positions, self._size)
        first = self._asked.epoch
        return by_key(laps, positions, lambda lap, some: self._within(first + lap, some))

    def _within(self, epoch: int, positions: Indices) -> Indices:
        self._check()
        if self._lengths is None:
            return self._ungrouped(epoch, positions)
        groups, inside = np.divmod(positions, self._asked.group_rows)
        sizes = np.minimum(self._asked.group_rows, self._size - groups * self._asked.group_rows)
        sweeps = groups * _SWEEPS + inside * _SWEEPS // sizes
        return by_key(sweeps, positions, functools.partial(self._from_sweep, epoch))

    def _ungrouped(self, epoch: int, positions: Indices) -> Indices:
        indices = self._permute(epoch, positions)
        return self._draws(self._asked.seed, epoch, indices) if self._draws else indices

    def _permute(self, epoch: int, positions: Indices) -> Indices:
        if not self._asked.shuffle:
            return positions
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, permutation.shuffled(self._size, self._asked.seed, epoch)
        return self._shuffled[1](positions)

    def _from_sweep(self, epoch: int, sweep: int, positions: Indices) -> Indices:
        """Sweeps are sorted up and down in turn, so neighbours are alike across their ends too."""
        self._check()
        group, part = divmod(sweep, _SWEEPS)
        first = group * self._asked.group_rows
        size = min(self._asked.group_rows, self._size - first)
        start, stop = (first - (-size * end // _SWEEPS) for end in (part, part + 1))
        if self._lengths and (self._sorted is None or self._sorted[0] != (epoch, sweep)):
            indices = self._ungrouped(epoch, np.arange(start, stop))
            key = permutation.keys("group", self._asked.seed, epoch)
            flipped = self._asked.shuffle and key[0] & 1
            sign = 1 if (sweep + flipped) % 2 else -1
            ranks = np.argsort(sign * self._lengths(indices), kind="stable")
            self._sorted = (epoch, sweep), indices[ranks]
        return self._sorted[1][positions - start] if self._sorted else positions


def check(asked: pb.Order) -> None:
    """Raises unless this server can give the order."""
    if not ORDER_VERSION <= asked.version <= SAMPLED_ORDER_VERSION:
        raise OptionError(
            f"This server knows order version {ORDER_VERSION} and {SAMPLED_ORDER_VERSION}, "
            f"not {asked.version}. Upgrade the server."
        )
    if asked.group_by and not 0 < asked.group_rows <= MAX_GROUP_ROWS:
        raise OptionError(f"group_rows must be from 1 to {MAX_GROUP_ROWS}.")


def sorting_bytes(asked: pb.Order, size: int) -> int:
    """The memory that grouping takes: five arrays of int64 for a sweep."""
    return 5 * 8 // _SWEEPS * min(asked.group_rows, size)


def row_seeds(asked: pb.Order, laps: Indices, rows: Indices, purpose: str) -> Array:
    """A uint64 for each row, keyed by (seed, epoch, row). `laps` count epochs from that asked."""

    def of_lap(lap: int, some: Indices) -> Indices:
        key = permutation.keys(purpose, asked.seed, asked.epoch + lap)
        return permutation.hash64(key, some).view(np.int64)

    return by_key(laps, rows, of_lap).view(np.uint64)


def by_key(keys: Indices, values: Indices, function: Callable[[int, Indices], Indices]) -> Indices:
    """Applies `function` to each run of `values` that has one key."""
    return np.concatenate([function(key, run) for key, run in keyed_runs(keys, values)])


def keyed_runs(keys: Indices, values: Indices) -> Iterator[tuple[int, Indices]]:
    bounds = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return ((int(keys[start]), values[start:stop]) for start, stop in pairwise(bounds))
