"""Filters in the tuple form of `pyarrow.parquet`, and the JSON in which they travel.

Equal filters give equal text, which loader states hold, so **this form may never change**.
"""

import base64
import datetime
import json
import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto.errors import OptionError

Condition = tuple[str, str, Any]

_OPERATORS = ("=", "!=", "<", "<=", ">", ">=", "in", "not in")
_TAGGED: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "timestamp": (datetime.datetime, lambda v: v.isoformat(), datetime.datetime.fromisoformat),
    "date": (datetime.date, lambda v: v.isoformat(), datetime.date.fromisoformat),
    "time": (datetime.time, lambda v: v.isoformat(), datetime.time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    "float": (float, repr, float),
}
_FORM = "filters must be like [('label', 'in', [1, 2])], or a list of such lists for 'or'"


def encode(filters: Any) -> str:
    if not isinstance(filters, list | tuple) or not filters:
        raise OptionError(f"{_FORM}, not {filters!r}.")
    groups = [filters] if all(map(_is_condition, filters)) else filters
    if not all(isinstance(g, list | tuple) and g and all(map(_is_condition, g)) for g in groups):
        raise OptionError(f"{_FORM}, not {filters!r}.")
    return _text(_as_set(_as_set(_encode_condition(*c) for c in group) for group in groups))


def decode(text: str) -> list[list[Condition]]:
    """Parses filters into groups of conditions. A row passes if it meets all of some group."""
    try:
        groups = [[(c, op, _decode_value(v)) for c, op, v in group] for group in json.loads(text)]
        encode(groups)
        json.dumps(groups, ensure_ascii=False, default=str).encode()
    except (TypeError, ValueError, KeyError, ArithmeticError, RecursionError) as error:
        raise OptionError(f"The filters are malformed: {error}") from error
    return groups


def _is_condition(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)


def _encode_condition(column: str, operator: Any, value: Any) -> list[Any]:
    operator = "=" if operator == "==" else operator
    if operator not in _OPERATORS:
        raise OptionError(
            f"The filter on {column!r} has {operator!r}. Use {', '.join(_OPERATORS)}."
        )
    if operator not in ("in", "not in"):
        return [column, operator, _encode_value(column, value)]
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise OptionError(
            f"The filter {column!r} {operator} needs a list of values, not {value!r}."
        )
    return [column, operator, _as_set(_encode_value(column, item) for item in value)]


def _encode_value(column: str, value: Any) -> Any:
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] != "D":
        exact, value = value, value.astype("datetime64[us]")
        if exact != value:
            raise OptionError(f"The filter on {column!r} has {exact}. Round it to microseconds.")
    value = value.item() if isinstance(value, np.generic) else value
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for tag, (kind, write, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise OptionError(f"The filter on {column!r} has {value!r}. Use a number, text, bool or date.")


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    if isinstance(value, dict):
        ((tag, text),) = value.items()
        return _TAGGED[tag][2](text)
    return value


def _as_set(items: Iterable[Any]) -> list[Any]:
    by_text = {_text(item): item for item in items}
    return [by_text[text] for text in sorted(by_text)]


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
