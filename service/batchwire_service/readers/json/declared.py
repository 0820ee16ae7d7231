"""Converting JSON values to the type that the `types` setting gives their column."""

import json
from decimal import Decimal
from typing import Any

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.readers.json.syntax import MalformedRowError, Real, check_range

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def converted_here(kind: pa.DataType | None) -> pa.DataType | None:
    """The type to pass to `convert` for a declared type. None for times, which are cast later."""
    if kind is None or pa.types.is_temporal(kind) or pa.types.is_null(kind):
        return None
    return pa.string() if nesting.is_text(kind) or nesting.is_bytes(kind) else kind


def convert(value: Any, kind: pa.DataType, path: str) -> str | float:
    text = value if isinstance(value, str) else _as_json(value)
    if pa.types.is_string(kind):
        return text
    try:
        if pa.types.is_boolean(kind):
            return _BOOLEANS[text.strip().lower()]
        digits = str(int(value)) if isinstance(value, bool) else text
        if pa.types.is_floating(kind):
            return float(check_range(Real(digits), path))
        number, low = Decimal(digits), 0
        if pa.types.is_signed_integer(kind):
            low = -(2 ** (kind.bit_width - 1))
        if low <= number < low + 2**kind.bit_width and number == int(number):
            return int(number)
    except (KeyError, ValueError, ArithmeticError):
        pass
    raise MalformedRowError(
        f"the key {path!r} has {text[:40]!r}, which is not the {kind} that `types` names"
    )


def _as_json(value: Any) -> str:
    """Writes a value as JSON, with each number's digits as the file has them."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(k)}: {_as_json(v)}" for k, v in value.items()) + "}"
    return value.text if isinstance(value, Real) else json.dumps(value, ensure_ascii=False)
