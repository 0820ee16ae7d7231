"""What a trainer must know of the rows, served as a table of one column.

Grouping by length needs rows' lengths, draws on shards need their weights or classes, and
`Loader.origins` needs their files. As a column, each travels and fails over like any other.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting, origins
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.picks import Picks
from batchwire_service.core.budget import Budget
from batchwire_service.datasets import sampling
from batchwire_service.tables.base import Check, Locate, Masks, Projection, Table

Measure = Callable[[Indices], pa.Array]
Sizes = Callable[[Indices], Indices | int]

_SIZED_AT_ONCE = 256


def measured(table: Table, selection: pb.Selection, following: Projection, budget: Budget) -> Table:
    """`table` with the measure that `selection` asks for in place of its first column.

    Args:
        following: The columns that will be read next.
    """
    kind, (name, *_) = selection.shard.measure, [*selection.columns, ""]
    if kind == origins.MEASURE:
        return _MeasureTable(table, kind, table.origins, partial(_bytes_of_origins, table))
    if kind == "lengths":
        # This refuses a column that rows cannot be grouped by.
        table.lengths(pb.Order(group_by=name), following, lambda: None)
        return LengthTable(table, name, following)
    if kind not in ("weights", "balance") or not name:
        raise OptionError(f"This server has no measure {kind!r} of {name!r}. Upgrade the server.")
    rule = sampling.of(kind, name, table)
    # This refuses a table that cannot be drawn from. No row is selected.
    table.sampled([], rule, budget, lambda: None)
    return _MeasureTable(table, name, lambda rows: rule.values(table.stored, rows))


def _bytes_of_origins(table: Table, rows: Indices) -> Indices:
    """The size of each row's origins, of which a packed row may have thousands."""

    def sizes(start: int) -> Indices:
        counts, flat = nesting.unnest(table.origins(rows[start : start + _SIZED_AT_ONCE]))
        own = pc.binary_length(flat.field("file")).fill_null(0).to_numpy() + 16
        return np.diff(nesting.offsets_of(own)[nesting.offsets_of(counts)])

    return np.concatenate(list(map(sizes, range(0, len(rows), _SIZED_AT_ONCE))))


class _MeasureTable(Table, Projection):
    """The rows of a table, each as the one value that `measure` gives for its number."""

    def __init__(
        self, table: Table, name: str, measure: Measure, sizes: Sizes | None = None
    ) -> None:
        self._table, self._measure = table, measure
        self.rows, self.stored, self.fingerprint = table.rows, table.stored, table.fingerprint
        self.fields = [ColumnStats().attach(pa.field(name, measure(np.arange(0)).type))]
        self.schema, self.dense_bytes, self.row_bytes = pa.schema(self.fields), [0], 8
        self._sizes: Sizes = sizes or (lambda _: 8)
        if not sizes and self.fields[0].type not in (pa.int64(), pa.uint32(), pa.float64()):
            self._sizes = table.stored.project([name]).sizes

    def subset(self, masks: Masks, budget: Budget) -> Table:
        raise NotImplementedError("Rows are selected before they are measured.")

    def project(self, names: Sequence[str]) -> Projection:
        return self

    def rows_at(self, order: pb.Order, picks: Picks) -> Indices:
        return self._table.rows_at(order, picks)

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        raise OptionError("A measure cannot be grouped by length.")

    def sizes(self, rows: Indices) -> Indices | int:
        return self._sizes(rows)

    def take(self, rows: Indices) -> list[pa.Array]:
        return [self._measure(rows)]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        raise NotImplementedError("No measure counts as dense.")

    def prefetch(self, rows: Indices) -> None:
        """Does nothing, since a measure is small."""


class LengthTable(_MeasureTable):
    """Rows' lengths. Locating a row gives its length, which is then sent as `convert` makes it."""

    def __init__(
        self, table: Table, name: str, following: Projection, convert: Measure = pa.array
    ) -> None:
        super().__init__(table, name, convert)
        self._name, self._following = name, following

    def rows_at(self, order: pb.Order, picks: Picks) -> Indices:
        return self._lengths(order, lambda: None)(picks)

    def locator(self, order: pb.Order, columns: Projection, check: Check) -> Locate:
        lengths = self._lengths(order, check)
        return lambda picks: [(lengths(picks), self)]

    def _lengths(self, order: pb.Order, check: Check) -> Callable[[Picks], Indices]:
        order = copy.copy(order)
        order.group_by = self._name
        return self._table.lengths(order, self._following, check)
