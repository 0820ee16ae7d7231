"""The index map of stream mode, which deals row groups into windows and shuffles within those."""

import functools
from collections.abc import Callable

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import hashing, nesting
from batchwire_proto.nesting import Indices
from batchwire_proto.order import permutation
from batchwire_proto.order.picks import IndexMap, joined, keyed_runs

# A seed and an epoch, or None for the stored order.
Shuffle = tuple[int, int] | None

_EPOCHS_KEPT = 8
_MAX_BUCKETS = 2**16


class GroupSizes:
    """The sizes of a streamed selection's row groups, from which each epoch's windows follow.

    Args:
        weights: About the decoded bytes of each group.
        firsts: Group g has the selected rows from `firsts[g]` to `firsts[g + 1]`.
        window_bytes: The most that the weights of a window should come to.
    """

    def __init__(self, weights: Indices, firsts: Indices, window_bytes: int) -> None:
        self._weights, self._firsts, self._window_bytes = weights, firsts, window_bytes
        of_shuffle = functools.partial(Windows, weights, firsts, window_bytes)
        self._windows = functools.lru_cache(_EPOCHS_KEPT)(of_shuffle)

    @classmethod
    def from_message(cls, message: pb.RowGroups) -> "GroupSizes":
        weights, firsts = (np.frombuffer(each, "<i8") for each in (message.weights, message.firsts))
        return cls(weights, firsts, message.window_bytes)

    def message(self) -> pb.RowGroups:
        weights, firsts = (each.astype("<i8").tobytes() for each in (self._weights, self._firsts))
        return pb.RowGroups(weights=weights, firsts=firsts, window_bytes=self._window_bytes)

    @property
    def is_one_window(self) -> bool:
        return int(self._weights.sum()) <= self._window_bytes

    def around(self, order: pb.Order, position: int) -> tuple[int, int]:
        """The bounds of the window with a position, which may lie past the order's epoch."""
        lap, place = divmod(position, int(self._firsts[-1]))
        starts = self.windows(order, order.epoch + lap).starts
        window = int(starts.searchsorted(place, "right"))
        start, stop = starts[window - 1 : window + 1].tolist()
        return position - place + start, position - place + stop

    def windows(self, order: pb.Order, epoch: int) -> "Windows":
        return self._windows((order.seed, epoch % 2**64) if order.shuffle else None)


class Windowed:
    """Goes through an epoch's windows in turn.

    Args:
        arranged: Gives the index map of one window, from its size, its seed, and the map from its
            places to indices.
    """

    def __init__(
        self, windows: "Windows", arranged: Callable[[int, int, IndexMap], IndexMap]
    ) -> None:
        # A reader moves forwards, so it needs only the latest.
        @functools.lru_cache(1)
        def within(window: int) -> IndexMap:
            return arranged(windows.size(window), windows.seed(window), windows.indices(window))

        self._starts, self._within = windows.starts, within

    def __call__(self, positions: Indices) -> Indices:
        starts = self._starts
        stretches = keyed_runs(starts.searchsorted(positions, "right") - 1, positions)
        return joined([self._within(window)(some - starts[window]) for window, some in stretches])


class Windows:
    """One epoch's windows. They are of about equal weight, so that the last one mixes as well.

    Attributes:
        starts: Each window's first position, and then the epoch's end.
    """

    def __init__(self, weights: Indices, firsts: Indices, window: int, shuffle: Shuffle) -> None:
        self._firsts = firsts
        self._shuffle = shuffle
        groups = np.arange(len(weights))
        if shuffle:
            key = hashing.keys("row groups", *shuffle)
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

    def size(self, window: int) -> int:
        return int(self.starts[window + 1] - self.starts[window])

    def groups(self, window: int) -> Indices:
        return np.sort(self._groups[self._bounds[window] : self._bounds[window + 1]])

    def seed(self, window: int) -> int:
        """The seed with which a window's rows take the ordinary order of so many rows."""
        key = hashing.keys("window", *(self._shuffle or (0, 0)), window)
        return int.from_bytes(key[:8], "little")

    def indices(self, window: int) -> "RangeMap":
        """From a row's place in its window, before shuffling, to its index in the selection."""
        groups = self.groups(window)
        firsts = self._firsts[groups]
        return RangeMap(nesting.offsets_of(self._firsts[groups + 1] - firsts)[:-1], firsts)

    def holding(self, indices: Indices) -> Indices:
        """The window of the row at each of these indices."""
        ranges, windows = self._by_range
        return windows.take(ranges.pieces(indices))

    @functools.cached_property
    def _by_range(self) -> tuple["RangeMap", Indices]:
        """The row groups as ranges of indices, in stored order, and the window of each."""
        ranks = self._groups.argsort()
        firsts = self._firsts[self._groups[ranks]]
        return RangeMap(firsts, firsts), self._bounds.searchsorted(ranks, "right") - 1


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
        return numbers + self._shifts.take(self.pieces(numbers))

    def pieces(self, numbers: Indices) -> Indices:
        """Which of the ranges holds each number."""
        if self._buckets is None:
            return self._later.searchsorted(numbers, "right")
        pieces = self._buckets.take(numbers >> self._bits, mode="clip")
        pieces += numbers >= self._later.take(pieces)
        return pieces
