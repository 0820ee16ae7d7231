"""One row's text as Python values."""

import json
import math
import re
from collections import Counter
from typing import Any

AS_TEXT = 'the dataset setting `types` can read its column as "string"'

_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_LAST_WORD = re.compile(r"[^\s{}\[\],]*\s*")


class MalformedRowError(Exception):
    """A row is malformed. The caller puts the file and line before the message."""


class Real(float):
    """A number with a fraction or an exponent, which remembers how it was written."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class NegativeZero(int):
    """The integer `-0`, which keeps its sign if its column turns out to be floats."""

    def __float__(self) -> float:
        return -0.0


KINDS = {str: "text", bool: "a boolean", list: "a list", dict: "an object", type(None): "null"}
KINDS |= dict.fromkeys([int, float, Real, NegativeZero], "a number")


def _integer(text: str) -> int:
    return NegativeZero() if text == "-0" else int(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise MalformedRowError(f"the key {key!r} appears twice in one object")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Real, parse_int=_integer)


def objects(text: str, line: int) -> list[dict[str, Any]]:
    """Parses a row's text into its object, or several if no line break parts them."""
    found, position = [], 0
    while position < len(text):
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            if ran_out(error) and text.startswith("{") and not text.endswith("}"):
                raise MalformedRowError("the row is not valid JSON, as it is cut short") from None
            if error.pos == 0:
                raise MalformedRowError(f"{text[:20]!r} starts no JSON row") from None
            where = f"line {line + error.lineno - 1}" if error.lineno > 1 else "the row"
            raise MalformedRowError(
                f"the row is not valid JSON ({error.msg.removesuffix(' at')} at character "
                f"{error.colno} of {where})"
            ) from None
        except ValueError:
            raise MalformedRowError("a number has thousands of digits") from None
        if not isinstance(value, dict):
            raise MalformedRowError(
                f'a row must be an object such as {{"value": 1}}, as pandas writes with `orient` '
                f'"records", but this is {KINDS[type(value)]}'
            )
        found.append(value)
        position = space.end() if (space := _SPACE.match(text, position)) else position
    return found


def check_range(value: float, path: str) -> float:
    if isinstance(value, Real) and math.isinf(value) and "inf" not in value.text.lower():
        raise MalformedRowError(
            f"the key {path!r} has {value.text[:40]}, too large for a float ({AS_TEXT})"
        )
    return value


def check_text(text: str, path: str) -> str:
    if _SURROGATE.search(text):
        raise MalformedRowError(
            f"the key {path!r} has half of a surrogate pair, which is no character"
        )
    return text


def ran_out(error: json.JSONDecodeError) -> bool:
    """Whether parsing failed only because the text ended too soon."""
    return error.msg.startswith("Unterminated") or bool(_LAST_WORD.fullmatch(error.doc, error.pos))
