"""What a file's rows have held so far, and whether one more row agrees.

A shape only widens, and a refused row leaves no trace in it. So a row gets the same verdict when it
is read again under the final shape, wherever blocks end.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from batchwire_service.core.errors import LimitError
from batchwire_service.readers.base import MAX_COLUMNS, MAX_DEPTH, Context
from batchwire_service.readers.json.declared import convert, converted_here
from batchwire_service.readers.json.syntax import Real, RowError, check_range, check_text, describe

# Beyond this, float64 skips integers.
EXACT = 2**53

_TEXT, _NUMBER, _BOOLEAN, _LIST, _OBJECT = map(describe, ("", 0, True, [], {}))
_KINDS = {str: _TEXT, int: _NUMBER, Real: _NUMBER, bool: _BOOLEAN, list: _LIST, dict: _OBJECT}
_AS_TEXT = 'the dataset setting `types` can read its column as "string"'
_AS_EITHER = _AS_TEXT + ' or "float64"'


class TooLargeError(LimitError):
    """The rows have too many keys, or nest too deep. Its words follow a file and line."""


@dataclass
class KeyType:
    """What has been seen at one path of the rows.

    Attributes:
        members: An object's by key, or a list's one under "".
        low, high: Bounds on the integers, exact as far as they decide the type.
    """

    path: str
    depth: int
    declared: pa.DataType | None = None
    kind: str | None = None
    members: dict[str, "KeyType"] = field(default_factory=dict)
    real: bool = False
    low: int = 0
    high: int = 0

    def type(self) -> pa.DataType:
        if self.kind == _OBJECT:
            return pa.struct({key: node.type() for key, node in self.members.items()})
        if self.kind == _LIST:
            return pa.list_(self.members[""].type())
        if self.kind != _NUMBER:
            return {_TEXT: pa.string(), _BOOLEAN: pa.bool_(), None: pa.null()}[self.kind]
        if self.declared is not None:
            return self.declared if pa.types.is_integer(self.declared) else pa.float64()
        return pa.float64() if self.real else pa.uint64() if self.high >= 2**63 else pa.int64()


class InferredSchema:
    """The keys and types of the rows that have been seen so far.

    Attributes:
        columns: The wanted ones.
        others: The rest, followed only so that Arrow can parse them. None where they are irregular.
        fields: How many keys the objects have between them.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.columns: dict[str, KeyType] = {}
        self.others: dict[str, KeyType | None] = {}
        self.fields = 0
        self._leaves = {True: 0, False: 0}
        self._wanted = True
        self._undo: list[Callable[[], object]] = []

    def schema(self) -> pa.Schema:
        return pa.schema({key: node.type() for key, node in self.columns.items()})

    def parsed_schema(self) -> pa.Schema:
        others = [pa.field(key, node.type()) for key, node in self.others.items() if node]
        return pa.schema([*self.schema(), *others])

    def absorb(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The wanted values of one line's rows. If any is refused, all are."""
        self._undo.clear()
        try:
            return [self._row(row) for row in rows]
        except RowError:
            self._roll_back(0)
            raise

    def _roll_back(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def _set(self, target: object, name: str, value: object) -> None:
        self._undo.append(partial(setattr, target, name, getattr(target, name)))
        setattr(target, name, value)

    def _row(self, row: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in row.items():
            node = self.columns.get(key)
            if node is None and self._context.is_wanted(check_text(key, key)):
                declared = converted_here(self._context.declared_type(key))
                node = self._add(self.columns, key, KeyType(key, 0, declared), leaves=1)
            if node is None:
                self._follow(key, value)
            else:
                kept[key] = self._value(node, value)
        return kept

    def _follow(self, key: str, value: Any) -> None:
        if key not in self.others and len(self.others) < MAX_COLUMNS:
            self._add(self.others, key, KeyType(key, 0), leaves=0)
        if node := self.others.get(key):
            mark, self._wanted = len(self._undo), False
            try:
                self._value(node, value)
            except (RowError, TooLargeError):
                self._roll_back(mark)
                self.others[key] = None
            self._wanted = True

    def _add(self, members: dict[str, Any], key: str, node: KeyType, leaves: int) -> KeyType:
        if node.depth > MAX_DEPTH:
            raise too_deep()
        count = self._leaves[self._wanted] + leaves
        if count > MAX_COLUMNS:
            raise TooLargeError(
                f"the key {node.path!r} makes over {MAX_COLUMNS:,} columns and fields. Pick some "
                f"with the dataset setting `columns`. If an object's keys are data, {_AS_TEXT}."
            )
        self._set(self, "_leaves", self._leaves | {self._wanted: count})
        self._set(self, "fields", self.fields + 1)
        self._undo.append(partial(members.pop, key))
        members[key] = node
        return node

    def _value(self, node: KeyType, value: Any) -> Any:
        if value is None:
            return None
        kind = _KINDS.get(type(value), _NUMBER)
        if node.declared is not None and (kind != _LIST or node.kind == _TEXT):
            value = convert(value, node.declared, node.path)
            kind = describe(value)
            if kind == _TEXT and node.kind == _LIST:
                self._set(node, "kind", _TEXT)
        if node.kind is None:
            self._set(node, "kind", kind)
            if kind == _LIST:
                self._add(node.members, "", KeyType(node.path, node.depth + 1, node.declared), 0)
        elif node.kind != kind:
            raise RowError(
                f"the key {node.path!r} has {kind} here but {node.kind} before ({_AS_TEXT})"
            )
        if kind == _NUMBER:
            return value if node.declared is not None else self._number(node, value)
        if kind == _LIST:
            item = node.members[""]
            return [self._value(item, each) for each in value]
        if kind == _OBJECT:
            return {key: self._value(self._member(node, key), each) for key, each in value.items()}
        return check_text(value, node.path) if kind == _TEXT else value

    def _member(self, node: KeyType, key: str) -> KeyType:
        if key in node.members:
            return node.members[key]
        member = KeyType(f"{node.path}.{check_text(key, node.path)}", node.depth + 1)
        return self._add(node.members, key, member, leaves=1 if node.members else 0)

    def _number(self, node: KeyType, value: float) -> float:
        if isinstance(value, float):
            check_range(value, node.path)
            if not node.real:
                self._set(node, "real", True)
        elif not node.low <= value <= node.high:
            self._set(node, "low" if value < 0 else "high", value)
        if node.high > EXACT or node.low < -EXACT:
            widest = max(node.low, node.high, key=abs)
            if node.real:
                problem = f"both floats and {widest}, which a float may not hold exactly"
            elif node.high >= 2**64 or node.low < -(2**63):
                problem = f"{widest}, which does not fit 64 bits"
            elif node.high >= 2**63 and node.low < 0:
                problem = f"both {node.low} and {node.high}, which fit no one integer type"
            else:
                return value
            raise RowError(f"the key {node.path!r} has {problem} ({_AS_EITHER})")
        return float(value) if node.real else value


def too_deep() -> TooLargeError:
    return TooLargeError(f"the row is nested over {MAX_DEPTH} deep. Flatten it.")
