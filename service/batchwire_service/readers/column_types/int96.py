"""Parquet's INT96 timestamps, which Spark, Hive and Impala write: nanoseconds and a Julian day.

pyarrow lets them overflow. In any unit but nanoseconds it also drops digits, and misreads the
negative times of day that some writers use before 1970. So they are read as their twelve bytes.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_proto import nesting
from batchwire_proto.nesting import Indices

# The nanoseconds in each unit. Milliseconds hold every Julian day.
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6}

_LAYOUT = np.dtype([("nanoseconds", "<i8"), ("day", "<i4")])
_DAY = 86_400 * 10**9
_EPOCH_DAY = 2_440_588
# Nanoseconds hold every time of a day that is this near to 1970.
_SAFE_DAYS = 2**63 // _DAY - 1

# The start of a SchemaElement in Thrift's compact form: type INT96, perhaps a length, and then the
# repetition and the tag of the name. It becomes FIXED_LEN_BYTE_ARRAY, of length 12.
_ELEMENT = re.compile(rb"\x15\x06(?:\x25|\x15[\x80-\xff]*[\x00-\x7f]\x15)([\x00\x02\x04]\x18)")
_AS_BYTES = b"\x15\x0e\x15\x18\x15\\1"


class OutOfRangeError(Exception):
    """A day lies outside the range of the timestamp's unit. The argument is that day."""


class TooPreciseError(Exception):
    """A time has more digits than the timestamp's unit holds. The argument is that time."""


def as_bytes(footer: pq.FileMetaData, tail: bytes) -> pq.FileMetaData:
    """Rewrites a footer so that INT96 columns are read as bytes, whose pages look the same.

    `tail` is enough of the file's end to hold the footer.
    """
    if " int96 " not in str(footer.schema):
        return footer
    before = _physical_types(footer)
    if not (count := before.count("INT96")):
        return footer
    # The schema comes first, so the first matches are its own.
    thrift = _ELEMENT.sub(_AS_BYTES, tail[-8 - int.from_bytes(tail[-8:-4], "little") : -8], count)
    file = b"PAR1" + thrift + len(thrift).to_bytes(4, "little") + b"PAR1"
    changed = pq.read_metadata(pa.BufferReader(file))
    if _physical_types(changed) != [k.replace("INT96", "FIXED_LEN_BYTE_ARRAY") for k in before]:
        raise pa.ArrowInvalid("its footer describes an INT96 column in an unknown way")
    return changed


def timestamps(array: pa.Array, kind: pa.TimestampType) -> pa.Array:
    """Converts INT96 values, read as twelve bytes each, to timestamps. Raises if any changes."""
    stored, valid = nesting.values(array, _LAYOUT), nesting.validity(array)
    days, nanoseconds = stored["day"].astype(np.int64) - _EPOCH_DAY, stored["nanoseconds"].copy()
    if valid is not None:
        days *= valid
        nanoseconds *= valid
    if kind.unit == "ns" and _within(days, _SAFE_DAYS) and _within(nanoseconds, _DAY):
        days *= _DAY
        values = np.add(days, nanoseconds, out=days)
    else:
        values = _checked(days, nanoseconds, kind.unit)
    return pa.array(values, mask=None if valid is None else ~valid).view(kind)


def _within(values: Indices, limit: int) -> bool:
    return bool(-limit <= values.min(initial=0) and values.max(initial=0) <= limit)


def _checked(days: Indices, nanoseconds: Indices, unit: str) -> Indices:
    carried, nanoseconds = np.divmod(nanoseconds, _DAY)
    julian, days = days + _EPOCH_DAY, days + carried
    ticks, rest = np.divmod(nanoseconds, UNITS[unit])
    per_day = _DAY // UNITS[unit]
    values: Indices = days * per_day + ticks
    fits = values // per_day == days
    if unit == "us":
        # Spark counts microseconds from Julian day 0, and lets that wrap near the year 290,000.
        # The sum above has wrapped back.
        fits |= (julian < 0) & (julian >= -(2**63) // per_day)
    if (stray := ~fits).any():
        raise OutOfRangeError(np.datetime64(int(days[stray][0]), "D"))
    if (stray := rest != 0).any():
        seconds, fraction = divmod(int(nanoseconds[stray][0]), 10**9)
        time = np.datetime64(int(days[stray][0]) * 86_400 + seconds, "s")
        raise TooPreciseError(f"{time}.{fraction:09}")
    return values


def _physical_types(footer: pq.FileMetaData) -> list[str]:
    return [footer.schema.column(index).physical_type for index in range(footer.num_columns)]
