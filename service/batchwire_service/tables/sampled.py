"""The table whose epochs draw some rows more often than others."""

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.nesting import Indices
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.sequence import EpochOrder
from batchwire_service.cache.rows import CachedRows
from batchwire_service.core.budget import Budget
from batchwire_service.tables import base
from batchwire_service.tables.base import Check, Fingerprint, Locate, Masks, Projection, Table


class SampledTable(Table):
    """Cached rows, of which each epoch makes `rows` draws, under a global shuffle."""

    stored: CachedRows
    repeats_rows = True

    def __init__(self, stored: CachedRows, rows: int, draws: Draws) -> None:
        self.stored, self.schema, self.rows = stored, stored.schema, rows
        self.fingerprint = Fingerprint(stored.fingerprint)
        self._draws = draws

    def subset(self, masks: Masks, budget: Budget) -> Table:
        raise NotImplementedError("Rows are selected before they are drawn.")

    def order(self, asked: pb.Order, columns: Projection, check: Check) -> Locate:
        def lengths(rows: Indices) -> Indices:
            return self.stored.lengths(asked.group_by, rows)

        if asked.group_by:
            base.check_grouping(self.schema, asked.group_by)
        grouping = lengths if asked.group_by else None
        order = EpochOrder(self.rows, asked, grouping, check, self._draws)
        return lambda positions: [(order(positions), columns)]
