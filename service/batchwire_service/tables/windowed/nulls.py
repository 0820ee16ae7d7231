"""Working out which parts of a column may be null, from the footers' null counts alone.

A count does not say at which level of a nested column a null is, and it counts an empty list as a
null. Where that leaves doubt, or a writer gave no count, the column is taken to have nulls and gets
a mask.
"""

from collections.abc import Iterator, Set

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats

# A column's name, and then a step for each level within it: a member's name, or 0 for list items.
Level = tuple[str | int, ...]


def leaves(kind: pa.DataType, level: Level) -> Iterator[Level]:
    """The innermost levels of a type, in the order in which Parquet stores them."""
    if not (members := _members(kind)):
        yield level
    for name, member in members:
        yield from leaves(member, (*level, name))


def stats(kind: pa.DataType, level: Level, filled: Set[Level]) -> ColumnStats:
    """The stats of a column or a part of one, given the levels at which no file has a null."""
    children = tuple(stats(member, (*level, name), filled) for name, member in _members(kind))
    kind = nesting.plain_type(kind)
    has_nulls = pa.types.is_null(kind) or level not in filled
    return ColumnStats(has_nulls, getattr(kind, "list_size", None), children)


def covers(promised: ColumnStats, found: ColumnStats) -> bool:
    """Whether the `promised` stats allow a null at every level where `found` has one."""
    return promised.nulls >= found.nulls and all(map(covers, promised.children, found.children))


def _members(kind: pa.DataType) -> list[tuple[str | int, pa.DataType]]:
    kind = nesting.plain_type(kind)
    if pa.types.is_map(kind):
        return [(0, pa.struct({"key": kind.key_type, "value": kind.item_type}))]
    if pa.types.is_struct(kind):
        return [(field.name, field.type) for field in kind]
    return [(0, kind.value_type)] if nesting.is_list(kind) else []
