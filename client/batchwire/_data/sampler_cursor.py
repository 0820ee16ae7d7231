"""The cursor of a loader that follows a user's sampler. Its position counts the sampler's items."""

import copy
from collections.abc import Mapping
from typing import Any, Self, cast

from batchwire._core.checks import integer
from batchwire._data import states
from batchwire._data.cursor import Cursor
from batchwire._data.drawing import Drawing
from batchwire._data.history import Record
from batchwire._data.remote import DatasetSource
from batchwire._data.sampler import UserSampler
from batchwire._data.source import Source
from batchwire._data.states import Change
from batchwire_proto import batchwire_pb2 as pb

# An epoch's length, until the sampler has ended.
_UNKNOWN = 2**63 - 1
# The items on which a sampler must agree with itself to take another rank's state.
_TRIED_ITEMS = 256


class SamplerCursor(Cursor):
    """A cursor that also keeps the sampler in step, and checks that a resume is exact.

    Attributes:
        drawing: The indices of the pass under way, or last begun or loaded.
        ranks: The loader's rank and world size, as last resolved.
    """

    source: DatasetSource

    def __init__(self, source: DatasetSource, sampler: UserSampler, seed: int) -> None:
        super().__init__(source, pb.Order(), seed, is_budgeted=False)
        self.sampler, self.rows, self.ranks = sampler, _UNKNOWN, (0, 1)
        self.drawing: Drawing | None = None
        # What a state says of the sampler, until a pass begins.
        self._loaded: dict[str, Any] | None = None
        # The epoch and position from which a pass goes on with the indices already drawn.
        self._kept: tuple[int, int] | None = None
        # The epoch that the sampler has been given since its last pass.
        self._told: int | None = None
        # The user names epochs on the sampler itself, as with a `DataLoader`.
        self._is_steered = False

    def _bind(self, source: Source) -> None:
        self.source = cast(DatasetSource, source)

    def _ordering(self) -> dict[str, Any]:
        return {"sampler": self.sampler.option}

    def next_epoch(self) -> int:
        self._follow_sampler(always=not self._goes_on)
        return super().next_epoch()

    @property
    def epoch_length(self) -> int:
        return _UNKNOWN if (length := self.sampler.length) is None else length

    @property
    def has_begun(self) -> bool:
        return self.position > 0 or self._goes_on

    @property
    def _goes_on(self) -> bool:
        """Whether the next pass goes on with the indices already drawn."""
        return self._stays and self._kept == (self.epoch, self.position)

    def _follow_sampler(self, *, always: bool) -> None:
        """Takes an epoch that the user has named on the sampler. With `always`, an old one too."""
        sampler = self.sampler
        sampler.look()
        self._is_steered |= sampler.was_named
        if self._is_steered and sampler.epoch is not None and (sampler.was_named or always):
            super().set_epoch(self.checked_epoch(sampler.epoch), None)
        sampler.was_named = False

    def begin(self) -> None:
        self._follow_sampler(always=not self._goes_on)
        sampler, goes_on = self.sampler, self._goes_on
        if goes_on and (loaded := self._loaded):
            # A copy has no iterator, and the user's `set_epoch` may have undone what was loaded.
            is_ready = self.drawing and (self.at_end or sampler.is_in(loaded["state"]))
            if not is_ready and not self._replay(loaded, self.position):
                raise self._inexact().refusal()
        super().begin()
        told, self._told, self._loaded, self._kept = self._told, None, None, None
        if goes_on:
            return
        if not self._is_steered and told != self.epoch:
            sampler.set_epoch(self.epoch)
        self.drawing, self.rows = Drawing(sampler, self.source, self.epoch), _UNKNOWN
        if self.at_end:
            self.drawing.drawn, self.drawing.has_ended = self.position, True
        else:
            self.drawing.begin(self.position)

    def advance(self, rows: int, *, last: bool) -> None:
        if last and self.drawing:
            self.rows = self.drawing.drawn
        super().advance(rows, last=last)

    def set_epoch(self, epoch: int, position: int | None, step: int = 0) -> None:
        super().set_epoch(epoch, position, step)
        if position is not None or not self._goes_on:
            self.rows = _UNKNOWN
            self._tell(epoch)
        self._is_steered = self.sampler.was_named = False

    def rewind(self) -> None:
        if self._before or not self._stays:
            super().rewind()
            self._kept = self.epoch, self.position

    def resumed(self) -> Self:
        other = super().resumed()
        other.sampler, other.drawing = copy.copy(self.sampler), None
        other._loaded = self._record()
        if not self._stays:
            other._kept = self.epoch, self.position
        return other

    def state(self) -> dict[str, Any]:
        if self.at_end or self._stays:
            self._follow_sampler(always=False)
        return super().state() | {"sampler": self._record()}

    def load(self, state: Any, record: Record, *, strict: bool, cause: str) -> bool:
        """Loads a state. Checking it runs the sampler, which is put back if it is refused."""
        self._undo = self._record(), self.sampler.epoch, self.drawing
        rows, self.rows = self.rows, _UNKNOWN
        try:
            is_exact = super().load(state, record, strict=strict, cause=cause)
        except BaseException:
            self.rows = rows
            self._put_back()
            raise
        finally:
            del self._undo
        self._is_steered = self.sampler.was_named = False
        return is_exact

    def _put_back(self) -> None:
        """Returns the sampler to where it was before `load` ran it."""
        record, epoch, drawing = self._undo
        if self.drawing is not drawing:
            # Loading alone would make some samplers begin their next epoch in the middle.
            if self.sampler.has_own_state:
                self._replay(record, self.position)
            self.sampler.set_epoch(self.epoch if epoch is None else epoch)
            self.sampler.move_to(record["state"])
            self.drawing = drawing

    def _record(self) -> dict[str, Any]:
        """The sampler's part of a state. `goes_on` is false if the next pass draws afresh."""
        sampler, goes_on = self.sampler, not self._stays or self._goes_on
        drawing = self._loaded["drawing"] if self._loaded else None
        if self.drawing:
            drawing = self.drawing.record(self.position if goes_on else _UNKNOWN)
        rank, world_size = sampler.ranks(self.ranks)
        return {
            "rank": rank,
            "world_size": world_size,
            "kind": sampler.kind,
            "state": sampler.state(),
            "drawing": drawing if goes_on or sampler.has_own_state else None,
            "goes_on": goes_on and drawing is not None,
        }

    def _tell(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self._told, self._kept = epoch, None

    def _change(self, state: Mapping[str, Any]) -> Change | None:
        if change := states.change_of(state, super().state(), "The state"):
            return change
        states.require(state, "sampler", "position")
        saved, (rank, world_size) = _checked(state["sampler"]), self.sampler.ranks(self.ranks)
        if saved["world_size"] != world_size:
            return Change(
                f"The state is from a world size of {saved['world_size']}, not {world_size}, and "
                "a sampler's indices are those of one rank",
                "Resume at that world size, or begin the next epoch",
            )
        if saved["rank"] != rank and saved["kind"]:
            return Change(
                f"The state is that of rank {saved['rank']}, not {rank}, and this "
                f"{self.sampler.option} has a state or a random generator of its own",
                "Save and load each rank's own state, or begin the next epoch",
            )
        least, most = 0, _UNKNOWN
        if saved["goes_on"] and (stretches := saved["drawing"]["stretches"]):
            least, most = stretches[0]["start"], stretches[-1]["stop"]
        position = integer("The state's position", state["position"], least, most)
        if saved["kind"] != self.sampler.kind or not self._replay(saved, position):
            return self._inexact()
        return None

    def _replay(self, saved: dict[str, Any], position: int) -> bool:
        """Brings the sampler and `drawing` to where a state has them. Gives whether it could."""
        sampler, record = self.sampler, saved["drawing"]
        self.drawing = drawing = Drawing(sampler, self.source, record["epoch"] if record else 0)
        if record and saved["rank"] != sampler.ranks(self.ranks)[0]:
            # That rank's indices say nothing of these, so the sampler must agree with itself.
            if _is_finished(saved, position):
                drawing.drawn, drawing.has_ended = position, True
                return True
            sampler.set_epoch(record["epoch"])
            drawing.begin(position)
            drawing.draw(_TRIED_ITEMS)
            record = drawing.record(position)
        is_exact = bool(record) and drawing.replay(record, saved["state"])
        if saved["goes_on"]:
            return is_exact and (sampler.has_own_state or sampler.length == record["length"])
        sampler.move_to(saved["state"])
        return True

    def _inexact(self) -> Change:
        return Change(
            f"The {self.sampler.option} does not give the indices that it gave when the state was "
            "saved, so it is unseeded or has changed",
            "Use the same one, seeded by a generator of its own or by set_epoch, or with "
            "state_dict and load_state_dict, or begin the next epoch",
        )

    def _resume(self, state: Mapping[str, Any], record: Record, epoch: int, position: int) -> None:
        self._loaded = saved = _checked(state["sampler"])
        self.rows = position if _is_finished(saved, position) else _UNKNOWN
        super()._resume(state, record, epoch, position)
        if not saved["goes_on"] or self.at_end:
            self._tell(epoch + (not self._stays))
        self._kept = (epoch, position) if saved["goes_on"] else None

    def _adapt(self, state: Mapping[str, Any], record: Record, epoch: int, position: int) -> str:
        self._put_back()
        done = super()._adapt(state, record, epoch, position)
        self._tell(self.epoch)
        return done


def _is_finished(saved: dict[str, Any], position: int) -> bool:
    record = saved["drawing"]
    return bool(saved["goes_on"] and record["has_ended"] and position == record["drawn"])


def _checked(saved: Any) -> dict[str, Any]:
    """Reads the sampler's part of a state. Raises if it is malformed."""

    def fields(given: Any, numbers: str, others: str) -> dict[str, Any]:
        found = {key: integer(key, given[key], 0) for key in numbers.split()}
        return found | {key: given[key] for key in others.split()}

    try:
        found = fields(saved, "rank world_size", "kind state drawing goes_on")
        if found["goes_on"] or found["drawing"] is not None:
            others = "length first_state stretches has_ended has_failed"
            found["drawing"] = record = fields(found["drawing"], "epoch drawn", others)
            record["stretches"] = [
                fields(each, "start stop", "digest state") for each in record["stretches"]
            ]
    except (LookupError, TypeError, ValueError):
        raise states.malformed("The state's sampler must be as it was saved", saved) from None
    return found
