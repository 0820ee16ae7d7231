"""The table of a prepared dataset, in which any row is as near as any other."""

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.sequence import EpochOrder
from batchwire_service.cache.rows import CachedRows
from batchwire_service.core.budget import Budget
from batchwire_service.tables import base
from batchwire_service.tables.base import (
    Check,
    Fingerprint,
    Locate,
    Masks,
    Projection,
    Sampling,
    Table,
)
from batchwire_service.tables.sampled import SampledTable


class CachedTable(Table):
    """Cached rows under a global shuffle: all of them, or those whose numbers are in `kept`."""

    stored: CachedRows

    def __init__(self, stored: CachedRows, kept: Array | None = None) -> None:
        self.stored, self.schema = stored, stored.schema
        self.rows = stored.rows if kept is None else len(kept)
        self.fingerprint = Fingerprint(stored.fingerprint)
        self._kept = kept

    def subset(self, masks: Masks, budget: Budget) -> Table:
        return CachedTable(self.stored, kept_rows(masks, self.stored.rows, budget))

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        rows = kept_rows(masks, self.stored.rows, budget)
        if not len(rows):
            return CachedTable(self.stored, rows)
        draws = sampling.draws(self.stored, rows, budget, check)
        return SampledTable(self.stored, len(rows), draws)

    def over(self, stored: CachedRows, content: str) -> Table:
        table = CachedTable(stored)
        table.fingerprint = Fingerprint(content)
        return table

    def order(self, asked: pb.Order, columns: Projection, check: Check) -> Locate:
        def lengths(indices: Indices) -> Indices:
            return self.stored.lengths(asked.group_by, self._rows_at(indices))

        if asked.group_by:
            base.check_grouping(self.schema, asked.group_by)
        order = EpochOrder(self.rows, asked, lengths if asked.group_by else None, check)
        return lambda positions: [(self._rows_at(order(positions)), columns)]

    def _rows_at(self, indices: Indices) -> Indices:
        return indices if self._kept is None else self._kept[indices].astype(np.int64)


def kept_rows(masks: Masks, total: int, budget: Budget) -> Array:
    """The numbers of the kept rows. Until they are counted, each row takes only a bit."""
    packed, count = [], 0
    for start, kept in masks:
        packed.append((start, np.packbits(kept)))
        count += int(np.count_nonzero(kept))
    listed = budget.array(count, np.uint32 if total <= 2**32 else np.int64, base.SELECTION)
    at = 0
    for start, bits in packed:
        rows = np.flatnonzero(np.unpackbits(bits)) + start
        listed[at : at + len(rows)] = rows
        at += len(rows)
    return listed
