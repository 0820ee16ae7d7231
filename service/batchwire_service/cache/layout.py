"""How a cached table lies on disk, which its writer and its reader agree on.

Each node of a column's type has a name ("3" is the fourth column, "3.0" its first child) and up to
three files:

    NAME.values    fixed-width values with nulls zeroed (a bool is a byte), or the bytes of strings
    NAME.offsets   int64 bounds of each string or list, in bytes if its items have a fixed width
                   (a fixed-size list needs none)
    NAME.valid     a byte for each value, only if some value is null

A column that a stage decodes may also have `NAME.lengths`, the int64 length of each decoded row.

If rows are not simply their files' records in turn, `jumps` has what `origins` needs: int64 pairs
of a row's place and its record's number, by rising place.

Narrow top-level columns have no values file. They lie side by side, row by row, in `group-N`, so
that a shuffled row costs one cache miss and not one for each column.
"""

import base64
from typing import Literal

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array, Indices

# Selecting one column still reads its whole group.
_MAX_IN_GROUP = 64


def schema_text(schema: pa.Schema) -> str:
    """Encodes a schema for JSON."""
    return base64.b64encode(schema.serialize()).decode()


def schema_in(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def width(kind: pa.DataType) -> int | None:
    """The bytes of one stored value, if that is fixed and the type has no children."""
    kind = nesting.plain_type(kind)
    if pa.types.is_boolean(kind):
        return 1
    if kind.num_fields or pa.types.is_struct(kind) or pa.types.is_null(kind):
        return None
    return None if nesting.is_text(kind) or nesting.is_bytes(kind) else kind.byte_width or None


def raw_values(array: pa.Array) -> Array:
    """The values of an array whose type has a `width`, as they are stored."""
    is_bool = pa.types.is_boolean(array.type)
    return nesting.values(array, np.dtype("?" if is_bool else f"V{array.type.byte_width}"))


def raw_bytes(array: pa.Array) -> tuple[Indices, Array]:
    """The bounds, from 0, and the joined bytes of some strings. There must be at least one."""
    _, offsets, data = (array := array.cast(pa.large_binary())).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return bounds - bounds[0], np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def dense_bytes(kind: pa.DataType, stats: ColumnStats) -> int:
    """The bytes of each value of a dense column, or 0 for any other.

    A column is dense if any two Arrow arrays of one length differ only in their last buffer: its
    values have a fixed width or are lists of such, all of one length, and none is null or a bit.
    """
    kind = nesting.plain_type(kind)
    if stats.nulls or pa.types.is_boolean(kind):
        return 0
    if nesting.is_list(kind):
        return (stats.length or 0) * dense_bytes(kind.field(0).type, stats.children[0])
    return width(kind) or 0


def groups(schema: pa.Schema) -> list[tuple[int, list[int]]]:
    """The groups of narrow columns: the width of each one's values, and its columns' indices."""
    found = []
    for size in (1, 2, 4, 8):
        members = [index for index, field in enumerate(schema) if width(field.type) == size]
        for start in range(0, len(members), _MAX_IN_GROUP):
            found.append((size, members[start : start + _MAX_IN_GROUP]))
    return found


def family(kind: pa.DataType) -> Literal["null", "struct", "list", "fixed", "bytes"]:
    """Which of the ways of storing values a type takes."""
    kind = nesting.plain_type(kind)
    if pa.types.is_null(kind):
        return "null"
    if pa.types.is_struct(kind):
        return "struct"
    return "list" if nesting.is_list(kind) else "fixed" if width(kind) else "bytes"
