"""Where a loader is in the order, and the state that stores it. No I/O."""

import copy
import logging
from collections.abc import Mapping
from typing import Any, Self

from batchwire._core import checks
from batchwire._data import states
from batchwire._data.states import Change, integer
from batchwire_proto.errors import BatchwireError, OptionError

log = logging.getLogger("batchwire")

# Users keep states in checkpoints: every version ever written must stay loadable.
STATE_VERSION = 1
MAX_SEED = 2**64 - 1


class Cursor:
    """A loader's place in the order. `position` counts the rows of `epoch` handed to all ranks.

    Attributes:
        ranks: The loader's rank and world size, as last resolved.
    """

    def __init__(self, source: Any, selection: Mapping[str, Any], seed: int) -> None:
        self.seed = checks.integer("seed", seed, 0, MAX_SEED)
        self.epoch = self.position = 0
        self.ranks, self._selection = (0, 1), dict(selection)
        self._bind(source)
        # Where the next pass begins. None means at the start of the next epoch.
        self._next: tuple[int, int] | None = (0, 0)
        # Kept until a pass begins, so that `set_epoch` can return to it.
        self._restored: tuple[int, int] | None = None
        # Likewise an epoch that was left because the data changed, which counts as finished.
        self._left: int | None = None
        # Where the last batch began, for as long as it can be taken back.
        self._before: tuple[int, int] | None = None

    def _bind(self, source: Any) -> None:
        """Takes what the cursor must know of the `Source` whose rows it counts."""
        self._rows: int = source.rows
        self._fingerprint: str = source.identity

    def over(self, source: Any) -> Self:
        """A copy that is ready to load a state of another snapshot of the same data."""
        other = copy.copy(self)
        other._bind(source)
        return other

    def grown(self, source: Any, epoch: int) -> Self:
        """A copy for `epoch` and those after it, in which the data is a later snapshot."""
        return self.over(source)

    def next_epoch(self) -> int:
        """The epoch of the next pass."""
        return self._next[0] if self._next else self.epoch + 1

    @property
    def has_begun(self) -> bool:
        """Whether anything has been drawn in `epoch`."""
        return self.position > 0

    @property
    def at_end(self) -> bool:
        return self.position == self._rows

    @property
    def can_rewind(self) -> bool:
        return self._before is not None

    @property
    def next_position(self) -> int:
        """Where in its epoch the next pass starts."""
        return self._next[1] if self._next else 0

    def begin(self) -> None:
        """Moves to where the next pass starts."""
        self.epoch, self.position = self._next or (self.epoch + 1, 0)
        self._next = self._restored = self._left = self._before = None

    def advance(self, rows: int, *, last: bool) -> None:
        """Moves past a step that is being handed over. The last also passes any dropped rows."""
        self._before = self.epoch, self.position
        self.position = self._rows if last else self.position + rows

    def commit(self) -> None:
        """Notes that the trainer is done with the last batch, which cannot then be taken back."""
        self._before = None

    def checked_epoch(self, given: Any) -> int:
        """An epoch that a user has named, as an int. Raises if there can be no such epoch."""
        epoch = integer("epoch", given, 0)
        self.check_reach(epoch)
        return epoch

    def check_reach(self, epoch: int) -> None:
        """Raises if the positions of `epoch` cannot be counted. Those of a dataset always can."""

    def set_epoch(self, epoch: int, position: int | None) -> None:
        self._before = None
        if position is not None:
            self._restored = epoch, position
        restored = self._restored
        start = epoch, self._rows if epoch == self._left else 0
        self._next = restored if restored and restored[0] == epoch else start
        self.epoch, self.position = self._next

    def rewind(self) -> None:
        """Goes on from before the last batch, or from here if there is none to take back."""
        if self._before or self._next is None:
            self.restore(*self._before or (self.epoch, self.position))

    def restore(self, epoch: int, position: int) -> None:
        self._before = self._left = None
        self.epoch, self.position = self._restored = epoch, position
        self._next = None if position and position == self._rows else self._restored

    def resumed(self) -> Self:
        """A copy whose next pass goes on from here, as if it had loaded this state."""
        other = copy.copy(self)
        if other._next is None:
            other.restore(self.epoch, self.position)
        return other

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "fingerprint": self._fingerprint,
            "selection": dict(self._selection),
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self.position,
        }

    def load(self, state: Any, *, strict: bool = True, cause: str = "") -> None:
        """Goes on from a state. `cause` says what has become of its data, if that is known."""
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
        change = self._change(state)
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
            log.warning("%s. %s", change.difference, self._adapt(state, epoch, position))
            self._left = epoch if self.epoch > epoch else None
        else:
            position = integer("The state's position", state["position"], 0, self._rows)
            self._resume(state, epoch, position)
            if edit:
                log.warning("%s. Going on from the state's position.", edit.difference)
        self.seed = seed

    def _change(self, state: Mapping[str, Any]) -> Change | None:
        return states.change_of(state, self.state(), "The state")

    def _edit(self, state: Mapping[str, Any]) -> Change | None:
        return states.edit_of(state, self.state(), "The state")

    def _resume(self, state: Mapping[str, Any], epoch: int, position: int) -> None:
        """Goes on from a state of the same data. It changes nothing if it raises."""
        self.restore(epoch, position)

    def _adapt(self, state: Mapping[str, Any], epoch: int, position: int) -> str:
        """Goes on from a state of other data, and says what it did.

        A position means nothing in another order, so an epoch that has begun is left.
        """
        epoch = integer("The state's epoch", epoch + bool(position), 0)
        self.restore(epoch, 0)
        return f"Going on from the start of epoch {epoch}."
