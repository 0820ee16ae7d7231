"""Where a loader is in the order, and the state that stores it. No I/O."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, Self

from batchwire._core import checks
from batchwire_proto.errors import BatchwireError, OptionError

# Users keep states in checkpoints: every version ever written must stay loadable.
STATE_VERSION = 1
MAX_SEED = 2**64 - 1


class Cursor:
    """A loader's place in the order. `position` counts the rows of `epoch` handed to all ranks."""

    def __init__(
        self, rows: int, fingerprint: str, selection: Mapping[str, Any], seed: int
    ) -> None:
        self.seed = checks.integer("seed", seed, 0, MAX_SEED)
        self.epoch = self.position = 0
        self._rows = rows
        self._fingerprint = fingerprint
        self._selection = dict(selection)
        # Where the next pass begins. None means at the start of the next epoch.
        self._next: tuple[int, int] | None = (0, 0)
        # Kept until a pass begins, so that `set_epoch` can return to it.
        self._restored: tuple[int, int] | None = None
        # Where the last batch began, for as long as it can be taken back.
        self._before: tuple[int, int] | None = None

    @property
    def at_end(self) -> bool:
        return self.position == self._rows

    @property
    def can_rewind(self) -> bool:
        return self._before is not None

    def begin(self) -> None:
        self.epoch, self.position = self._next or (self.epoch + 1, 0)
        self._next = self._restored = self._before = None

    def advance(self, rows: int, *, last: bool) -> None:
        """Past a step that is being handed over. The last also passes any rows that are dropped."""
        self._before = self.epoch, self.position
        self.position = self._rows if last else self.position + rows

    def commit(self) -> None:
        """The trainer is done with the last batch, which can no longer be taken back."""
        self._before = None

    def checked_epoch(self, given: Any) -> int:
        """An epoch that a user has named."""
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
        self._next = restored if restored and restored[0] == epoch else (epoch, 0)
        self.epoch, self.position = self._next

    def rewind(self) -> None:
        """Go on from before the last batch, or from here if there is none to take back."""
        if self._before or self._next is None:
            self.restore(*self._before or (self.epoch, self.position))

    def restore(self, epoch: int, position: int) -> None:
        self._before = None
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

    def load(self, state: Any) -> None:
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
        self._check_origin(state)
        for key in self.state().keys() - state.keys():
            raise OptionError(f"The state has no {key!r}. Pass all that state_dict() returned.")
        seed = integer("The state's seed", state["seed"], 0, MAX_SEED)
        epoch = integer("The state's epoch", state["epoch"], 0)
        position = integer("The state's position", state["position"], 0, self._rows)
        self._load_extras(state, epoch, position)
        self.seed = seed
        self.restore(epoch, position)

    def _load_extras(self, state: Mapping[str, Any], epoch: int, position: int) -> None:
        pass

    def _check_origin(self, state: Mapping[str, Any]) -> None:
        check_origin(state, self.state(), "The state")


def check_origin(saved: Mapping[str, Any], ours: Mapping[str, Any], what: str) -> None:
    if not _same(fingerprint := saved.get("fingerprint"), ours["fingerprint"]):
        if not isinstance(fingerprint, str):
            raise malformed(f"{what} must have a string as its fingerprint", fingerprint)
        raise BatchwireError(
            f"{what} is from other data: its fingerprint is {fingerprint}, and "
            f"this dataset's is {ours['fingerprint']}. Serve the same content with the same "
            "settings, or start a new epoch with set_epoch()."
        )
    theirs, selection = saved.get("selection"), ours["selection"]
    if not isinstance(theirs, Mapping) or not all(isinstance(key, str) for key in theirs):
        raise malformed(f"{what} must have a dict with string keys as its selection", theirs)
    for key in sorted({*theirs, *selection}):
        if not _same(theirs.get(key), selection.get(key)):
            raise BatchwireError(
                f"{what} is from another selection: it has {key}={_shown(theirs.get(key))}, and "
                f"this loader has {key}={selection.get(key)!r}. Make them the same."
            )


# A checkpoint may hold anything, such as arrays, tensors or an integer of 5,000 digits. Comparing,
# converting or printing those can raise any error.


def integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    try:
        return checks.integer(name, value, least, most)
    except BatchwireError:
        raise
    except Exception:
        wanted = f"{name} must be an integer from {least} to {most}"
        raise OptionError(f"{wanted}, not {_shown(value)}.") from None


def malformed(rule: str, value: Any) -> OptionError:
    return OptionError(f"{rule}, not {_shown(value)}. Pass what state_dict() returned, unchanged.")


def _same(saved: Any, ours: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(saved == ours)
    return False


def _shown(value: Any) -> str:
    with contextlib.suppress(Exception):
        text = repr(value)
        return text if len(text) <= 600 else f"{text[:600]}..."
    return f"an unprintable {type(value).__name__}"
