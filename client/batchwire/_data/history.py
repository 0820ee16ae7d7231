"""What has changed in the course of a run, from which any of its steps can be found again."""

import bisect
import contextlib
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from batchwire._data.states import malformed
from batchwire_proto.order.budgeted import TokenBudget

# A history follows the state's fingerprint, after this mark. It has no key of its own, since
# `torch.distributed.checkpoint` would look for that key in vain in released states.
_MARK = " history:"

# A history as JSON, with what else the cursor must know that a released state has no key for.
Record = Mapping[str, Any]


class StepSize(NamedTuple):
    """The sizes that cut positions into steps. Under a `budget`, `batch_size` is 0."""

    batch_size: int
    world_size: int
    drop_last: bool
    budget: TokenBudget | None = None


class Leg(NamedTuple):
    """The steps from one place of a run up to the next leg, which all have one size.

    Attributes:
        step: The number of its first step in that epoch.
        size: None if these steps can no longer be found.
        is_assumed: A state without a history was loaded, whose position fits this size.
    """

    epoch: int
    position: int
    step: int
    size: StepSize | None
    is_assumed: bool = False

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.position

    def goes_on_from(self, other: "Leg") -> bool:
        return (self.size, self.is_assumed) == (other.size, other.is_assumed)


class Recut(NamedTuple):
    """Under `max_tokens`: a group whose batches from `position` on were cut anew.

    Attributes:
        start, stop, budget: The group's bounds and its budget before the recut.
        dealt: Each source's position in its own order after that group.
    """

    epoch: int
    position: int
    start: int
    stop: int
    budget: TokenBudget
    dealt: tuple[int, ...]

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.position


class Growth(NamedTuple):
    """The data gained files after `epoch`, whose length was `rows`.

    Attributes:
        fingerprints: The number and the earlier fingerprint of each dataset that changed.
    """

    epoch: int
    rows: int
    fingerprints: tuple[tuple[int, str], ...]


class RunHistory(NamedTuple):
    """The changes of a run, each kind in the order in which they were made."""

    legs: tuple[Leg, ...] = ()
    recuts: tuple[Recut, ...] = ()
    growths: tuple[Growth, ...] = ()

    @classmethod
    def from_record(cls, record: Record) -> Self:
        def size(given: Any) -> StepSize | None:
            return given and StepSize(*given)._replace(budget=given[3] and TokenBudget(*given[3]))

        legs = (Leg(*each)._replace(size=size(each[3])) for each in record.get("legs", ()))
        recuts = (
            Recut(*each)._replace(budget=TokenBudget(*each[4]), dealt=tuple(each[5]))
            for each in record.get("recuts", ())
        )
        growths = (Growth(*each) for each in record.get("growths", ()))
        return cls(tuple(legs), tuple(recuts), tuple(growths))

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value}

    @property
    def last_size(self) -> StepSize | None:
        return self.legs[-1].size if self.legs else None

    def legs_from(self, epoch: int, position: int) -> tuple[Leg, ...]:
        """The leg that a place lies in, and the later ones."""
        later = bisect.bisect_right(self.legs, (epoch, position), key=lambda leg: leg.place)
        return self.legs[max(0, later - 1) :]

    def leg_of(self, epoch: int, step: int) -> Leg:
        """The part of the leg with this step that lies in its epoch."""
        later = bisect.bisect_right(self.legs, (epoch, step), key=lambda leg: (leg.epoch, leg.step))
        return _in_epoch(self.legs[later - 1], epoch)

    def step_at(self, epoch: int, position: int) -> int | None:
        """The steps of an epoch before a position, if a batch size tells."""
        leg = _in_epoch(self.legs_from(epoch, position)[0], epoch) if self.legs else None
        if not (leg and leg.size and leg.size.batch_size):
            return None
        return leg.step - (leg.position - position) // (leg.size.batch_size * leg.size.world_size)

    def until(self, epoch: int, position: int) -> Self:
        """The history without the legs and recuts after a place."""
        return self._replace(
            legs=tuple(each for each in self.legs if each.place <= (epoch, position)),
            recuts=tuple(each for each in self.recuts if each.place <= (epoch, position)),
        )

    def then(self, leg: Leg) -> Self:
        """The history with this leg in place of all that came from the leg's start on."""
        legs = [each for each in self.legs if each.place < leg.place]
        if not legs or not leg.goes_on_from(legs[-1]):
            legs.append(leg)
        return self.until(leg.epoch, leg.position)._replace(legs=tuple(legs))

    def reaching(self, leg: Leg) -> Self:
        """The history with a leg that marks how far the run came, unless it knows a later place."""
        *legs, last = self.legs
        if leg.place <= last.place:
            return self
        is_mark = bool(legs) and last.goes_on_from(legs[-1])
        return self._replace(legs=(*legs, leg) if is_mark else (*legs, last, leg))


def attached(state: dict[str, Any], record: Record) -> dict[str, Any]:
    """A state with its history. A checksum spares checking each value of that on loading."""
    if not record:
        return state
    text = json.dumps(record, separators=(",", ":"))
    return state | {"fingerprint": f"{state['fingerprint']}{_MARK}{_checksum(text)}{text}"}


def detached(state: Any) -> tuple[Any, Record]:
    """The reverse of `attached`. A state that is malformed in any other way is left as it is."""
    given = state.get("fingerprint") if isinstance(state, Mapping) else None
    with contextlib.suppress(Exception):
        # A checkpoint may have made an array of it.
        given = given.item()  # type: ignore[union-attr]
    if not isinstance(given, str) or _MARK not in given:
        return state, {}
    fingerprint, _, text = given.rpartition(_MARK)
    if not text.isascii() or text[:8] != _checksum(text[8:]):
        raise malformed("The history in the state's fingerprint must be as it was saved", text)
    return {**state, "fingerprint": fingerprint}, json.loads(text[8:] or "{}")


def _in_epoch(leg: Leg, epoch: int) -> Leg:
    return leg if leg.epoch == epoch else leg._replace(epoch=epoch, position=0, step=0)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
