"""The plan that runs through one epoch after another."""

import functools
from collections.abc import Callable

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import IndexMap, Picks, joined, keyed_runs


class Epochs:
    """Lays epochs of `size` positions end to end. `of_lap` makes the index map of each."""

    def __init__(self, size: int, of_lap: Callable[[int], IndexMap]) -> None:
        self._size = size
        # A reader moves forwards, so it needs only the latest.
        self._of_lap = functools.lru_cache(1)(of_lap)

    def __call__(self, positions: Indices) -> Picks:
        if positions.max() < self._size:
            return Picks(self._of_lap(0)(positions), places=positions)
        laps, places = np.divmod(positions, self._size)
        indices = [self._of_lap(lap)(some) for lap, some in keyed_runs(laps, places)]
        return Picks(joined(indices), laps, places)
