"""The cursor of a mixture. It says how far each source has been used, so the mixture can change.

A source is shuffled by the seed and by a number of its own, which at first is its index. It keeps
that number when it moves, since its count of used rows holds only in that order.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from batchwire._core.checks import integer
from batchwire._data import states
from batchwire._data.cursor import MAX_SEED, Cursor
from batchwire._data.history import Record, Recut
from batchwire._data.mixed import MixedSource
from batchwire._data.source import Source
from batchwire._data.states import Change, malformed
from batchwire._data.weighting import Schedule, Stint, Weighting
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.hashing import GOLDEN
from batchwire_proto.nesting import Indices
from batchwire_proto.order.mixed import Blend, Mixed, are_whole
from batchwire_proto.order.picks import Picks, Plan

# Rows are counted from the start of the whole run in 64 bits, and a server counts those of one
# source up to 2**62.
_MAX_INDEX, _MAX_USED = 2**63 - 1, 2**62
# A number that is not the index follows the source's fingerprint, after this mark. It has no key of
# its own, since `torch.distributed.checkpoint` loads only the keys that a new loader's state has.
_MARK = "#"
_MARKED = re.compile(f"(.*){_MARK}([0-9]{{1,19}})")
# Earlier states have the number under this key of the source's selection.
_NUMBER = "shuffled_as"
# A loader's own part of a selection.
_ORDERING = ("shuffle", "group_by_length", "group_rows", "max_tokens")


class _Saved(NamedTuple):
    """One source of a state. `origin` has its fingerprint and its selection."""

    origin: dict[str, Any]
    number: int
    used: Any


class MixtureCursor(Cursor):
    """A cursor that also has the weights of the whole run, which loading a state may change."""

    def __init__(
        self, source: MixedSource, order: pb.Order, seed: int, *, is_budgeted: bool
    ) -> None:
        super().__init__(source, order, seed, is_budgeted=is_budgeted)
        self._numbers = list(range(len(source.parts)))
        self._weighting = Weighting(source.schedule).begun(0, 0, [0] * len(source.parts))

    def grown(self, epoch: int) -> Self:
        """A copy for today's data, in which each source that has gained rows begins a new pass."""
        other, index, weighting = super().grown(epoch), epoch * self.rows, self._weighting
        before, after = ([part.rows for part in each.source.parts] for each in (self, other))
        if (other.rows, after) != (self.rows, before):
            used, dealt = weighting.at(index).used(index), self._dealt_before(epoch, 0)
            for at, (old, new) in enumerate(zip(before, after, strict=True)):
                used[at] = used[at] if old == new else -(-dealt[at] // max(1, old)) * new
            row = weighting.row_at(index)
            other._weighting = weighting.until(index - 1).begun(epoch * other.rows, row, used)
        return other

    def shrunk(self, source: Source, epoch: int) -> Self:
        other = super().shrunk(source, epoch)
        end = (epoch + 1) * other.rows
        other._weighting = other._weighting.until(end - 1).scheduled(end)
        return other

    def adopt_past(self, other: Self) -> None:
        super().adopt_past(other)
        self._weighting = other._weighting

    def orders(self, epoch: int) -> list[pb.Order]:
        orders = [copy.copy(self.order) for _ in self._numbers]
        for own, number in zip(orders, self._numbers, strict=True):
            own.seed = (self.seed + number * GOLDEN) & MAX_SEED
        return orders

    def plan(self, plans: Sequence[Plan], epoch: int) -> Plan:
        with_epochs = any(segment.follows_epoch for segment in self.source.routing.segments)

        def planned(positions: Indices) -> Picks:
            pieces = []
            while len(positions):
                blend, until = self.blend_at(epoch, int(positions[0]))
                count = positions.searchsorted(min(until, self.rows))
                pieces.append(Mixed(blend, plans, with_epochs)(positions[:count]))
                positions = positions[count:]
            return Picks.joined(pieces)

        return planned

    def blend_at(self, epoch: int, position: int) -> tuple[Blend, float]:
        first = epoch * self.rows
        blend, until = self._weighting.at(first + position), self._weighting.end(first + position)
        return Blend(blend.weights, blend.since - first, blend.base), until - first

    def reweigh(self, epoch: int, position: int, used: Sequence[int] | None = None) -> None:
        self._weighting = self._weighting.scheduled(epoch * self.rows + position, used)

    def recuts_before(self, epoch: int, position: int) -> list[Recut]:
        return [each for each in self.history.recuts if each.place <= (epoch, position)]

    def dealt(self, start: int, stop: int) -> list[int]:
        dealt = self._dealt_before(self.epoch, self.position)
        if start < self.position:
            return list(map(max, dealt, self.blend_at(self.epoch, start)[0].used(stop)))
        return dealt

    def _dealt_before(self, epoch: int, position: int) -> list[int]:
        """How far each source has been used, with the rows that recuts have left over."""
        used = self.blend_at(epoch, position)[0].used(position)
        earlier = (recut.dealt for recut in self.recuts_before(epoch, position))
        return list(map(max, zip(used, *earlier, strict=True)))

    def order_key(self) -> object:
        return super().order_key(), self._numbers, self._weighting.stints

    def state(self) -> dict[str, Any]:
        index, sources = self.epoch * self.rows + self.position, []
        blend = self._weighting.at(index)
        places = zip(self._origins(), self._numbers, blend.weights, blend.used(index), strict=True)
        for at, (origin, number, weight, used) in enumerate(places):
            origin["fingerprint"] += "" if number == at else f"{_MARK}{number}"
            sources.append(origin | {"weight": weight, "used": used})
        return super().state() | {"weights_since": blend.since, "sources": sources}

    def _origins(self) -> list[dict[str, Any]]:
        """The fingerprint and the selection of each dataset, as a state holds them."""
        return [
            {"fingerprint": part.identity, "selection": dict(part.stored_selection)}
            for part in self.source.parts
        ]

    def record(self) -> dict[str, Any]:
        """The history, with the run's weights unless the state's own keys give all of them."""
        weighting = self._weighting
        if weighting.is_constant:
            return super().record()
        past = weighting.until(
            max(self.epoch * self.rows + self.position, weighting.stints[-1].since)
        )
        return super().record() | {"stints": [stint.record() for stint in past.stints]}

    def check_reach(self, epoch: int) -> None:
        self._check_index("epoch", epoch)
        blend = self._weighting.find(epoch * self.rows)
        counts = zip(blend.weights, blend.used(epoch * self.rows), strict=True) if blend else ()
        if any(used > (_MAX_USED if weight else _MAX_INDEX) for weight, used in counts):
            raise OptionError(
                f"epoch {epoch} is too large: this mixture would have drawn more than 2**62 rows "
                "from one dataset by then. Use a smaller epoch."
            )

    def _check_index(self, name: str, epoch: int) -> None:
        integer(name, epoch, 0, _MAX_INDEX // self.rows - 1)

    def _change(self, state: Mapping[str, Any]) -> Change | None:
        saved, overall = _saved_sources(state), super()._change(state)
        if len(saved) != len(self._numbers):
            origin = f"a mixture of {len(saved)} datasets, not {len(self._numbers)}"
            return Change(
                f"The state is from {origin if saved else 'a single dataset, not a mixture'}",
                "Give it the same sources, with the weight 0 for one that is no longer wanted, "
                "or go on regardless",
            )
        return self._first_change(saved, states.change_of) or overall

    def _edit(self, state: Mapping[str, Any]) -> Change | None:
        return self._first_change(_saved_sources(state), states.edit_of)

    def _first_change(
        self, saved: list[_Saved], compare: Callable[..., Change | None]
    ) -> Change | None:
        """The first difference between a saved source and its dataset. All are checked for form."""
        pairs = enumerate(zip(saved, self._origins(), strict=True))
        changes = [compare(s.origin, ours, f"Source {i} of the state") for i, (s, ours) in pairs]
        return next(filter(None, changes), None)

    def _resume(self, state: Mapping[str, Any], record: Record, epoch: int, position: int) -> None:
        states.require(state, "weights_since")
        self._check_index("The state's epoch", epoch)
        index, weighting = epoch * self.rows + position, _recorded(record, self._weighting.schedule)
        row = weighting.row_at(index)
        blend = _saved_blend(state, index, weighting.weights_at(row))
        if weighting.find(index) != blend:
            weighting = weighting.then(blend, row - (index - blend.since))
        # A loader that had gone back keeps its later weights, unless this mixture has others.
        if weighting.agrees_after(index):
            index = max(index, weighting.stints[-1].since)
        else:
            self.history = self.history.until(epoch, position)
        self._weighting = weighting.scheduled(index)
        self._numbers = [source.number for source in _saved_sources(state)]
        super()._resume(state, record, epoch, position)

    def _adapt(self, state: Mapping[str, Any], record: Record, epoch: int, position: int) -> str:
        theirs = state["selection"]
        if "sources" in state or "rows_per_epoch" in theirs:
            states.require(state, "sources", "weights_since")
            rows = integer(
                "The state's selection['rows_per_epoch']", theirs.get("rows_per_epoch"), 1
            )
            integer("The state's position", position, 0, rows)
            integer("The state's weights_since", state["weights_since"], 0)
            if not (saved := _saved_sources(state)):
                raise malformed("The state's sources must not be empty", state["sources"])
        else:
            rows, saved = 0, [self._as_source(state, epoch, position)]
        if dealt := record.get("dealt"):
            # Which rows of a group were handed over cannot be worked out without the same sources.
            saved = [each._replace(used=used) for each, used in zip(saved, dealt, strict=False)]
        row = _recorded(record, []).row_at(epoch * rows + position)
        step = self._saved_step(record, epoch, position)
        if rows != self.rows:
            epoch, position, step = epoch + bool(position), 0, 0
        self._check_index("The state's epoch", epoch)
        reordered = any(states.differs(theirs, self._ordering(), key) for key in _ORDERING)
        # Under max_tokens a dataset has an order of its own, which a source does not.
        reordered |= "max_tokens" in theirs and "sources" not in state
        used, self._numbers, notes = self._places(saved, reordered=reordered)
        fresh = Weighting(self._weighting.schedule)
        self._weighting = fresh.begun(epoch * self.rows + position, row, used)
        self.restore(epoch, position, step)
        return " ".join([f"The mixture goes on from row {position} of epoch {epoch}.", *notes])

    def _as_source(self, state: Mapping[str, Any], epoch: int, position: int) -> _Saved:
        """A dataset's state as a mixture's first source, which has the same order."""
        selection = {k: v for k, v in state["selection"].items() if k not in _ORDERING}
        saved = _Saved({"fingerprint": state["fingerprint"], "selection": selection}, 0, 0)
        for ours, part in zip(self._origins(), self.source.parts, strict=True):
            if not states.change_of(saved.origin, ours, "The state"):
                integer("The state's position", position, 0, part.rows)
                integer("The state's epoch", epoch, 0, _MAX_USED // max(1, part.rows) - 1)
                return saved._replace(used=epoch * part.rows + position)
        return saved

    def _places(
        self, saved: list[_Saved], *, reordered: bool
    ) -> tuple[list[int], list[int], list[str]]:
        """Each source's used rows and its number, and what to tell the user of them.

        Equal sources take the places of their equals in turn. A new one gets an order of its own.
        """
        left = {index: _used(saved, index, 1) for index in range(len(saved))}
        fresh = 1 + max((source.number for source in saved), default=-1)
        used, numbers, kept, new = [], [], [], list[str]()
        for index, (ours, part) in enumerate(zip(self._origins(), self.source.parts, strict=True)):
            name, rows = f"{index} ({part.name!r})", part.rows
            for match in left:
                if not states.change_of(saved[match].origin, ours, f"Source {match} of the state"):
                    count = left.pop(match)
                    used.append(count + (-count % rows if reordered and rows else 0))
                    numbers.append(saved[match].number)
                    kept.append(f"{name} after {used[-1]} rows")
                    break
            else:
                used.append(0)
                numbers.append(fresh + len(new))
                new.append(name)
        # A source that was never compared may yet be malformed.
        for index in left:
            states.change_of(saved[index].origin, ours, f"Source {index} of the state")
        going_on = "begin their next pass, in the new order" if reordered else "keep their places"
        lists = {
            f"Sources that {going_on}": kept,
            "Sources that are new or changed, and start": new,
            "Sources of the state that are gone or changed": [*map(str, left)],
        }
        notes = [f"{what}: {', '.join(names)}." for what, names in lists.items() if names]
        return used, numbers, notes


def _saved_sources(state: Mapping[str, Any]) -> list[_Saved]:
    sources, saved = state.get("sources", []), []
    if not isinstance(sources, list) or not all(isinstance(s, Mapping) for s in sources):
        raise malformed("The state's sources must be a list of dicts", sources)
    for index, source in enumerate(sources):
        selection = dict(states.selection_of(source, f"Source {index} of the state"))
        name = f"The state's sources[{index}]['selection'][{_NUMBER!r}]"
        number = integer(name, selection.pop(_NUMBER, index), 0, _MAX_USED)
        fingerprint = source.get("fingerprint")
        if isinstance(fingerprint, str) and (marked := _MARKED.fullmatch(fingerprint)):
            fingerprint, number = marked[1], int(marked[2])
        origin = {"fingerprint": fingerprint, "selection": selection}
        saved.append(_Saved(origin, number, source.get("used")))
    return saved


def _recorded(record: Record, schedule: Schedule) -> Weighting:
    stints = [Stint.from_record(each, schedule) for each in record.get("stints", ())]
    return Weighting(schedule, stints)


def _saved_blend(state: Mapping[str, Any], index: int, today: tuple[int, ...]) -> Blend:
    """The blend that was in force at a state's index, or one with `today`'s weights from there."""
    sources = _saved_sources(state)
    used = [_used(sources, number, weight) for number, weight in enumerate(today)]
    since = min(index, integer("The state's weights_since", state["weights_since"], 0))
    weights = tuple(
        integer("Each weight in the state's sources", source.get("weight"), 0)
        for source in state["sources"]
    )
    if are_whole(weights):
        drawn = Blend(weights, since, (0,) * len(used)).used(index)
        base = tuple(a - b for a, b in zip(used, drawn, strict=True))
        if min(base) >= 0:
            return Blend(weights, since, base)
    return Blend(today, index, tuple(used))


def _used(saved: list[_Saved], index: int, weight: int) -> int:
    name = f"The state's sources[{index}]['used']"
    return integer(name, saved[index].used, 0, _MAX_USED if weight else _MAX_INDEX)
