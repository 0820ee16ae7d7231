"""What a column's text looks like, and its conversion to a type."""

import re
from enum import Enum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_service.readers.csv import dates
from batchwire_service.readers.strays import NULLS

SPACES = " \t\u00a0"
# float64 holds every integer up to here.
EXACT = 2**53

_LEAD, _WHOLE = r"[+-]?[1-9]\d{0,2}", r"[+-]?(?:0|[1-9]\d*)"
_EXPONENT = r"(?:[eE](?:-\d{1,3}|\+?(?:[0-2]?\d?\d|30[0-8])))"
_GAP = "[ '\u00a0\u202f\u2019]"
_SHORT = r"-?(?:0|[1-9]\d{0,14})|\+(?:0|[1-9]\d{0,5})"


def _decimal(mark: str, other: str) -> str:
    plain = rf"(?:{_WHOLE}{mark}\d*|[+-]?{mark}\d+){_EXPONENT}?"
    return rf"{plain}|{_LEAD}(?:(?:{other}|{_GAP})\d{{3}})+{mark}\d+"


class Pattern(Enum):
    """What a field's text looks like: the first expression that it matches, or a date or a word."""

    INTEGER = rf"{_SHORT}|{_LEAD}(?:{_GAP.replace(' ', '')}\d{{3}}){{1,4}}"
    POINT_EITHER = rf"{_LEAD}\.\d{{3}}"
    POINT_DECIMAL = _decimal(r"\.", ",")
    MISSING = "|".join(map(re.escape, NULLS))
    COMMA_EITHER = rf"{_LEAD},\d{{3}}"
    COMMA_DECIMAL = _decimal(",", r"\.")
    # An integer that float64 would round.
    LONG = r"-?[1-9]\d{15,18}"
    # Digits that a number would not keep: 00123, 0x1F, +4930123456, or beyond int64.
    CODE = r"[+-]?(?:\d+|0\d+[.,]\d*|0[xX][0-9a-fA-F]+)"
    REAL = rf"{_WHOLE}{_EXPONENT}|[+-]?(?i:inf|infinity)"
    BOOL = "(?i:true|false)"
    # 10.100.200.123 and 612 345 678 are numbers only among other numbers.
    ADDRESS = r"[1-9]\d{0,2}(?:\.[0-2]\d\d){3}"
    GROUPS = rf"{_LEAD}(?: \d{{3}}){{1,4}}"
    POINT_THOUSANDS = rf"{_LEAD}(?:\.\d{{3}}){{2,4}}"
    COMMA_THOUSANDS = rf"{_LEAD}(?:,\d{{3}}){{2,4}}"
    WORD, DATE, DAY_FIRST, MONTH_FIRST, EITHER_FIRST, TIME, ZONED_TIME, NANOSECONDS = range(8)


# What has been seen in a column, with an example of each.
Patterns = dict[Pattern, str]


class Notation(NamedTuple):
    """How a column's text becomes values."""

    type: pa.DataType
    decimal: str = "."
    day_first: bool = False


TEXT = Notation(pa.string())
TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())

_PATTERNS = {pattern: pattern.value for pattern in Pattern if isinstance(pattern.value, str)}
_STATED = [expression for key, expression in _PATTERNS.items() if key is not Pattern.MISSING]
_DATA = re.compile("|".join([*_STATED, dates.PATTERN]), re.IGNORECASE)
_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]


def is_data(cell: str) -> bool:
    """Whether a cell is a number, a truth value or a date."""
    return bool(_DATA.fullmatch(cell))


def trimmed(text: pa.Array, spaces: str = SPACES) -> pa.Array:
    """Removes the spaces around each value, and makes it null if nothing is left."""
    text = pc.utf8_trim(text, spaces)
    return only(text, pc.greater(pc.binary_length(text), 0))


def patterns(text: pa.Array) -> Patterns:
    """The patterns that occur in a column, each with an example."""
    found: Patterns = {}
    rest = pc.unique(_signed(trimmed(text))).drop_null()
    if len(rest) and dates.iso_moments(rest[:1]) and (iso := dates.iso_moments(rest)):
        return {Pattern.DATE: "", Pattern.ZONED_TIME if iso.zoned[0] else Pattern.TIME: ""}
    for pattern, expression in _PATTERNS.items():
        if not len(rest):
            return found
        matches = _matches(rest, expression)
        if matches.true_count:
            these, rest = rest.filter(matches), rest.filter(pc.invert(matches))
            if pattern is Pattern.LONG:
                found |= _long_patterns(these)
            else:
                found[pattern] = these[0].as_py()
    return found | _date_patterns(rest) if len(rest) else found


def convert(text: pa.Array, notation: Notation) -> pa.Array:
    """Converts text to a type that is not text. A value that cannot be read becomes null."""
    kind = notation.type
    if text.type != pa.string():
        return text if text.type == kind else text.cast(kind)
    if pa.types.is_null(kind):
        return pa.nulls(len(text))
    text = trimmed(text)
    if pa.types.is_boolean(kind):
        return pc.less(pc.index_in(pc.ascii_lower(text), pa.array(_TRUE + _FALSE)), len(_TRUE))
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        coded = text.dictionary_encode()
        return dates.moments(coded.dictionary, notation.day_first).as_type(kind).take(coded.indices)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return _numbers(_signed(text), kind, notation.decimal)
    return _cast_each(text, kind)


def failures(text: pa.Array, values: pa.Array) -> list[int]:
    """The rows in which `convert` made a null of `text` that does not mean null."""
    if not values.null_count or text.type != pa.string():
        return []
    missing = pc.is_in(pc.utf8_trim(text, SPACES), pa.array(["", *NULLS]))
    return list(pc.indices_nonzero(pc.and_not(values.is_null(), missing)).to_pylist())


def _numbers(text: pa.Array, kind: pa.DataType, decimal: str) -> pa.Array:
    mark, other = (r"\.", ",") if decimal == "." else (",", r"\.")
    gap = f"(?:{other}|{_GAP})"
    grouped = _matches(text, rf"{_LEAD}(?:{gap}\d{{3}})+(?:{mark}\d*)?")
    if grouped.true_count:
        text = pc.if_else(grouped, pc.replace_substring_regex(text, gap, ""), text)
    if pa.types.is_integer(kind):
        text = only(text, _matches(text, rf"[+-]?\d+(?:{mark}0*)?"))
        if pc.match_substring(text, decimal).true_count:
            text = pc.replace_substring_regex(text, f"{mark}0*$", "")
        return _cast_each(pc.ascii_ltrim(text, "+"), kind)
    infinite = _matches(text, "[+-]?(?i:inf|infinity)")
    finite = _matches(text, rf"[+-]?(?:\d+(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?")
    text = only(text, pc.or_(finite, infinite))
    values = pc.replace_substring(text, ",", ".").cast(pa.float64()).cast(kind)
    return only(values, pc.or_(infinite, pc.is_finite(values.cast(pa.float64()))))


def _cast_each(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts text, with a null for each value that Arrow refuses. Halving finds those values."""
    try:
        return text.cast(kind)
    except pa.ArrowInvalid:
        if len(text) == 1:
            return pa.nulls(1, kind)
        half = len(text) // 2
        return pa.concat_arrays([_cast_each(text[:half], kind), _cast_each(text[half:], kind)])


def _long_patterns(digits: pa.Array) -> Patterns:
    values = digits.cast(pa.decimal128(20, 0))
    found = {}
    for bound in pc.min_max(values).as_py().values():
        pattern = Pattern.LONG if -(2**63) <= bound < 2**63 else Pattern.CODE
        found[Pattern.INTEGER if abs(bound) <= EXACT else pattern] = str(bound)
    return found


def _date_patterns(text: pa.Array) -> Patterns:
    by_day = by_month = dates.moments(text, day_first=True)
    if pc.match_substring_regex(text, r"^\d\d?[-/.]\d").true_count:
        by_month = dates.moments(text, day_first=False)
    both, valid = by_day.valid & by_month.valid, by_day.valid | by_month.valid
    _, seconds, nanoseconds, timed, zoned = (
        np.where(by_day.valid, a, b) for a, b in zip(by_day, by_month, strict=True)
    )
    fine = nanoseconds % 1000 != 0
    flags = {
        Pattern.WORD: ~valid | fine & (np.abs(seconds) > 9 * 10**9),
        Pattern.DATE: valid,
        Pattern.DAY_FIRST: by_day.valid & ~both,
        Pattern.MONTH_FIRST: by_month.valid & ~both,
        Pattern.EITHER_FIRST: both & (by_day.seconds != by_month.seconds),
        Pattern.TIME: valid & timed & ~zoned,
        Pattern.ZONED_TIME: valid & zoned,
        Pattern.NANOSECONDS: valid & fine,
    }
    return {key: text[int(flag.argmax())].as_py() for key, flag in flags.items() if flag.any()}


def _signed(text: pa.Array) -> pa.Array:
    return pc.replace_substring(text, "\u2212", "-")


def _matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def only(values: pa.Array, keep: pa.Array) -> pa.Array:
    """Makes the values null where `keep` is false."""
    return pc.if_else(keep, values, pa.scalar(None, values.type)) if keep.false_count else values
