"""The index map that puts rows of similar length together."""

from itertools import pairwise

import numpy as np

from batchwire_proto import nesting
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import IndexMap, joined, keyed_runs

MAX_GROUP_ROWS = 2**22
# The lengths of this many rows, or of one sweep, are asked for together, since that may be a call.
ROWS_AT_ONCE = 2**17

# Lengths rise and fall twice in a group. Fewer sweeps would tie length more closely to the step,
# and more would widen the range of lengths in a batch.
_SWEEPS = 4


class Grouped:
    """Cuts each `group_rows` positions of `inner` into sweeps, and sorts each sweep by length.

    Sweeps are sorted down and up in turn, so neighbours are alike across their ends too.

    Args:
        flipped: Begin with a sweep that is sorted up.
        lengths: Gives the lengths of the rows at some indices.
    """

    def __init__(
        self, inner: IndexMap, size: int, group_rows: int, flipped: bool, lengths: IndexMap
    ) -> None:
        self._inner, self._size, self._group_rows = inner, size, group_rows
        self._flipped, self._lengths = flipped, lengths
        self._sorted: dict[int, Indices] = {}

    def __call__(self, positions: Indices) -> Indices:
        groups = positions // self._group_rows
        firsts = groups * self._group_rows
        sizes = np.minimum(self._group_rows, self._size - firsts)
        stretches = list(
            keyed_runs(groups * _SWEEPS + (positions - firsts) * _SWEEPS // sizes, positions)
        )
        at_once, indices = max(1, ROWS_AT_ONCE * _SWEEPS // self._group_rows), []
        for at, (sweep, some) in enumerate(stretches):
            if sweep not in self._sorted:
                self._sort([each for each, _ in stretches[at : at + at_once]])
            indices.append(self._sorted[sweep][some - self._bounds(sweep)[0]])
        # A reader moves forwards, so it needs only the latest.
        self._sorted = {sweep: self._sorted[sweep].copy()}
        return joined(indices)

    def _bounds(self, sweep: int) -> tuple[int, int]:
        """The first position of a sweep, and that after its last."""
        group, part = divmod(sweep, _SWEEPS)
        first = group * self._group_rows
        size = min(self._group_rows, self._size - first)
        return first - (-size * part // _SWEEPS), first - (-size * (part + 1) // _SWEEPS)

    def _sort(self, sweeps: list[int]) -> None:
        starts, stops = np.array(list(map(self._bounds, sweeps))).T
        indices = self._inner(nesting.expand(starts, stops - starts))
        lengths, self._sorted = self._lengths(indices), {}
        spans = pairwise(nesting.offsets_of(stops - starts).tolist())
        for sweep, (start, stop) in zip(sweeps, spans, strict=True):
            sign = 1 if (sweep + self._flipped) % 2 else -1
            # One sort of numbers that hold both is several times quicker than a stable argsort.
            both = np.sort(sign * MAX_GROUP_ROWS * lengths[start:stop] + np.arange(stop - start))
            self._sorted[sweep] = indices[start:stop][both & (MAX_GROUP_ROWS - 1)]


def sorting_bytes(group_rows: int, size: int) -> int:
    """The memory that grouping `size` rows takes: five arrays of int64 for what is sorted."""
    return 5 * 8 * min(max(group_rows // _SWEEPS, ROWS_AT_ONCE), size)
