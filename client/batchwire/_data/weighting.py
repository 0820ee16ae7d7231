"""The weights of a mixture at every row of a run: those that it has had, and those to come.

An *index* is `epoch * rows_per_epoch + position`. It equals the *row* of the run, by which a
schedule counts, until epochs change their length.
"""

import bisect
import hashlib
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from batchwire_proto.errors import BatchwireError
from batchwire_proto.order.mixed import Blend

# Rising rows of the run, the first of which is 0, each with the other weights that hold from it.
Schedule = Sequence[tuple[int, tuple[int, ...]]]


class UnknownWeightsError(BatchwireError):
    """A position lies in a part of the run whose weights the state does not hold."""


class Stint(NamedTuple):
    """The weights that a start or a resume set, and then the schedule's changes to them.

    Attributes:
        row: The row of the run at which the first blend begins.
        missing: A state's record of later changes, if today's schedule does not have them.
    """

    row: int
    blends: tuple[Blend, ...]
    missing: tuple[Any, ...] = ()

    @classmethod
    def from_record(cls, record: Sequence[Any], schedule: Schedule) -> Self:
        row, since, weights, base, *changes = record
        alone = cls(row, (Blend(tuple(weights), since, tuple(base)),))
        if not changes:
            return alone
        first, count, _ = changes
        stint = alone.followed_by([each for each in schedule if each[0] >= first][:count])
        return stint if [*stint._changes()] == changes else alone._replace(missing=tuple(changes))

    def record(self) -> list[Any]:
        """The stint as JSON. Changes are only hashed, so a long schedule takes no more room."""
        first = self.blends[0]
        return [self.row, first.since, first.weights, first.base, *self._changes()]

    def _changes(self) -> tuple[Any, ...]:
        """The row of the first change, their number and their hash. Empty if there is none."""
        changes = [(self.row_at(blend.since), blend.weights) for blend in self.blends[1:]]
        digest = hashlib.sha256(repr(changes).encode()).hexdigest()[:16]
        return (changes[0][0], len(changes), digest) if changes else self.missing

    @property
    def since(self) -> int:
        return self.blends[0].since

    def row_at(self, index: int) -> int:
        return self.row + index - self.since

    def until(self, index: int) -> Self:
        """The stint without the changes after an index."""
        missing = self.missing if self.missing[:1] <= (self.row_at(index),) else ()
        blends = tuple(each for each in self.blends if each.since <= index)
        return self._replace(blends=blends, missing=missing)

    def followed_by(self, changes: Iterable[tuple[int, tuple[int, ...]]]) -> Self:
        """The stint with further changes. At each, every source goes on from its next row."""
        blends = list(self.blends)
        for row, weights in changes:
            since = self.since + row - self.row
            blends.append(Blend(weights, since, tuple(blends[-1].used(since))))
        return self._replace(blends=tuple(blends))


class Weighting:
    """The blend at each index. It never changes: its methods give other weightings.

    Attributes:
        stints: In rising order. The weights before the first are not known.
    """

    def __init__(self, schedule: Schedule, stints: Sequence[Stint] = ()) -> None:
        self.schedule, self.stints = schedule, tuple(stints)
        # None is a stretch whose weights are not known.
        known: dict[int, Blend | None] = {-1: None}
        for stint, following in zip_longest(self.stints, self.stints[1:]):
            own: dict[int, Blend | None] = {blend.since: blend for blend in stint.blends}
            if stint.missing:
                own[stint.since + stint.missing[0] - stint.row] = None
            known |= {at: each for at, each in own.items() if not following or at < following.since}
        self._starts, self._blends = list(known), list(known.values())

    @property
    def is_constant(self) -> bool:
        """Whether there is one blend and no schedule, and every index is its row of the run."""
        first, *later = self.stints
        is_plain = first == Stint(first.since, first.blends[:1])
        return is_plain and not later and len(self.schedule) == 1

    def agrees_after(self, index: int) -> bool:
        """Whether today's schedule fits the stints that begin after an index, if there are any."""
        last, row = self.stints[-1], self.row_at(index)
        known = {(self.row_at(each.since), each.weights) for each in self._blends if each}
        between = (change for change in self._after(row) if change[0] < last.row)
        is_same = self.weights_at(last.row) == last.blends[0].weights and known.issuperset(between)
        return last.since <= index or is_same

    def find(self, index: int) -> Blend | None:
        return self._blends[bisect.bisect_right(self._starts, index) - 1]

    def at(self, index: int) -> Blend:
        """The blend in force at an index. Raises if it is not known."""
        if blend := self.find(index):
            return blend
        raise UnknownWeightsError(
            "That position is before the mixture's weights last changed, and the state does not "
            "say what they were. If a schedule has lost or changed the entries that the run had "
            "passed, give it those again."
        )

    def end(self, index: int) -> float:
        """Where the blend at an index gives way to the next."""
        at = bisect.bisect_right(self._starts, index)
        return self._starts[at] if at < len(self._starts) else math.inf

    def row_at(self, index: int) -> int:
        """The row of the run at an index."""
        earlier = [stint for stint in self.stints if stint.since <= index]
        return earlier[-1].row_at(index) if earlier else index

    def weights_at(self, row: int) -> tuple[int, ...]:
        """The weights that today's schedule has for a row of the run."""
        return self.schedule[len(self.schedule) - len(self._after(row)) - 1][1]

    def until(self, index: int) -> "Weighting":
        """Drops the changes after an index."""
        kept = [stint.until(index) for stint in self.stints if stint.since <= index]
        return Weighting(self.schedule, kept)

    def then(self, blend: Blend, row: int) -> "Weighting":
        """Adds a stint that begins at this row of the run, in place of any later ones."""
        return Weighting(self.schedule, [*self.until(blend.since - 1).stints, Stint(row, (blend,))])

    def begun(self, index: int, row: int, used: Sequence[int]) -> "Weighting":
        """Begins today's schedule at an index, where the sources have given `used` rows."""
        return self.then(Blend(self.weights_at(row), index, tuple(used)), row).scheduled(index)

    def scheduled(self, index: int, used: Sequence[int] | None = None) -> "Weighting":
        """Follows today's schedule from an index on.

        Without other weights or `used` rows, the rhythm goes on as in an unbroken run.
        """
        row, blend = self.row_at(index), self.at(index)
        if used or blend.weights != self.weights_at(row):
            return self.begun(index, row, used or blend.used(index))
        *earlier, last = self.until(index).stints
        return Weighting(self.schedule, [*earlier, last.followed_by(self._after(row))])

    def _after(self, row: int) -> Schedule:
        return self.schedule[bisect.bisect_right(self.schedule, row, key=lambda each: each[0]) :]
