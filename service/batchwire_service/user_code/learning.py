"""Learning the layout of users' rows from a sample, and from what is known beside it.

The first value at a key decides its kind. Nothing is checked here: a sample row that does not fit
the result is found as any later one is, by `ValueLayout.snapshot`.

A tuple or list that always has one length is structure, as in torch's collation, and each of its
places is a key. One whose length varies is a dimension.

Rows that are to be stored are learned as those of files are, so that later rows can widen the
layout: a list of like items is always a dimension, a key may be absent, and numbers are promoted.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pyarrow as pa

from batchwire_proto import casts
from batchwire_proto.column_stats import BARE_KEY, Container
from batchwire_proto.errors import choices
from batchwire_proto.nesting import Array
from batchwire_service.config.code import Declared
from batchwire_service.core.errors import DataError
from batchwire_service.user_code.layouts import (
    DatesOrDecimals,
    LongList,
    NumberLayout,
    Ragged,
    RecordLayout,
    Shape,
    Strings,
    ValueLayout,
)
from batchwire_service.user_code.values import (
    MisfitError,
    Pixels,
    as_array,
    dotted,
    is_scalar,
    is_sequence,
)

_STRINGS: dict[str | None, type[str] | type[bytes]] = {"string": str, "bytes": bytes}
_LONG_LIST = 32


@dataclass(frozen=True)
class Known:
    """What holds at one key in all rows, whatever the sample shows.

    Attributes:
        dtype: The name of a NumPy dtype, or "string" or "bytes".
        declared: The facts come from `row_schema`, and not from a stored column of that name.
    """

    dtype: str | None = None
    shape: Shape | None = None
    optional: bool = False
    classes: tuple[Any, ...] | None = None
    declared: bool = False

    @classmethod
    def of(cls, said: Declared) -> Self:
        """What one key of `row_schema` says."""
        shape = None if said.shape is None else tuple(None if n < 0 else n for n in said.shape)
        return cls(said.dtype, shape, said.optional, declared=True)


def learn(rows: Sequence[Any], known: Mapping[str, Known], *, stored: bool = False) -> RecordLayout:
    """The layout of whole rows. `stored` says that they go to the cache, and not to a trainer."""
    first = next((row for row in rows if row is not None), None)
    is_bare = BARE_KEY in known and not (isinstance(first, Mapping) or hasattr(first, "_fields"))
    learner = _Learner(known, stored)
    layout = None if is_bare else learner.at("", rows)
    if not isinstance(layout, RecordLayout):
        layout = RecordLayout("", "bare", {BARE_KEY: learner.at(BARE_KEY, rows)})
    for key in (key for key in known.keys() - learner.keys if known[key].declared):
        raise DataError(
            f"`row_schema` names {key!r}, which no row of the sample has. Correct it, or give its "
            f"dtype. {choices(key, filter(None, learner.keys))}"
        )
    return layout


class _Learner:
    def __init__(self, known: Mapping[str, Known], stored: bool) -> None:
        self._known, self._stored = known, stored
        self.keys: dict[str, None] = {}

    def at(self, key: str, values: Sequence[Any], *, listed: bool = False) -> ValueLayout:
        """Learns the layout at one key. `listed` says that it is in a list of varying length."""
        self.keys[key] = None
        return self._layout(key, values, self._known.get(key, Known()), listed)

    def _layout(self, key: str, values: Sequence[Any], known: Known, listed: bool) -> ValueLayout:
        present = [value for value in values if value is not None]
        known = replace(known, optional=known.optional or len(present) < len(values))
        first = next(iter(present), None)
        unseen = first is None and bool(self._unseen_members(key, ()))
        if is_sequence(first) or (known.shape and (unseen or known.dtype in _STRINGS)):
            return self._sequence(key, list(filter(is_sequence, present)), known, listed)
        if isinstance(first, Mapping) or unseen:
            return self._mapping(key, [v for v in present if isinstance(v, Mapping)], known, listed)
        if known.dtype in _STRINGS or (first is None and not known.dtype):
            return Strings(key, _STRINGS.get(known.dtype), known.optional)
        if isinstance(first, str | bytes | bytearray):
            return Strings(key, str if isinstance(first, str) else bytes, known.optional)
        if self._stored and isinstance(first, date | time | timedelta | Decimal):
            with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
                return DatesOrDecimals(key, pa.array(present).type, known.optional)
        return self._numbers(key, present, known)

    def _numbers(self, key: str, values: list[Any], known: Known) -> NumberLayout:
        arrays = []
        for value in values:
            with contextlib.suppress(MisfitError):
                arrays.append(as_array(value))
        layout = _number_layout(key, values, arrays, known)
        seen = frozenset(array.dtype for array in arrays if array.size)
        if self._stored and seen and not known.dtype and all(each.kind in "iuf" for each in seen):
            layout = replace(layout, dtype=np.result_type(*seen), narrower=seen)
        return replace(layout, is_nested=self._stored)

    def _mapping(self, key: str, values: list[Any], known: Known, listed: bool) -> RecordLayout:
        names = list(dict.fromkeys(name for value in values for name in value))
        numbered = bool(names) and all(isinstance(name, int | np.integer) for name in names)
        if not numbered and not all(isinstance(name, str) for name in names):
            raise MisfitError("a dict whose keys are neither all text nor all integers", key)
        names = list(map(int, names)) if numbered else names + self._unseen_members(key, names)
        columns = {name: [value.get(name) for value in values] for name in names}
        said = {name: self._known.get(dotted(key, name), Known()) for name in names}
        omissible = frozenset(n for n in names if said[n].declared and said[n].optional)
        record = self._record(key, "int_keys" if numbered else None, columns, known, listed)
        return replace(record, omissible=frozenset(names) if self._stored else omissible)

    def _unseen_members(self, key: str, names: Sequence[str]) -> list[str]:
        """The keys of a dict that have a known type, but are in no row of the sample."""
        prefix = dotted(key, "")
        below = (k for k, known in self._known.items() if known.dtype and k.startswith(prefix))
        rests = (each.removeprefix(prefix) for each in below)
        unseen = (rest for rest in rests if not any(f"{rest}.".startswith(f"{n}.") for n in names))
        return list(dict.fromkeys(rest.partition(".")[0] for rest in unseen))

    def _sequence(self, key: str, values: list[Any], known: Known, listed: bool) -> ValueLayout:
        items, lengths = [item for value in values for item in value], set(map(len, values))
        # The four numbers of each of several boxes are a dimension too.
        are_lists = all(isinstance(value, list) for value in values)
        if self._stored:
            is_inner = are_lists and bool(key) and _are_alike(items)
        else:
            is_inner = are_lists and listed
            is_inner = is_inner and all(is_scalar(item) or isinstance(item, list) for item in items)
        if items and len(lengths) == 1 and known.shape is None and not is_inner:
            fields = getattr(values[0], "_fields", None)
            plain: Container = "list" if isinstance(values[0], list) else "tuple"
            if not fields and self._is_long_list(key, len(values[0]), items, known):
                dtype, places = np.dtype(type(items[0])), range(*lengths)
                return LongList(
                    key, plain, {n: NumberLayout(dotted(key, n), dtype, ()) for n in places}
                )
            columns = dict(zip(fields or range(*lengths), zip(*values, strict=True), strict=True))
            return self._record(key, "namedtuple" if fields else plain, columns, known, listed)
        is_flat = all(map(is_scalar, items)) if items else known.dtype is not None
        if known.dtype not in _STRINGS and (is_flat or (known.shape and known.shape[0])):
            return self._numbers(key, values, known)
        inner = replace(known, shape=(known.shape and known.shape[1:]) or None, optional=False)
        return Ragged(key, self._layout(key, items, inner, listed=True), known.optional)

    def _is_long_list(self, key: str, length: int, items: list[Any], known: Known) -> bool:
        is_plain = not known.optional and set(map(type, items)) in ({int}, {float}, {bool})
        is_plain = is_plain and not any(each.startswith(dotted(key, "")) for each in self._known)
        return is_plain and length >= _LONG_LIST

    def _record(
        self,
        key: str,
        container: Container | None,
        columns: Mapping[Any, Sequence[Any]],
        known: Known,
        listed: bool,
    ) -> RecordLayout:
        members = {
            name: self.at(dotted(key, name), [*values, *[None] * known.optional], listed=listed)
            for name, values in columns.items()
        }
        return RecordLayout(key, container, members, known.optional)


def _are_alike(items: list[Any]) -> bool:
    """Whether the items could be those of one list column, unlike an image and its label."""
    present = (item for item in items if item is not None)
    kinds = {0 if is_scalar(item) else getattr(item, "ndim", type(item)) for item in present}
    return len(kinds) <= 1


def _number_layout(key: str, values: list[Any], arrays: list[Array], known: Known) -> NumberLayout:
    full = [array for array in arrays if array.size]
    # Where there is no array, `snapshot` will say what is wrong with the values.
    first = next(iter(full or arrays), np.zeros(()))
    is_given = known.dtype and (known.declared or not full)
    dtype = casts.named(known.dtype) if is_given else first.dtype
    is_python = all(isinstance(value, int | float | list | tuple) for value in values)
    if is_python and not known.dtype and any(array.dtype == np.float64 for array in full):
        dtype = np.dtype(np.float64)
    shape = _shape(first, arrays) if known.shape is None else known.shape
    may_cast = known.declared and known.dtype is not None
    return NumberLayout(key, dtype, shape, known.optional, may_cast, known.classes)


def _shape(first: Array, arrays: list[Array]) -> Shape:
    varying = set()
    for array in arrays:
        if not array.size and (array.ndim != first.ndim or not len(array)):
            varying.add(0)
        elif array.ndim == first.ndim:
            varying.update(np.flatnonzero(np.not_equal(array.shape, first.shape)).tolist())
    varying -= {0} if isinstance(first, Pixels) else set()
    return tuple(None if axis in varying else size or None for axis, size in enumerate(first.shape))
