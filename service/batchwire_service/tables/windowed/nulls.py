"""Working out which parts of a column may be null, from the footers' null counts alone.

A count does not say at which level of a nested column a null is, and it counts an empty list as a
null. Where that leaves doubt, or a writer gave no count, the column is taken to have nulls and gets
a mask.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_service.tables.windowed.footers import FileSchema


class NullTree(NamedTuple):
    """Whether a column, or a level within it, may be null in the files of one schema.

    Attributes:
        children: A struct's members by name, or the items of a list or map under the key 0.
    """

    nulls: bool
    children: dict[str | int, "NullTree"]


# Stands for a column or member that a file lacks.
ABSENT = NullTree(True, {})


def columns(form: FileSchema) -> dict[str, NullTree]:
    """The `NullTree` of each column in a schema."""
    leaves = iter(form.nulls)
    return {field.name: _node(field.type, leaves) for field in form.stored.schema}


def stats(kind: pa.DataType, nodes: Sequence[NullTree]) -> ColumnStats:
    """A column's stats, merged from its `NullTree` in each of the files' schemas."""
    kind = nesting.plain_type(kind)
    children = [
        stats(member, [node.children.get(name, ABSENT) for node in nodes])
        for name, member in _members(kind)
    ]
    nulls = pa.types.is_null(kind) or any(node.nulls for node in nodes)
    return ColumnStats(nulls, getattr(kind, "list_size", None), tuple(children))


def covers(promised: ColumnStats, found: ColumnStats) -> bool:
    """Whether the `promised` stats allow a null at every level where `found` has one."""
    return promised.nulls >= found.nulls and all(map(covers, promised.children, found.children))


def _node(kind: pa.DataType, leaves: Iterator[bool]) -> NullTree:
    """The `NullTree` of a type. Takes a flag from `leaves` for each of its Parquet leaves."""
    children = {name: _node(member, leaves) for name, member in _members(nesting.plain_type(kind))}
    # A null struct or list is a null in every leaf below it.
    return NullTree(all(c.nulls for c in children.values()) if children else next(leaves), children)


def _members(kind: pa.DataType) -> list[tuple[str | int, pa.DataType]]:
    if pa.types.is_map(kind):
        return [(0, pa.struct({"key": kind.key_type, "value": kind.item_type}))]
    if pa.types.is_struct(kind):
        return [(field.name, field.type) for field in kind]
    return [(0, kind.value_type)] if nesting.is_list(kind) else []
