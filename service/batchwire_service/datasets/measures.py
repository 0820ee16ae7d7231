"""What a client must know of a shard's rows to put the whole dataset in order, as a table.

Grouping by length needs rows' lengths, and draws need their weights or classes. Each is served as
one column, so that it travels and fails over like any other.
"""

from collections.abc import Callable, Sequence
from typing import cast

import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache.rows import CachedRows
from batchwire_service.core.budget import Budget
from batchwire_service.datasets import sampling
from batchwire_service.tables.base import Check, Locate, Masks, Projection, Table

Measure = Callable[[Indices], pa.Array]


def measured(table: Table, selection: pb.Selection, budget: Budget) -> Table:
    """`table` with the measure that `selection` asks for in place of its one column."""
    kind, (name, *_) = selection.shard.measure, [*selection.columns, ""]
    if kind == "lengths":
        # This refuses what grouping would on one server.
        table.order(pb.Order(group_by=name, group_rows=1), table.project([]), lambda: None)
        stored = cast(CachedRows, table.stored)
        return _Measures(table, name, lambda rows: pa.array(stored.lengths(name, rows)))
    if kind not in ("weights", "balance") or not name:
        raise OptionError(f"This server has no measure {kind!r} of {name!r}. Upgrade the server.")
    rule = sampling.of(kind, name, table)
    # Likewise, with no row selected.
    table.sampled([], rule, budget, lambda: None)
    return _Measures(table, name, lambda rows: rule.values(table.stored, rows))


class _Measures(Table, Projection):
    def __init__(self, table: Table, name: str, measure: Measure) -> None:
        self._table, self._measure = table, measure
        self.rows, self.stored, self.fingerprint = table.rows, table.stored, table.fingerprint
        self.fields = [ColumnStats().attach(pa.field(name, measure(table.sample(0)).type))]
        self.schema, self.dense_bytes, self.row_bytes = pa.schema(self.fields), [0], 8
        self._sizes: Callable[[Indices], Indices | int] = lambda _: 8
        if self.fields[0].type not in (pa.int64(), pa.float64()):
            self._sizes = table.stored.project([name]).sizes

    def subset(self, masks: Masks, budget: Budget) -> Table:
        raise NotImplementedError("Rows are selected before they are measured.")

    def project(self, names: Sequence[str]) -> Projection:
        return self

    def order(self, asked: pb.Order, columns: Projection, check: Check) -> Locate:
        return self._table.order(asked, columns, check)

    def sizes(self, rows: Indices) -> Indices | int:
        return self._sizes(rows)

    def take(self, rows: Indices) -> list[pa.Array]:
        return [self._measure(rows)]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        raise NotImplementedError("No measure counts as dense.")

    def prefetch(self, rows: Indices) -> None:
        """They are small."""
