"""`Course`: a loader's way through its data, with the steps that it has taken and those to come."""

import copy
import logging
import operator
from typing import Any, NamedTuple, cast

import numpy as np

from batchwire._core import checks
from batchwire._data import earlier, history, reading
from batchwire._data.cursor import Cursor
from batchwire._data.cuttings import BudgetCutting, Counts, EvenCutting
from batchwire._data.dealing import Dealer, Hand
from batchwire._data.groups import Cutter, Group, GroupGrid
from batchwire._data.history import Leg, Recut, StepSize
from batchwire._data.weighting import UnknownWeightsError
from batchwire._net.options import ReadOptions
from batchwire_proto import steps
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.order.picks import Picks

log = logging.getLogger("batchwire")


class RankBatch(NamedTuple):
    """One rank's rows at a step. `start` is the first row's position in the cursor's order."""

    cursor: Cursor
    epoch: int
    start: int
    picks: Picks


class Course:
    """Moves a cursor, and keeps its history. A `size` is that of the steps still to come."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._counts: Counts = {}

    def begin(self, size: StepSize) -> Cursor:
        """Moves to where the next pass starts, and notes the size of its steps."""
        if self.cursor.last_earlier_epoch is not None:
            self.cursor = earlier.cursor_for(self.cursor, self.cursor.next_epoch())
        self.cursor.begin()
        self.cursor = _retaking(self.cursor, size)
        return self.cursor

    def set_epoch(self, epoch: int, step: int | None, size: StepSize) -> None:
        """Names the epoch of the next pass, and the step at which it is to begin."""
        cursor, position = self.cursor, None
        if step is not None:
            position, step = 0, checks.integer("step", step, 0)
        # A new loader has no steps to remember, and may not know its world size yet.
        if step or cursor.history.legs or cursor.step is None:
            cursor = _going_on(cursor, size)
        reached, cursor = _next_leg(cursor, size), earlier.cursor_for(cursor, epoch)
        if step:
            found = self._find(cursor, epoch, step, may_end=True)
            position = found[0] if found else cursor.epoch_length
        cursor.set_epoch(epoch, position, step or 0)
        if cursor.history.legs and _next_leg(cursor, size).place < reached.place:
            last = cursor.last_earlier_epoch
            if last is None or reached.epoch <= last:
                cursor.history = cursor.history.reaching(reached)
        self.cursor = cursor

    def step(self, size: StepSize) -> int:
        """The number of the cursor's step. After a state without a history, `size` decides it."""
        cursor = _going_on(self.cursor, size) if self.cursor.step is None else self.cursor
        return cursor.step or 0

    def batch(self, epoch: int, step: int, size: StepSize, rank: int) -> RankBatch:
        """A rank's rows at a step, as it was taken or as it will be. Raises if it has none."""
        cursor = earlier.cursor_for(_going_on(self.cursor, size), epoch)
        found = self._find(cursor, epoch, checks.integer("step", step, 0), may_end=False)
        if found is None:
            raise OptionError(f"There is no step {step!r}: this loader's epochs are empty.")
        position, size = found
        if rank >= size.world_size:
            raise OptionError(
                f"Step {step} of epoch {epoch} was taken at world size {size.world_size}, so rank "
                f"{rank} had no batch in it. Ask on a lower rank."
            )
        if size.budget:
            turns, picks, _, _ = cast(Hand, Dealer(Cutter(cursor, epoch, size), rank, position)())
            return RankBatch(cursor, epoch, int(turns.starts[0]), picks[: turns.rows[0]])
        run = EvenCutting(cursor.epoch_length, size).steps(position, rank).run(0)
        plan = reading.plan(cursor, ReadOptions.without_loader(cursor.source.routing.count), epoch)
        return RankBatch(cursor, epoch, run.start, plan(steps.positions([run])))

    def count(self, epoch: int, start: int, size: StepSize) -> int:
        """Counts the steps of this size from a position to the end of an epoch."""
        cursor = _retaking(self.cursor, size) if size.budget else self.cursor
        cursor = copy.copy(earlier.cursor_for(cursor, epoch))
        recuts = cursor.history.recuts
        # A whole epoch is counted as if it had had today's budget from its start.
        if not start and any(each.epoch == epoch and each.budget != size.budget for each in recuts):
            others = tuple(each for each in recuts if each.epoch != epoch)
            cursor.history = cursor.history._replace(recuts=others)
        cutting = self._cutting(cursor, epoch, size)
        try:
            return cutting.count(start)
        except UnknownWeightsError:
            if epoch != cursor.epoch or start:
                raise
            return (cursor.step or 0) + cutting.count(cursor.position)

    def state(self) -> dict[str, Any]:
        cursor = self.cursor
        record = cursor.record()
        if cursor.is_budgeted:
            start, stop, _ = _group(cursor)
            dealt = cursor.dealt(start, stop)
            record |= {"step": cursor.step, "group": [start, stop], "dealt": dealt}
        return history.attached(cursor.state(), record)

    def load(self, state: Any, size: StepSize, *, strict: bool) -> None:
        """Goes on from a state. It changes nothing if it raises."""
        state, record = history.detached(state)
        cursor, is_exact = earlier.loaded(self.cursor, state, record, strict=strict)
        # Other weights, or another schedule, may begin a group within the one that was under way.
        if is_exact and (group := record.get("group")) and group != [*_group(cursor)[:2]]:
            start, stop = group
            cursor = _resized(cursor, size, Group(start, stop, stop))
        self.cursor = cursor

    def _find(
        self, cursor: Cursor, epoch: int, step: int, *, may_end: bool
    ) -> tuple[int, StepSize] | None:
        """The position and the size of a step. None stands for the epoch's end."""
        leg = cursor.history.leg_of(epoch, step)
        if leg.size is None:
            raise BatchwireError(
                f"Step {step} of epoch {epoch} is from before a state was loaded that does not say "
                "which rows it had: one of other data, or one without a history that was saved at "
                "another batch size or world size. Use a Loader with the data and sizes of then."
            )
        if leg.is_assumed:
            log.warning(
                "The loaded state has no history, so step %d of epoch %d is taken to have had "
                "batch size %d and world size %d.",
                *(step, epoch, *leg.size[:2]),
            )
        cutting = self._cutting(cursor, epoch, leg.size)
        if (position := cutting.position(leg.position, step - leg.step)) is not None:
            return position, leg.size
        if (count := leg.step + cutting.count(leg.position)) or may_end:
            checks.integer("step", step, 0, count - (not may_end))
        return None

    def _cutting(self, cursor: Cursor, epoch: int, size: StepSize) -> EvenCutting | BudgetCutting:
        if size.budget:
            return BudgetCutting(Cutter(cursor, epoch, size), self._counts)
        return EvenCutting(cursor.epoch_length, size)


def _going_on(cursor: Cursor, size: StepSize) -> Cursor:
    """The cursor with `size` for the steps that come after all those that it knows."""
    legs = cursor.history.legs
    if cursor.history.last_size == size:
        return cursor
    if not legs or legs[-1].place <= _next_leg(cursor, size).place:
        return _retaking(cursor, size)
    ahead, cursor = copy.copy(cursor), copy.copy(cursor)
    ahead.restore(*legs[-1].place, legs[-1].step)
    cursor.adopt_past(_retaking(ahead, size))
    return cursor


def _retaking(cursor: Cursor, size: StepSize) -> Cursor:
    """The cursor with `size` for every step from its place on."""
    legs = cursor.history.legs_from(*_next_leg(cursor, size).place)
    if legs and all(leg.size == size for leg in legs):
        return cursor
    return _resized(cursor, size, _group(cursor) if size.budget else None)


def _resized(cursor: Cursor, size: StepSize, group: Group | None) -> Cursor:
    """A copy of the cursor that has forgotten any later steps, and goes on with `size`.

    Args:
        group: Under `max_tokens`, the group that the cursor was in. The rest of it is cut anew if
            its budget or its bounds have changed.
    """
    cursor, epoch, position = copy.copy(cursor), cursor.epoch, cursor.position
    if not cursor.history.legs:
        _assume_past(cursor, size)
    old = cursor.history.legs_from(epoch, position)[0].size
    cursor.history = cursor.history.then(_next_leg(cursor, size))
    if group is None:
        return cursor
    # Any later weights were fitted to the batches that are now forgotten.
    cursor.reweigh(epoch, position)
    start, stop, _ = group
    if not (start < position < stop and old and old.budget):
        return cursor
    if old.budget == size.budget and (start, stop) == _group(cursor)[:2]:
        return cursor
    dealt = cursor.blend_at(epoch, start)[0].used(stop)
    recut = Recut(epoch, position, start, stop, old.budget, tuple(dealt))
    left = Cutter(cursor, epoch, size).left_by(recut)
    cursor.history = cursor.history._replace(recuts=(*cursor.history.recuts, recut))
    cursor.left_over = {recut: left}
    if left.sources is not None:
        owed = np.bincount(left.sources, minlength=len(dealt)).tolist()
        cursor.reweigh(epoch, position, list(map(operator.sub, dealt, owed)))
    return cursor


def _group(cursor: Cursor) -> Group:
    """The group that the cursor is in. At an epoch's end it is empty."""
    if cursor.at_end:
        return Group(cursor.position, cursor.position, cursor.position)
    return GroupGrid(cursor, cursor.epoch).group_at(cursor.position)


def _next_leg(cursor: Cursor, size: StepSize) -> Leg:
    """The leg that begins with the cursor's next step."""
    if cursor.position and cursor.at_end:
        return Leg(cursor.epoch + 1, 0, 0, size)
    return Leg(cursor.epoch, cursor.position, cursor.step or 0, size)


def _assume_past(cursor: Cursor, size: StepSize) -> None:
    """Gives a cursor without a history its first leg, and its step.

    That is only a guess if the cursor has loaded a state, so the position must bear it out.
    """
    leg = Leg(0, 0, 0, size, is_assumed=cursor.step is None)
    if leg.is_assumed:
        whole, within = divmod(cursor.position, max(1, size.batch_size) * size.world_size)
        cursor.number_step(whole + bool(within))
        leg = Leg(0, 0, 0, None) if within and not cursor.at_end else leg
    cursor.history = cursor.history._replace(legs=(leg,))
