"""Inferring the keys and types of JSON rows, one row at a time.

A shape only widens, and a refused row leaves no trace in it. So a row gets the same verdict when it
is read again under the final shape, wherever blocks end.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire_service.core.errors import LimitError
from batchwire_service.readers.base import MAX_COLUMNS, MAX_DEPTH, Context
from batchwire_service.readers.json.declared import convert, converted_here
from batchwire_service.readers.json.syntax import (
    AS_TEXT,
    KINDS,
    MalformedRowError,
    check_range,
    check_text,
)

# Beyond this, float64 skips integers.
EXACT = 2**53
TOO_DEEP = f"the row is nested over {MAX_DEPTH} deep. Flatten it."

_TEXT, _NUMBER, _BOOLEAN, _LIST, _OBJECT = (KINDS[kind] for kind in (str, int, bool, list, dict))
_as_json = json.JSONEncoder(ensure_ascii=False).encode

# The keys that lead to a value. None stands for the items of a list.
Path = tuple[str | None, ...]


class TooLargeError(LimitError):
    """The rows have too many keys, or nest too deep. The caller adds the file and line."""


class Seen(NamedTuple):
    """The values that one path has had so far.

    Attributes:
        declared: The type that the `types` setting gives it.
        kind: The kind of its values, as `KINDS` names it. None if all were null.
        real: Some number had a fraction or an exponent.
        low, high: The bounds of its integers, which decide their type.
        whole: A value that is not text is kept as JSON text, whatever it holds.
    """

    declared: pa.DataType | None
    kind: str | None = None
    real: bool = False
    low: int = 0
    high: int = 0
    whole: bool = False


class Shape:
    """The keys and types of the rows that have been seen so far.

    Attributes:
        votes: How many values of each kind a path has had, in refused rows too.
        writes_json: Some value has been turned into JSON text, which Arrow cannot do.
    """

    def __init__(
        self, context: Context, kinds: Mapping[Path, str] = {}, columns: Sequence[str] = ()
    ) -> None:
        self._context, self._kinds, self._columns = context, kinds, columns
        self.seen: dict[Path, Seen] = {}
        self.votes = Counter[tuple[Path, str]]()
        self.writes_json = False
        self._changed: dict[Path, Seen] = {}
        self._clashes: list[str] = []
        self._leaves = self._new_leaves = 0

    def anew(self, kinds: Mapping[Path, str]) -> "Shape":
        """An empty shape that knows this one's columns, and fixes the kind of some paths.

        Any other path has the kind of its first value.
        """
        return Shape(self._context, kinds, self.schema().names)

    def schema(self) -> pa.Schema:
        members: dict[Path, list[pa.Field]] = {}
        for path, seen in reversed(self.seen.items()):
            kind = _type(seen, members.pop(path, [])[::-1])
            members.setdefault(path[:-1], []).append(pa.field(path[-1] or "", kind))
        return pa.schema(members.get((), [])[::-1])

    def majority(self) -> dict[Path, str] | None:
        """The commonest kind of each path, or None if every path has that kind already."""
        now = {path: seen.kind for path, seen in self.seen.items() if seen.kind}
        best = dict(now)
        for (path, kind), count in self.votes.items():
            if path in best and count > self.votes[path, best[path]]:
                best[path] = kind
        return best if best != now else None

    def absorb(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Widens the shape by one line's rows, and gives them converted. Raises if any clashes."""
        self._changed, self._clashes, self._new_leaves = {}, [], 0
        kept = [self._members((), row) for row in rows]
        if self._clashes:
            raise MalformedRowError(self._clashes[0])
        self.seen |= self._changed
        self._leaves += self._new_leaves
        return kept

    def _members(self, path: Path, members: dict[str, Any]) -> dict[str, Any]:
        return {key: self._value((*path, key), value) for key, value in members.items()}

    def _value(self, path: Path, value: Any) -> Any:
        seen = self._changed.get(path) or self.seen.get(path) or self._add(path, value)
        if value is None:
            return None
        if seen.whole and not isinstance(value, str):
            value, self.writes_json = _as_json(value), True
        kind = KINDS[type(value)]
        if seen.declared is not None and (kind != _LIST or seen.kind == _TEXT):
            value = convert(value, seen.declared, _name(path))
            kind = KINDS[type(value)]
            if kind == _TEXT and seen.kind == _LIST:
                seen = seen._replace(kind=None)
        elif path in self.seen or len(self.votes) < MAX_COLUMNS:
            self.votes[path, kind] += 1
        expected = seen.kind or (seen.declared is None and self._kinds.get(path)) or kind
        if kind != expected:
            # The row's other values still vote.
            where = "in most rows" if path in self._kinds else "before"
            problem = f"has {kind} here but {expected} {where} ({AS_TEXT})"
            return self._clashes.append(f"the key {_name(path)!r} {problem}")
        if seen.kind is None:
            seen = self._changed[path] = seen._replace(kind=kind)
        if kind == _LIST:
            items = (*path, None)
            return [self._value(items, each) for each in value or [None]][: len(value)]
        if kind == _OBJECT:
            return self._members(path, value)
        if kind == _NUMBER and seen.declared is None:
            return self._number(path, seen, value)
        return check_text(value, _name(path)) if kind == _TEXT and not value.isascii() else value

    def _add(self, path: Path, value: Any) -> Seen:
        if len(path) > MAX_DEPTH + 1:
            raise TooLargeError(TOO_DEEP)
        name = check_text(_name(path), _name(path))
        self._new_leaves += not isinstance(value, list) and not (isinstance(value, dict) and value)
        if self._leaves + self._new_leaves > MAX_COLUMNS:
            raise TooLargeError(
                f"the key {name!r} makes over {MAX_COLUMNS:,} columns and fields. Pick some "
                f"with the dataset setting `columns`. If an object's keys are data, {AS_TEXT}."
            )
        if len(path) == 1 and self._context.is_for_template(name, self._columns):
            return self._changed.setdefault(path, Seen(pa.string(), _TEXT, whole=True))
        declared = converted_here(self._context.declared_type(path[0] or ""))
        return self._changed.setdefault(path, Seen(declared))

    def _number(self, path: Path, seen: Seen, value: Any) -> float:
        if isinstance(value, float):
            if not -EXACT < value < EXACT:
                check_range(value, _name(path))
            if not seen.real:
                seen = self._changed[path] = seen._replace(real=True)
        elif not seen.low <= value <= seen.high:
            seen = seen._replace(low=min(seen.low, value), high=max(seen.high, value))
            self._changed[path] = seen
        if seen.high > EXACT or seen.low < -EXACT:
            widest = max(seen.low, seen.high, key=abs)
            if seen.real:
                problem = f"both floats and {widest}, which a float may not hold exactly"
            elif seen.high >= 2**64 or seen.low < -(2**63):
                problem = f"{widest}, which does not fit 64 bits"
            elif seen.high >= 2**63 and seen.low < 0:
                problem = f"both {seen.low} and {seen.high}, which fit no one integer type"
            else:
                return int(value)
            raise MalformedRowError(
                f'the key {_name(path)!r} has {problem} ({AS_TEXT} or "float64")'
            )
        return float(value) if seen.real else int(value)


def _name(path: Path) -> str:
    return ".".join([key for key in path if key is not None])


def _type(seen: Seen, members: list[pa.Field]) -> pa.DataType:
    if seen.kind == _OBJECT:
        return pa.struct(members)
    if seen.kind == _LIST:
        return pa.list_(members[0].type)
    if seen.kind != _NUMBER:
        return {_TEXT: pa.string(), _BOOLEAN: pa.bool_(), None: pa.null()}[seen.kind]
    if seen.declared is not None:
        return seen.declared if pa.types.is_integer(seen.declared) else pa.float64()
    return pa.float64() if seen.real else pa.uint64() if seen.high >= 2**63 else pa.int64()
