"""Where the steps of one epoch lie, by a batch size or by `max_tokens`.

A `start` is the position at which some step begins.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from batchwire._data.groups import Cutter, Group
from batchwire._data.history import StepSize
from batchwire_proto.steps import Steps

# Numbers of batches, by all that they depend on.
Counts = dict[object, int]

_MAX_COUNTS = 2**18


@dataclass(frozen=True)
class EvenCutting:
    """The steps of a batch size, in an epoch of so many rows or items of a sampler."""

    rows: int
    size: StepSize

    def steps(self, start: int, rank: int = 0) -> Steps:
        batch_size, world_size, drop_last, _ = self.size
        return Steps(self.rows, batch_size, rank, world_size, drop_last, min(start, self.rows))

    def count(self, start: int) -> int:
        """The number of steps from `start` to the epoch's end."""
        return len(self.steps(start))

    def position(self, start: int, steps: int) -> int | None:
        """Where the step begins that comes so many after `start`. None if there is none."""
        return start + steps * self.steps(start).stride if steps < self.count(start) else None


class BudgetCutting:
    """Answers as `EvenCutting` does, for the steps under `max_tokens`.

    Args:
        known: Keeps each group's number of batches, since counting those needs its rows' lengths.
    """

    def __init__(self, cutter: Cutter, known: Counts) -> None:
        self._cutter, self._size, self._known = cutter, cutter.size, known
        grid, cursor = cutter.grid, cutter.grid.cursor
        self._data = cursor.source.fingerprint, cursor.seed, cutter.size.budget
        self._order = self._data, grid.epoch, repr(cursor.order_key())
        if len(known) > _MAX_COUNTS:
            known.clear()

    def count(self, start: int) -> int:
        if (key := (self._order, start)) not in self._known:
            self._known[key] = sum(count for _, count in self._counts(start))
        whole, left = divmod(self._known[key], self._size.world_size)
        return whole + (left > 0 and not self._size.drop_last)

    def position(self, start: int, steps: int) -> int | None:
        _, world_size, drop_last, _ = self._size
        first = self._batch(start, steps * world_size)
        if first is not None and drop_last and self._batch(first, world_size - 1) is None:
            return None
        return first

    def _batch(self, start: int, batches: int) -> int | None:
        """Where the batch begins that comes so many after `start`."""
        for group, count in self._counts(start):
            if batches < count:
                return int(self._cutter.batches(group, start).bounds[batches])
            batches -= count
        return None

    def _counts(self, start: int) -> Iterator[tuple[Group, int]]:
        """Each group from `start` on, with the number of its batches from there."""
        grid = self._cutter.grid
        recut = {each.position for each in grid.cursor.recuts_before(grid.epoch, grid.rows)}
        for group in grid.groups(start):
            if group.start < start or group.end < group.stop:
                yield group, len(self._cutter.batches(group, start).bounds) - 1
                continue
            key: object = self._order, group
            if grid.is_steady and group.start not in recut:
                key = self._data, (group.start + grid.shift) % grid.rows
            if key not in self._known:
                self._known[key] = self._cutter.count(group)
            yield group, self._known[key]
