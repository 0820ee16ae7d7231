"""Finding the data of a state or of a past epoch, when its servers have gained files since."""

import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchwire._data import states
from batchwire._data.connecting import connect
from batchwire._data.cursor import Cursor
from batchwire._data.history import Record
from batchwire._data.mixed import MixedSource, joined_fingerprint
from batchwire._data.remote import DatasetSource
from batchwire._net.replicas import SnapshotError
from batchwire_proto import column_stats, splits
from batchwire_proto.errors import BatchwireError, OptionError

# The start of a state's `fingerprint`. Those of released states have no snapshot's name.
_FINGERPRINT = re.compile("[0-9a-f]{32}(-[0-9]{1,12}-[0-9a-f]{16})?")


class Earlier(NamedTuple):
    """The data to load a state into, and the state to load.

    Attributes:
        source: The data as it was, as far as its servers still have it, and otherwise as it is.
        state: The same state, with any fingerprints of earlier releases made today's.
        cause: Says what has become of data that could not be found. Empty if nothing is known.
    """

    source: Any
    state: Any
    cause: str = ""


def loaded(cursor: Cursor, state: Any, record: Record, *, strict: bool) -> tuple[Cursor, bool]:
    """A copy of a cursor that has loaded a state, over the snapshot of the state's epoch.

    Also gives whether the state has the same data and selection. Raises if going on would train on
    held-out rows, or with other codes for classes.
    """
    today = cursor.today
    # A state that is malformed is left as it is, for the cursor to refuse.
    found = Earlier(today, state)
    if isinstance(state, Mapping) and isinstance(today, MixedSource):
        found = _of_mixture(today, state, strict=strict)
    elif isinstance(state, Mapping) and isinstance(today, DatasetSource) and "sources" not in state:
        found = _of_dataset(today, state)
    cursor = cursor.over(found.source)
    is_exact = cursor.load(found.state, record, strict=strict, cause=found.cause)
    last = cursor.epoch - (not cursor.has_begun)
    cursor.last_earlier_epoch = None if found.source is today else last
    return cursor_for(cursor, cursor.epoch), is_exact


def cursor_for(cursor: Cursor, epoch: int) -> Cursor:
    """The cursor, or a copy of it that is over the snapshot from which an epoch is read."""
    if cursor.last_earlier_epoch is not None and epoch > cursor.last_earlier_epoch:
        return cursor.grown(cursor.last_earlier_epoch + 1)
    growths = [growth for growth in cursor.history.growths if growth.epoch >= epoch]
    if not growths:
        return cursor
    wanted = {number: own for each in reversed(growths) for number, own in each.fingerprints}
    parts = list(cursor.source.parts)
    for number, fingerprint in wanted.items():
        parts[number], _, cause = _of_dataset(parts[number], {"fingerprint": fingerprint})
        if parts[number].fingerprint != fingerprint:
            raise BatchwireError(
                f"Epoch {epoch} was read from {parts[number].name!r} before that gained files, and "
                f"its servers no longer have those rows{cause and ': '}{cause}. Serve the same "
                "files, with the --cache-dir of then."
            )
    today, selection = cursor.today, {"rows_per_epoch": growths[0].rows}
    source = today.over(parts, selection) if isinstance(today, MixedSource) else parts[0]
    return cursor.shrunk(source, growths[0].epoch)


def _of_dataset(source: DatasetSource, saved: Mapping[str, Any]) -> Earlier:
    """Finds the snapshot named by a dataset's state, or by one source of a mixture's state."""
    wanted = _fingerprint(saved)
    if wanted in ("", source.fingerprint) or "-" not in source.fingerprint:
        return Earlier(source, saved)
    selection, segment = copy.deepcopy(source.selection), source.routing.segments[0]
    selection.snapshot = wanted
    try:
        old = connect(segment.replicas.addresses, selection, segment.compression, segment.transport)
    except SnapshotError as error:
        _refuse_renumbered(source, saved, error.lineage.renumbered)
        return Earlier(source, saved, error.lineage.lost)
    except OptionError as error:
        return Earlier(source, saved, f"its files do not fit this selection ({error})")
    _refuse_renumbered(source, saved, old.description.lineage.renumbered)
    before, after = old.routing.schema, source.routing.schema
    if refusal := column_stats.recoding(before, after, before.names):
        raise BatchwireError(f"The state is from before {source.name!r} gained files. {refusal}")
    # No position can lie in data without rows.
    old = source if old.fingerprint == source.fingerprint or not old.rows else old
    text = old.fingerprint + saved["fingerprint"].removeprefix(wanted)
    return Earlier(old, {**saved, "fingerprint": text})


def _of_mixture(mixture: MixedSource, state: Mapping[str, Any], *, strict: bool) -> Earlier:
    """Finds the snapshot of each of a mixture's datasets that the state names."""
    saved = state.get("sources", [state])
    if not isinstance(saved, list) or not all(isinstance(each, Mapping) for each in saved):
        return Earlier(mixture, state)
    parts, migrated, causes = list(mixture.parts), list(saved), []
    known, own = {*map(_fingerprint, saved)}, {part.fingerprint for part in parts}
    free = [at for at, each in enumerate(saved) if _fingerprint(each) not in own]
    for index, part in enumerate(mixture.parts):
        # A source is looked for at its own index, and unless `strict` then at any other.
        others = [] if strict or part.fingerprint in known else free
        for at in dict.fromkeys([index] * (index < len(saved)) + others):
            if at in free and _selects_as(saved[at], part):
                parts[index], migrated[at], cause = _of_dataset(part, saved[at])
                causes += [f"in {part.name!r}, {cause}"] * bool(cause)
                if migrated[at] is not saved[at]:
                    free.remove(at)
                    break
    if "sources" not in state:
        state = migrated[0]
    elif _fingerprint(state) == joined_fingerprint(map(_fingerprint, saved)):
        whole = joined_fingerprint(map(_fingerprint, migrated))
        state = {**state, "fingerprint": whole, "sources": migrated}
    return Earlier(mixture.over(parts, state.get("selection")), state, "; ".join(causes))


def _fingerprint(saved: Mapping[str, Any]) -> str:
    text = saved.get("fingerprint")
    return found[0] if isinstance(text, str) and (found := _FINGERPRINT.match(text)) else ""


def _selects_as(saved: Mapping[str, Any], part: DatasetSource) -> bool:
    theirs, ours = saved.get("selection"), part.stored_selection
    keys = "filters", "split", "split_by", "weights", "balance"
    return isinstance(theirs, Mapping) and not any(states.differs(theirs, ours, k) for k in keys)


def _refuse_renumbered(source: DatasetSource, saved: Mapping[str, Any], cause: str) -> None:
    had_split = isinstance(theirs := saved.get("selection"), Mapping) and "split" in theirs
    if cause and had_split and splits.is_by_number(source.selection):
        raise BatchwireError(splits.renumbered(source.name, cause))
