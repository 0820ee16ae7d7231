"""The cursor of a loader that follows a user's sampler. Its position counts the sampler's items."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from batchwire._data import states
from batchwire._data.cursor import Cursor
from batchwire._data.drawing import Drawing
from batchwire._data.remote import DatasetSource
from batchwire._data.sampler import UserSampler
from batchwire._data.states import Change, integer

# An epoch's length, until the sampler has ended.
_UNKNOWN = 2**63 - 1


class SamplerCursor(Cursor):
    """A cursor that also keeps the sampler in step, and checks that a resume is exact.

    Attributes:
        drawing: That of the pass under way or last begun.
    """

    def __init__(self, source: DatasetSource, sampler: UserSampler, seed: int) -> None:
        selection = {"sampler": sampler.option} | source.stored_selection
        super().__init__(_UNKNOWN, source.identity, selection, seed)
        self.sampler, self.source = sampler, source
        self.drawing: Drawing | None = None
        # What a state says of the sampler, until a pass goes on from there.
        self._loaded: dict[str, Any] | None = None
        # The epoch that the sampler has been given since its last pass.
        self._told: int | None = None
        self._was_rewound = False

    def begin(self) -> None:
        was_rewound, self._was_rewound = self._was_rewound, False
        if was_rewound and self.drawing and self._next:
            return super().begin()
        if (named := self.sampler.named_epoch()) is not None:
            super().set_epoch(self.checked_epoch(named), None)
        place = self.epoch, self.position
        super().begin()
        if named is None and self._told != self.epoch:
            self.sampler.set_epoch(self.epoch)
        loaded, self._loaded, self._told = self._loaded, None, None
        if loaded and self.position and place == (self.epoch, self.position):
            if (drawing := self._replayed(loaded)) is None:
                raise self._inexact().refusal()
        else:
            drawing = Drawing(self.sampler, self.source)
            drawing.begin(self.position)
        self.drawing, self._rows = drawing, _UNKNOWN
        return None

    def advance(self, rows: int, *, last: bool) -> None:
        if last and self.drawing:
            self._rows = self.drawing.drawn
        super().advance(rows, last=last)

    def set_epoch(self, epoch: int, position: int | None) -> None:
        super().set_epoch(epoch, position)
        if position is not None or not self.position:
            self._loaded, self._rows = None, _UNKNOWN
        self.drawing, self._was_rewound = None, False
        self._tell(epoch)

    def rewind(self) -> None:
        super().rewind()
        self._was_rewound = True

    def resumed(self) -> Self:
        other = super().resumed()
        other.sampler = copy.copy(self.sampler)
        other._loaded, other.drawing = self._record(), None
        return other

    def state(self) -> dict[str, Any]:
        return super().state() | {"sampler": self._record()}

    def _record(self) -> dict[str, Any]:
        rank, world_size = self.sampler.ranks(self.ranks)
        record = self._loaded or {"stretches": [], "length": None, "has_ended": False}
        if self.drawing:
            record = self.drawing.record()
        return record | {"rank": rank, "world_size": world_size, "state": self.sampler.state()}

    def _tell(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self._told = epoch

    def _change(self, state: Mapping[str, Any]) -> Change | None:
        if change := super()._change(state):
            return change
        states.require(state, "sampler", "epoch", "position")
        saved, (rank, world_size) = _checked(state["sampler"]), self.sampler.ranks(self.ranks)
        if saved["world_size"] != world_size:
            return Change(
                f"The state is from a world size of {saved['world_size']}, not {world_size}, and "
                "a sampler's indices are those of one rank",
                "Resume at that world size, or begin the next epoch",
            )
        if saved["rank"] != rank and saved["state"] is not None:
            return Change(
                f"The state is that of rank {saved['rank']}, not {rank}, and this "
                f"{self.sampler.option} has a state or a random generator of its own",
                "Save and load each rank's own state, or begin the next epoch",
            )
        return None if self._is_exact(state, saved) else self._inexact()

    def _is_exact(self, state: Mapping[str, Any], saved: dict[str, Any]) -> bool:
        """Whether the sampler gives the state's indices again. It is then put back as it was."""
        before, named = self.sampler.state(), self.sampler.named_epoch()
        try:
            self.sampler.set_epoch(integer("The state's epoch", state["epoch"], 0))
            if (saved["state"] is None) != (before is None):
                return False
            drawing = self._replayed(saved)
            # Another rank's digests say nothing, so the sampler must agree with itself.
            if drawing and saved["rank"] != self.sampler.ranks(self.ranks)[0]:
                drawing = self._replayed(self._as_own(saved, drawing))
            return drawing is not None
        finally:
            self.sampler.set_epoch(self.epoch if named is None else named)
            self.sampler.load(before)

    def _replayed(self, saved: dict[str, Any]) -> Drawing | None:
        if saved["rank"] != self.sampler.ranks(self.ranks)[0]:
            saved = saved | {"stretches": [each | {"digest": None} for each in saved["stretches"]]}
        drawing = Drawing(self.sampler, self.source)
        return drawing if drawing.replay(saved, saved["state"]) else None

    def _as_own(self, saved: dict[str, Any], drawing: Drawing) -> dict[str, Any]:
        return saved | drawing.record() | {"rank": self.sampler.ranks(self.ranks)[0]}

    def _inexact(self) -> Change:
        return Change(
            f"The {self.sampler.option} does not give the indices that it gave when the state was "
            "saved, so it is unseeded or has changed",
            "Use the same one, seeded by a generator of its own or by set_epoch, or with "
            "state_dict and load_state_dict, or begin the next epoch",
        )

    def _resume(self, state: Mapping[str, Any], epoch: int, position: int) -> None:
        saved = _checked(state["sampler"])
        stretches = saved["stretches"]
        stop = stretches[-1]["start"] + stretches[-1]["count"] if stretches else None
        if stretches:
            integer("The state's position", position, stretches[0]["start"], stop or 0)
        self._rows = position if saved["has_ended"] and position == stop else _UNKNOWN
        super()._resume(state, epoch, position)
        self.drawing, self._loaded = None, saved if stretches else None
        self.sampler.load(saved["state"])
        self._tell(epoch + self.at_end)

    def _adapt(self, state: Mapping[str, Any], epoch: int, position: int) -> str:
        self._rows, self.drawing, self._loaded = _UNKNOWN, None, None
        done = super()._adapt(state, epoch, position)
        self._tell(self.epoch)
        return done


def _checked(saved: Any) -> dict[str, Any]:
    """What a state holds of the sampler. Raises if that is malformed."""
    try:
        record = {key: saved[key] for key in ("length", "has_ended", "state")}
        record |= {key: integer(key, saved[key], 0) for key in ("rank", "world_size")}
        record["stretches"] = [
            {key: integer(key, each[key], 0) for key in ("start", "count")}
            | {key: each[key] for key in ("digest", "state")}
            for each in saved["stretches"]
        ]
    except (LookupError, TypeError, ValueError):
        raise states.malformed("The state's sampler must be as it was saved", saved) from None
    return record
