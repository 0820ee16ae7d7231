"""Under `max_tokens`: an epoch's groups of positions, each of which is cut into batches alone."""

import bisect
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from batchwire._data import earlier
from batchwire._data.cursor import Cursor
from batchwire._data.history import Recut, StepSize
from batchwire._data.lengths import served_lengths
from batchwire._data.remote import DatasetSource
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import hashing, nesting
from batchwire_proto.nesting import Indices
from batchwire_proto.order import budgeted
from batchwire_proto.order.budgeted import TokenBudget
from batchwire_proto.order.mixed import Blend, Mixed
from batchwire_proto.order.picks import Picks, Plan
from batchwire_proto.order.preceded import Preceded


class BatchRun(NamedTuple):
    """Consecutive batches of an epoch.

    Attributes:
        bounds: The first position of each batch, and the position after the last.
        picks, lengths: The rows at those positions.
    """

    bounds: Indices
    picks: Picks
    lengths: Indices

    def between(self, start: int, stop: int) -> "BatchRun":
        """The batches within these positions."""
        inner = self.bounds[(start < self.bounds) & (self.bounds < stop)]
        some = slice(start - self.bounds[0], stop - self.bounds[0])
        return BatchRun(
            np.concatenate([[start], inner, [stop]]), self.picks[some], self.lengths[some]
        )

    def after(self, count: int) -> "BatchRun":
        """The batches after the first `count`."""
        some = slice(self.bounds[count] - self.bounds[0], None)
        return BatchRun(self.bounds[count:], self.picks[some], self.lengths[some])

    def followed_by(self, other: "BatchRun") -> "BatchRun":
        bounds, lengths = np.append(self.bounds, other.bounds[1:]), [self.lengths, other.lengths]
        return BatchRun(bounds, Picks.joined([self.picks, other.picks]), np.concatenate(lengths))


class Group(NamedTuple):
    """The positions from `start` to `stop`. Those from `end` on were cut anew, in later groups."""

    start: int
    stop: int
    end: int


class GroupGrid:
    """Says where the groups of one epoch begin and end. No I/O.

    Attributes:
        is_steady: Every epoch has the same groups, and so the same number of batches. That needs a
            dataset that is neither drawn from nor streamed.
        shift: A steady epoch begins so far into the order of epoch 0.
    """

    def __init__(self, cursor: Cursor, epoch: int) -> None:
        self.cursor, self.epoch, self.rows = cursor, epoch, cursor.source.rows
        self.orders, order, source = cursor.orders(epoch), cursor.order, cursor.source
        streamed = ((at, part.group_sizes()) for at, part in enumerate(source.parts) if part.rows)
        self._windowed = {at: sizes for at, sizes in streamed if sizes and not sizes.is_one_window}
        count = max(1, -(-self.rows // order.group_rows))
        self._size, self.shift = -(-self.rows // count), 0
        is_plain = isinstance(source, DatasetSource) and not source.is_drawn
        self.is_steady = is_plain and not self._windowed
        if self.is_steady and order.shuffle:
            turn = int.from_bytes(hashing.keys("first group", cursor.seed, epoch)[:8], "little")
            self.shift = turn % count * self._size

    def group_at(self, position: int) -> Group:
        """The group of a position, within which the weights and the windows do not change."""
        recuts = [each for each in self.cursor.history.recuts if each.epoch == self.epoch]
        for recut in recuts:
            if recut.start <= position < recut.position:
                return Group(recut.start, recut.stop, recut.position)
        place = (position + self.shift) % self.rows
        start = position - place % self._size
        stop = min(start + self._size, position + self.rows - place, self.rows)
        blend, until = self.cursor.blend_at(self.epoch, position)
        earlier_recuts = (each.position for each in recuts if each.position <= position)
        start, stop = max(start, blend.since, *earlier_recuts), int(min(stop, until))
        for source, sizes in self._windowed.items():
            window = sizes.around(self.orders[source], blend.used(position)[source])
            start, stop = (_reaching(blend, source, used, range(start, stop)) for used in window)
        return Group(start, stop, stop)

    def groups(self, position: int) -> Iterator[Group]:
        """The group of a position, and the later ones."""
        while position < self.rows:
            yield (group := self.group_at(position))
            position = group.end


class Cutter:
    """Cuts the groups of one epoch into batches, by the lengths that it asks the servers for.

    Args:
        size: The size of the steps, which must have a budget.
        options: The options of the pass under way, if there is one.
        alone: The rows themselves will not be read next.
    """

    def __init__(
        self,
        cursor: Cursor,
        epoch: int,
        size: StepSize,
        options: ReadOptions | None = None,
        *,
        alone: bool = True,
    ) -> None:
        self.grid = grid = GroupGrid(cursor, epoch)
        self.size, self._budget = size, cast(TokenBudget, size.budget)
        options = options or ReadOptions.without_loader(cursor.source.routing.count)
        self._cursor, self._epoch, self._options = cursor, epoch, options
        parts = cursor.source.parts
        # Without `group_by`, which would sort each part by itself.
        plain = [
            pb.Order(shuffle=own.shuffle, seed=own.seed, epoch=0 if grid.is_steady else own.epoch)
            for own in grid.orders
        ]
        self._plans = [part.plan(own, options) for part, own in zip(parts, plain, strict=True)]
        if grid.shift:
            unshifted = self._plans[0]
            self._plans = [lambda positions: unshifted((positions + grid.shift) % grid.rows)]
        self._lengths = partial(served_lengths, parts, grid.orders, options=options, alone=alone)
        self._left = dict(cursor.left_over)

    def count(self, group: Group) -> int:
        """The number of batches in a whole group."""
        return budgeted.count(self._lengths(self._dealt(group)), self._budget)

    def batches(self, group: Group, start: int) -> BatchRun:
        """The batches of a group, from a position up to the group's `end`."""
        picks, lengths, served, sizes = self._cut(group, self._budget)
        whole = BatchRun(group.start + nesting.offsets_of(sizes), picks[served], lengths[served])
        return whole.between(max(start, group.start), group.end)

    def _cut(self, group: Group, budget: TokenBudget) -> tuple[Picks, Indices, Indices, Indices]:
        """A group's rows as they are dealt, their lengths, and the result of `budgeted.cut`."""
        picks = self._dealt(group)
        lengths = self._lengths(picks)
        turn = (self._cursor.seed, self._epoch) if self._cursor.order.shuffle else (0, 0)
        key = hashing.keys("budget", *turn, group.start)
        return picks, lengths, *budgeted.cut(lengths, budget, key)

    def _dealt(self, group: Group) -> Picks:
        """A group's rows. Each source first gives those that a recut has left over."""
        cursor, plans = self._cursor, list[Plan](self._plans)
        for recut, source in self._owed(self._epoch, group.start):
            left = partial(self._left_of_source, recut, source)
            plans[source] = Preceded(plans[source], recut.dealt[source], left)
        blend, _ = cursor.blend_at(self._epoch, group.start)
        is_one = isinstance(cursor.source, DatasetSource)
        plan: Plan = plans[0] if is_one else Mixed(blend, plans, True)
        return plan(np.arange(group.start, group.stop))

    def _owed(self, epoch: int, position: int) -> list[tuple[Recut, int]]:
        """Each recut and source that still have rows left over at a place, the oldest first."""
        cursor, owed = earlier.cursor_for(self._cursor, epoch), []
        covered = cursor.blend_at(epoch, position)[0].used(position)
        for recut in reversed(cursor.recuts_before(epoch, position)):
            owed += [(recut, at) for at, stop in enumerate(recut.dealt) if stop > covered[at]]
            covered = list(map(max, covered, recut.dealt))
        return owed[::-1]

    def _left_of_source(self, recut: Recut, source: int) -> Picks:
        left = self.left_by(recut)
        return left if left.sources is None else left[np.flatnonzero(left.sources == source)]

    def left_by(self, recut: Recut) -> Picks:
        """The rows of a recut group that had not been handed over, as they were dealt.

        The group may itself have begun with rows left over, so those are worked out first.
        """
        needs: dict[Recut, set[Recut]] = {}
        unknown = {recut} - self._left.keys()
        while unknown:
            each = unknown.pop()
            needs[each] = {other for other, _ in self._owed(each.epoch, each.start)}
            unknown |= needs[each] - needs.keys() - self._left.keys()
        waiting = sorted(needs)
        while waiting:
            each = waiting.pop(0)
            self._left[each] = self._cut_again(each)
            for used in needs[each].difference(*map(needs.__getitem__, waiting)):
                self._left.pop(used, None)
        return self._left[recut]

    def _cut_again(self, recut: Recut) -> Picks:
        cutter = self
        if recut.epoch != self._epoch:
            cursor = earlier.cursor_for(self._cursor, recut.epoch)
            cutter = Cutter(cursor, recut.epoch, self.size, self._options)
            cutter._left = self._left
        picks, _, served, _ = cutter._cut(Group(recut.start, recut.stop, recut.stop), recut.budget)
        return picks[np.sort(served[recut.position - recut.start :])]


def _reaching(blend: Blend, source: int, used: int, positions: range) -> int:
    """The first of these positions before which a source has given `used` rows, or their end."""
    found = bisect.bisect_left(positions, used, key=lambda at: blend.used(at)[source])
    return positions.start + found
