"""Which row groups share a window, and which positions each window holds. No I/O.

Saved loader states resume into this order, so **no value computed here may ever change**.
docs/data/streaming.md specifies it, and fixed vectors in the tests pin it.
"""

import numpy as np

from batchwire_proto import nesting
from batchwire_proto.nesting import Indices
from batchwire_proto.order import permutation

# A seed and an epoch, or None for the stored order.
Shuffle = tuple[int, int] | None

_MAX_BUCKETS = 2**16


class WindowPlan:
    """One epoch's windows. They are of about equal weight, so that the last one mixes as well.

    Row group g has the selected rows from `firsts[g]` to `firsts[g + 1]`.

    Attributes:
        starts: Each window's first position, and then the epoch's end.
    """

    def __init__(self, weights: Indices, firsts: Indices, window: int, shuffle: Shuffle) -> None:
        self._firsts = firsts
        self._shuffle = shuffle
        groups = np.arange(len(weights))
        if shuffle:
            key = permutation.keys("row groups", *shuffle)
            groups = permutation.Permutation(len(groups), key)(groups)
        before = nesting.offsets_of(weights[groups])
        total = max(1, int(before[-1]))
        share = -(-total // -(-total // window))
        counts = np.diff(firsts)[groups]
        # A selection may leave a group empty. It keeps its weight, but is never read.
        numbers, self._groups = before[:-1][counts > 0] // share, groups[counts > 0]
        self._bounds = np.append(np.flatnonzero(np.diff(numbers, prepend=-1)), len(numbers))
        self.starts = nesting.offsets_of(counts[counts > 0])[self._bounds]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def groups(self, window: int) -> Indices:
        return np.sort(self._groups[self._bounds[window] : self._bounds[window + 1]])

    def seed(self, window: int) -> int:
        """The seed with which a window's rows take the ordinary order of so many rows."""
        key = permutation.keys("window", *(self._shuffle or (0, 0)), window)
        return int.from_bytes(key[:8], "little")

    def indices(self, window: int) -> "RangeMap":
        """From a row's place in its window, before shuffling, to its index in the selection."""
        groups = self.groups(window)
        firsts = self._firsts[groups]
        return RangeMap(nesting.offsets_of(self._firsts[groups + 1] - firsts)[:-1], firsts)


class RangeMap:
    """Maps consecutive numbers from each of `starts`, which rise, to those from its `targets`."""

    def __init__(self, starts: Indices, targets: Indices) -> None:
        self._later = np.append(starts[1:], np.iinfo(np.int64).max)
        self._shifts = targets - starts
        # Searching for shuffled numbers is slow. If no bucket of numbers holds two starts, a
        # table of the buckets and one comparison do instead.
        shortest = int(np.diff(starts).min(initial=2**62))
        self._bits = max(0, shortest.bit_length() - 1)
        self._buckets: Indices | None = None
        if shortest and (count := (int(starts[-1]) >> self._bits) + 1) <= _MAX_BUCKETS:
            self._buckets = self._later.searchsorted(np.arange(count) << self._bits, "right")

    def __call__(self, numbers: Indices) -> Indices:
        if self._buckets is None:
            pieces = self._later.searchsorted(numbers, "right")
        else:
            pieces = self._buckets.take(numbers >> self._bits, mode="clip")
            pieces += numbers >= self._later.take(pieces)
        return numbers + self._shifts.take(pieces)
