"""Under `max_tokens`: dealing an epoch's batches to the ranks."""

from typing import NamedTuple

import numpy as np

from batchwire._data.groups import BatchRun, Cutter
from batchwire_proto import nesting
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks
from batchwire_proto.steps import UnevenSteps


class Hand(NamedTuple):
    """One rank's batches of some steps, with their rows and each row's length."""

    turns: UnevenSteps
    picks: Picks
    lengths: Indices
    is_last: bool


class Dealer:
    """Gives a rank's batches from position `start` on, those of about one group at a time."""

    def __init__(self, cutter: Cutter, rank: int, start: int) -> None:
        self._cutter, self._size, self._rank = cutter, cutter.size, rank
        nothing = np.empty(0, np.int64)
        self._held = BatchRun(np.array([start]), Picks(nothing), nothing)

    def __call__(self) -> Hand | None:
        """The next hand, or None at the end. After an error it can be called again."""
        grid, world_size = self._cutter.grid, self._size.world_size
        # One whole step is held back, so that the hand with the last step can be marked as last.
        while len(self._held.bounds) <= 2 * world_size and self._end < grid.rows:
            more = self._cutter.batches(grid.group_at(self._end), self._end)
            self._held = self._held.followed_by(more)
        held, count = self._held, len(self._held.bounds) - 1
        if self._end < grid.rows:
            count -= count % world_size + world_size
        elif self._size.drop_last:
            count -= count % world_size
        if not count:
            return None
        turns = UnevenSteps.of(held.bounds[: count + 1], self._rank, world_size)
        own = nesting.expand(turns.starts - held.bounds[0], turns.rows)
        self._held = held.after(count)
        return Hand(turns, held.picks[own], held.lengths[own], self._end == grid.rows)

    @property
    def _end(self) -> int:
        """The position after the batches that have been cut."""
        return int(self._held.bounds[-1])
