"""`Observed`: which nulls and list lengths some rows have, from which column stats follow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of

# The name of a list's items among its members.
ITEMS = ""


class Observed(NamedTuple):
    """What a table, a column or a member of one holds. It names no type, as a merge may change it.

    Attributes:
        has_nulls: Other than those under a null struct or a null fixed-size list.
        lengths: Some lengths of its lists: at least two, unless they all have one.
        members: A table's columns, a struct's fields or a list's `ITEMS`.
    """

    has_values: bool
    has_nulls: bool
    lengths: list[int]
    members: dict[str, "Observed"]

    def member(self, name: str) -> "Observed":
        """What was seen of a nested field. A field that these rows lack counts as all null."""
        return self.members.get(name) or Observed(False, self.has_values, [], {})


def joined(seen: Sequence[Observed]) -> Observed:
    """What the rows of all of these hold together."""
    names = dict.fromkeys(name for each in seen for name in each.members)
    lengths = sorted({length for each in seen for length in each.lengths})
    return Observed(
        any(each.has_values for each in seen),
        any(each.has_nulls for each in seen),
        sorted({*lengths[:1], *lengths[-1:]}),
        {name: joined([each.member(name) for each in seen]) for name in names},
    )


def with_stats(schema: pa.Schema, table: Observed) -> pa.Schema:
    """Adds to what each field's metadata says already, such as its classes, the stats of rows."""
    return pa.schema(_stats(f.type, table.member(f.name), stats_of(f)).attach(f) for f in schema)


def _stats(
    kind: pa.DataType, seen: Observed, hint: ColumnStats, under_nulls: bool = False
) -> ColumnStats:
    kind, nulls = nesting.plain_type(kind), under_nulls or seen.has_nulls
    is_struct, size = pa.types.is_struct(kind), getattr(kind, "list_size", None)
    children, inherited = [], replace(hint, classes=None, fill=None, member_of=None, pair=False)
    for index in range(kind.num_fields):
        field, inner = kind.field(index), hint.children[index] if hint.children else inherited
        member = seen.member(field.name if is_struct else ITEMS)
        children.append(_stats(field.type, member, inner, nulls and (is_struct or bool(size))))
    lengths = seen.lengths if size is None else [size]
    return ColumnStats(
        nulls=nulls,
        length=lengths[0] if len(lengths) == 1 else None,
        children=tuple(children),
        bfloat16=hint.bfloat16 and not children,
        classes=hint.classes,
        int64=hint.int64 and not children,
        complex=hint.complex,
        member_of=hint.member_of,
        fill=hint.fill,
        pair=hint.pair,
    )
