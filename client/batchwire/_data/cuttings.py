"""`Cutting`: where the steps of an epoch lie, by a batch size or by `max_tokens`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from batchwire._data.groups import Cutter, Group
from batchwire._data.history import StepSize
from batchwire_proto.order.budgeted import TokenBudget
from batchwire_proto.steps import Steps

# Numbers of batches, by all that they depend on.
Counts = dict[object, int]

_MAX_COUNTS = 2**18


class Cutting(Protocol):
    """The steps of one epoch at one size. A `start` is the position at which some step begins."""

    def count(self, start: int) -> int:
        """The number of steps from `start` to the epoch's end."""

    def position(self, start: int, steps: int) -> int | None:
        """Where the step begins that comes so many after `start`. None if there is none."""


@dataclass(frozen=True)
class EvenCutting(Cutting):
    """The steps of a batch size, in an epoch of so many rows or items of a sampler."""

    rows: int
    size: StepSize

    def steps(self, start: int, rank: int = 0) -> Steps:
        batch_size, world_size, drop_last, _ = self.size
        return Steps(self.rows, batch_size, rank, world_size, drop_last, min(start, self.rows))

    def count(self, start: int) -> int:
        return len(self.steps(start))

    def position(self, start: int, steps: int) -> int | None:
        return start + steps * self.steps(start).stride if steps < self.count(start) else None


class BudgetCutting(Cutting):
    """The steps under `max_tokens`. Counting a group's batches needs its lengths, so it is kept."""

    def __init__(self, cutter: Cutter, size: StepSize, budget: TokenBudget, known: Counts) -> None:
        self._cutter, self._size, self._budget, self._known = cutter, size, budget, known
        grid, cursor = cutter.grid, cutter.grid.cursor
        self._data = cursor.source.fingerprint, cursor.seed, budget
        self._order = self._data, grid.epoch, repr(cursor.order_key())
        if len(known) > _MAX_COUNTS:
            known.clear()

    def count(self, start: int) -> int:
        if (key := (self._order, start)) not in self._known:
            self._known[key] = sum(count for _, count in self._counts(start))
        whole, left = divmod(self._known[key], self._size.world_size)
        return whole + (left > 0 and not self._size.drop_last)

    def position(self, start: int, steps: int) -> int | None:
        world_size = self._size.world_size
        first = self._batch(start, steps * world_size)
        if (
            first is not None
            and self._size.drop_last
            and self._batch(first, world_size - 1) is None
        ):
            return None
        return first

    def _batch(self, start: int, batches: int) -> int | None:
        """Where the batch begins that comes so many after `start`."""
        for group, count in self._counts(start):
            if batches < count:
                return self._bounds(group, start)[batches]
            batches -= count
        return None

    def _counts(self, start: int) -> Iterator[tuple[Group, int]]:
        """Each group from `start` on, and its batches from there."""
        grid = self._cutter.grid
        recut = {each.position for each in grid.cursor.recuts_before(grid.epoch, grid.rows)}
        for group in grid.groups(start):
            if group.start < start or group.end < group.stop:
                yield group, len(self._bounds(group, start)) - 1
                continue
            key: object = self._order, group
            if grid.is_steady and group.start not in recut:
                key = self._data, (group.start + grid.shift) % grid.rows
            if key not in self._known:
                self._known[key] = self._cutter.count(group, self._budget)
            yield group, self._known[key]

    def _bounds(self, group: Group, start: int) -> list[int]:
        batches = self._cutter.batches(group, self._budget)
        bounds: list[int] = batches.between(max(start, group.start), group.end).bounds.tolist()
        return bounds
