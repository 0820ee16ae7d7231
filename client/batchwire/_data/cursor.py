"""Where a loader is in the order, and the state that stores it. No I/O."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from batchwire._core.checks import integer
from batchwire._data import states
from batchwire._data.history import Growth, Leg, Record, Recut, RunHistory
from batchwire._data.source import Source
from batchwire._data.states import Change
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.order.mixed import Blend
from batchwire_proto.order.picks import Picks, Plan

log = logging.getLogger("batchwire")

# Users keep states in checkpoints: every version ever written must stay loadable.
STATE_VERSION = 1
MAX_SEED = 2**64 - 1


class Cursor:
    """A loader's place in the order. `position` counts the rows of `epoch` handed to all ranks.

    Attributes:
        order: The loader's order, without a seed or an epoch.
        step: The steps of `epoch` before `position`. None after a state that does not say.
        source: The data whose rows it counts: `today`, or an earlier snapshot of that.
        last_earlier_epoch: If `source` is an earlier snapshot, the last epoch that is read from it.
        is_budgeted: The loader has `max_tokens`.
        left_over: The rows that the latest recut left over, if they have been worked out.
    """

    def __init__(self, source: Source, order: pb.Order, seed: int, *, is_budgeted: bool) -> None:
        self.order, self.is_budgeted = order, is_budgeted
        self.seed = integer("seed", seed, 0, MAX_SEED)
        self.epoch = self.position = 0
        self.step: int | None = 0
        self.history = RunHistory()
        self.left_over: dict[Recut, Picks] = {}
        self.today = source
        self.last_earlier_epoch: int | None = None
        self._bind(source)
        # The next pass begins at this place. Otherwise it begins the next epoch.
        self._stays = True
        # A loaded epoch, position and step. `set_epoch` can return to it until a pass begins.
        self._restored: tuple[int, int, int | None] | None = None
        # Likewise an epoch that was left because the data changed, which counts as finished.
        self._left: int | None = None
        # Where the last batch began, for as long as it can be taken back.
        self._before: tuple[int, int] | None = None

    def _bind(self, source: Source) -> None:
        self.source, self.rows = source, source.rows

    def over(self, source: Source) -> Self:
        """A copy for another snapshot of the same data."""
        other = copy.copy(self)
        other._bind(source)
        return other

    def grown(self, epoch: int) -> Self:
        """A copy that reads today's data from `epoch` on, and notes the growth in its history."""
        other, pairs = self.over(self.today), zip(self.source.parts, self.today.parts, strict=True)
        changed = (
            (number, old.fingerprint) for number, (old, new) in enumerate(pairs) if old is not new
        )
        growths = *self.history.growths, Growth(epoch - 1, self.source.rows, tuple(changed))
        other.history = self.history._replace(growths=growths) if epoch else self.history
        other.last_earlier_epoch = None
        return other

    def shrunk(self, source: Source, epoch: int) -> Self:
        """A copy for an earlier snapshot, whose last epoch was `epoch`. It forgets later epochs."""
        other = self.over(source)
        past = self.history.then(Leg(epoch + 1, 0, 0, self.history.last_size))
        other.history = past._replace(growths=tuple(g for g in past.growths if g.epoch < epoch))
        other.last_earlier_epoch = epoch
        return other

    def adopt_past(self, other: Self) -> None:
        """Takes the history of a copy of this cursor, and stays where it is."""
        self.history, self.left_over = other.history, other.left_over

    def orders(self, epoch: int) -> list[pb.Order]:
        """For each dataset, the loader's order with the seed and the epoch of that dataset."""
        own = copy.copy(self.order)
        own.seed, own.epoch = self.seed, epoch
        return [own]

    def plan(self, plans: Sequence[Plan], epoch: int) -> Plan:
        """The plan of an epoch's positions, given those of its datasets."""
        return plans[0]

    def blend_at(self, epoch: int, position: int) -> tuple[Blend, float]:
        """The blend in force, counting from the epoch's start, and the position where it ends."""
        return Blend((1,), 0, (0,)), math.inf

    def reweigh(self, epoch: int, position: int, used: Sequence[int] | None = None) -> None:
        """Gives a mixture today's weights from a place on, where its datasets have given `used`."""

    def recuts_before(self, epoch: int, position: int) -> list[Recut]:
        """The recuts up to a place that may have left rows over for it."""
        return [
            each for each in self.history.recuts if (epoch, 0) <= each.place <= (epoch, position)
        ]

    def dealt(self, start: int, stop: int) -> list[int]:
        """The rows of each of a mixture's datasets that are in batches, with the current group."""
        return []

    def order_key(self) -> object:
        """All that decides the rows at a position, beside the data and the seed."""
        return self.history.recuts

    def next_epoch(self) -> int:
        """The epoch of the next pass."""
        return self.epoch + (not self._stays)

    @property
    def epoch_length(self) -> int:
        """The positions in a whole epoch, as far as that is known before it."""
        return self.rows

    @property
    def has_begun(self) -> bool:
        """Whether anything has been drawn in `epoch`."""
        return self.position > 0

    @property
    def at_end(self) -> bool:
        return self.position == self.rows

    @property
    def can_rewind(self) -> bool:
        return self._before is not None

    @property
    def next_position(self) -> int:
        """Where in its epoch the next pass starts."""
        return self.position if self._stays else 0

    def begin(self) -> None:
        """Moves to where the next pass starts."""
        if not self._stays:
            self.epoch, self.position = self.epoch + 1, 0
            self.step = self.step and 0
        self._stays = False
        self._restored = self._left = self._before = None

    def advance(self, rows: int, *, last: bool) -> None:
        """Moves past a step that is being handed over. The last also passes any dropped rows."""
        self._before = self.epoch, self.position
        self.position = self.rows if last else self.position + rows
        self.step = (self.step or 0) + bool(rows)

    def number_step(self, step: int) -> None:
        """Sets the number of the step at a loaded position, if the state did not give it."""
        self.step, self._restored = step, self._restored and (*self._restored[:2], step)

    def commit(self) -> None:
        """Notes that the trainer is done with the last batch, which cannot then be taken back."""
        self._before = None

    def checked_epoch(self, given: Any) -> int:
        """An epoch that a user has named, as an int. Raises if there can be no such epoch."""
        epoch = integer("epoch", given, 0)
        self.check_reach(epoch)
        return epoch

    def check_reach(self, epoch: int) -> None:
        """Raises if `epoch` is too large to count its rows, which only a mixture's can be."""

    def set_epoch(self, epoch: int, position: int | None, step: int = 0) -> None:
        """Moves to a position. Without one, to the epoch's loaded position or else its start."""
        self._before, self._stays = None, True
        if position is not None:
            self._restored = epoch, position, step
        self.epoch, self.position, self.step = epoch, self.rows if epoch == self._left else 0, 0
        if self._restored and self._restored[0] == epoch:
            _, self.position, self.step = self._restored

    def rewind(self) -> None:
        """Goes on from before the last batch, or from here if there is none to take back."""
        if self._before and self.step:
            self.restore(*self._before, self.step - 1)
        elif not self._stays:
            self.restore(self.epoch, self.position, self.step)

    def restore(self, epoch: int, position: int, step: int | None) -> None:
        self._before = self._left = None
        self.epoch, self.position, self.step = self._restored = epoch, position, step
        self._stays = not (position and self.at_end)

    def resumed(self) -> Self:
        """A copy whose next pass goes on from here, as if it had loaded this state."""
        other = copy.copy(self)
        if not self._stays:
            other.restore(self.epoch, self.position, self.step)
        return other

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "fingerprint": self.source.identity,
            "selection": self._ordering() | self.source.stored_selection,
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self.position,
        }

    def _ordering(self) -> dict[str, Any]:
        """The loader's part of a state's selection. A budget may change, so it is only a flag."""
        order = self.order
        ordering: dict[str, Any] = {"shuffle": order.shuffle}
        if order.group_by:
            ordering |= {"group_by_length": order.group_by, "group_rows": order.group_rows}
        return ordering | {"max_tokens": True} if self.is_budgeted else ordering

    def record(self) -> dict[str, Any]:
        """The history to attach to a state, as JSON. It may be empty."""
        record = self.history.record()
        if record and self.step != self.history.step_at(self.epoch, self.position):
            record["step"] = self.step
        return record

    def load(self, state: Any, record: Record, *, strict: bool, cause: str) -> bool:
        """Goes on from a state and its history. Gives whether it has the same data and selection.

        Args:
            cause: Says what has become of the state's data, if that is known.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise OptionError(
                "This is no loader state, which is a dict with a 'version'. "
                "Pass the dict that state_dict() returned."
            )
        if (version := integer("The state's version", state["version"], 1)) > STATE_VERSION:
            raise BatchwireError(
                f"The state has format version {version}, which is newer than this "
                f"batchwire's {STATE_VERSION}. Upgrade batchwire."
            )
        change, self.history = self._change(state), RunHistory.from_record(record)
        if change and cause:
            change = change._replace(difference=f"{change.difference}. Since then, {cause}")
        edit = None if change else self._edit(state)
        if strict and (refused := change or edit):
            raise refused.refusal()
        states.require(state, "seed", "epoch", "position")
        seed = integer("The state's seed", state["seed"], 0, MAX_SEED)
        epoch = integer("The state's epoch", state["epoch"], 0)
        if change:
            position = integer("The state's position", state["position"], 0)
            log.warning("%s. %s", change.difference, self._adapt(state, record, epoch, position))
            self._left = epoch if self.epoch > epoch else None
            self.history = RunHistory((Leg(0, 0, 0, None),))
        else:
            position = integer("The state's position", state["position"], 0, self.rows)
            if self.is_budgeted and not record:
                raise states.malformed(
                    "The state's fingerprint must end with its history", state["fingerprint"]
                )
            self._resume(state, record, epoch, position)
            if edit:
                log.warning("%s. Going on from the state's position.", edit.difference)
        self.seed, self.left_over = seed, {}
        return not change

    def _change(self, state: Mapping[str, Any]) -> Change | None:
        return states.change_of(state, self.state(), "The state")

    def _edit(self, state: Mapping[str, Any]) -> Change | None:
        return states.edit_of(state, self.state(), "The state")

    def _resume(self, state: Mapping[str, Any], record: Record, epoch: int, position: int) -> None:
        """Goes on from a state of the same data."""
        self.restore(epoch, position, self._saved_step(record, epoch, position))

    def _saved_step(self, record: Record, epoch: int, position: int) -> int | None:
        step: int | None = record.get("step", self.history.step_at(epoch, position))
        return step

    def _adapt(self, state: Mapping[str, Any], record: Record, epoch: int, position: int) -> str:
        """Goes on from a state of other data, and says what it did.

        A position means nothing in another order, so an epoch that has begun is left.
        """
        epoch = integer("The state's epoch", epoch + bool(position), 0)
        self.restore(epoch, 0, 0)
        return f"Going on from the start of epoch {epoch}."
