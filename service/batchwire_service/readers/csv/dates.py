"""Dates and times in their usual spellings."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Flags = npt.NDArray[np.bool_]

_MONTHS = "january february march april may june july august september october november december"
_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], str(number), f"{number:02}")
} | {"sept": 9}
_TIME = (
    r"(?:(?:T|,? +)(?P<h>\d\d?):(?P<min>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<f>\d{1,9}))?)?"
    r" ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zh>\d\d):?(?P<zm>\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR_FIRST = r"(?P<y>\d{4})[-/.](?P<m>\d\d?|[a-z]{3})[-/.](?P<d>\d\d?)"
_NAMED = (
    _WEEKDAY + r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[-/ ](?P<m>[a-z]{3,9})[.,]?[-/ ](?P<y>\d{4})",
    _WEEKDAY + r"(?P<m>[a-z]{3,9})\.?[- ](?P<d>\d\d?)(?:st|nd|rd|th)?,?[- ](?P<y>\d{4})",
)
_DAY_FIRST = r"(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.](?P<y>\d{4})"
_MONTH_FIRST = r"(?P<m>\d\d?)[-/.](?P<d>\d\d?)[-/.](?P<y>\d{4})"
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?"
_ISO_ZONE = r"(?:Z|[+-]\d\d:\d\d)"

_FORMS = "|".join([_YEAR_FIRST, *_NAMED, _DAY_FIRST])
# For Python's `re`, which allows no group name twice.
PATTERN = f"(?:{_FORMS}){_TIME}".replace("(?P<", "(?:(?#").replace(">", ")")

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class ParsedDates(NamedTuple):
    """For each value: whether it is a date, its time in UTC, and if it states a time or zone."""

    valid: Flags
    seconds: npt.NDArray[np.int64]
    nanoseconds: npt.NDArray[np.int64]
    timed: Flags
    zoned: Flags

    def as_type(self, kind: pa.DataType) -> pa.Array:
        """The values as dates or timestamps, with a null for each that `kind` cannot hold."""
        if pa.types.is_date(kind):
            fits = self.valid & (self.seconds % 86400 == 0) & (self.nanoseconds == 0)
            days = (self.seconds // 86400).astype(np.int32)
            return pa.array(days, pa.date32(), mask=~fits).cast(kind)
        scale = _PER_SECOND[kind.unit]
        ticks, lost = np.divmod(self.nanoseconds, 10**9 // scale)
        fits = self.valid & (lost == 0) & (np.abs(self.seconds) < 2**63 // scale - 1)
        return pa.array(self.seconds * scale + ticks, kind, mask=~fits)


def iso_moments(text: pa.Array) -> ParsedDates | None:
    """Parses ISO 8601 timestamps quickly. Gives None unless all values are such."""
    for zone, kind in (("", pa.timestamp("us")), (_ISO_ZONE, pa.timestamp("us", "UTC"))):
        if pc.match_substring_regex(text, f"^{_ISO}{zone}$").true_count == len(text):
            try:
                ticks = text.cast(kind).cast(pa.int64()).to_numpy()
            except pa.ArrowInvalid:
                return None
            seconds, fraction = np.divmod(ticks, 10**6)
            every = np.ones(len(text), np.bool_)
            return ParsedDates(every, seconds, fraction * 1000, every, every & bool(zone))
    return None


def moments(text: pa.Array, day_first: bool) -> ParsedDates:
    """Parses dates and times in any of the known spellings."""
    if quick := iso_moments(text):
        return quick
    kinds: list[Any] = [np.bool_, np.int64, np.int64, np.bool_, np.bool_]
    found: list[Any] = [np.zeros(len(text), kind) for kind in kinds]
    for form in (_YEAR_FIRST, _DAY_FIRST if day_first else _MONTH_FIRST, *_NAMED):
        if found[0].sum() == len(text) - text.null_count:
            break
        parts = pc.extract_regex(text, f"(?i)^{form}{_TIME}$")
        matched = parts.is_valid().to_numpy(zero_copy_only=False)
        if matched.any():
            for whole, some in zip(found, _assemble(parts.drop_null()), strict=True):
                whole[matched] = some
    return ParsedDates(*found)


def _assemble(parts: pa.StructArray) -> ParsedDates:
    def number(digits: pa.Array) -> Any:
        return pc.utf8_lpad(digits, 1, "0").cast(pa.int64()).to_numpy()

    def says(name: str, word: str) -> Any:
        return pc.equal(pc.ascii_lower(parts.field(name)), word).to_numpy(zero_copy_only=False)

    year, day, hour, minute, second, zone_hours, zone_minutes = (
        number(parts.field(name)) for name in ("y", "d", "h", "min", "s", "zh", "zm")
    )
    spelling = pc.index_in(pc.ascii_lower(parts.field("m")), pa.array(list(_NUMBERS)))
    month = np.array([*_NUMBERS.values(), 0])[spelling.fill_null(-1).to_numpy()]
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    first, following = (
        (months + np.timedelta64(n, "M")).astype("datetime64[D]").astype(np.int64) for n in (0, 1)
    )
    halved = ~says("half", "")
    valid = (month > 0) & (day > 0) & (day <= following - first)
    valid &= (hour < np.where(halved, 13, 24)) & (minute < 60) & (second < 60)
    hour = np.where(halved, hour % 12 + 12 * says("half", "pm"), hour)
    offset = (zone_hours * 60 + zone_minutes) * np.where(says("sign", "-"), -60, 60)
    seconds = (first + day - 1) * 86400 + hour * 3600 + minute * 60 + second - offset
    fraction = number(pc.utf8_rpad(parts.field("f"), 9, "0"))
    return ParsedDates(valid, seconds, fraction, ~says("h", ""), ~says("zone", ""))
