"""The table of a prepared dataset, in which any row is as near as any other."""

from collections.abc import Callable

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.picks import Picks, joined
from batchwire_service.cache.rows import CachedRows
from batchwire_service.core.budget import Budget
from batchwire_service.tables import base
from batchwire_service.tables.base import (
    Check,
    Fingerprint,
    Masks,
    Projection,
    Sampling,
    Table,
)


class CachedTable(Table):
    """Cached rows: all of them, or those whose numbers are in `kept`."""

    stored: CachedRows

    def __init__(
        self, stored: CachedRows, fingerprint: Fingerprint, kept: Array | None = None
    ) -> None:
        self.stored, self.schema = stored, stored.schema
        self.rows = stored.rows if kept is None else len(kept)
        self.fingerprint, self.kept = fingerprint, kept

    def subset(self, masks: Masks, budget: Budget) -> Table:
        kept = kept_rows(masks, self.stored.rows, budget)
        return CachedTable(self.stored, self.fingerprint, kept)

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        rows = kept_rows(masks, self.stored.rows, budget)
        if not len(rows):
            return CachedTable(self.stored, self.fingerprint, rows)
        draws = sampling.draws(self.stored, rows, budget, check)
        return SampledTable(self, len(rows), draws)

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        base.check_grouping(self.schema, order.group_by)
        return lambda picks: self.stored.lengths(order.group_by, self.rows_at(order, picks))


class SampledTable(CachedTable):
    """Cached rows, of which each epoch makes `rows` draws. An index names a draw."""

    repeats_rows = True

    def __init__(self, whole: CachedTable, rows: int, draws: Draws) -> None:
        super().__init__(whole.stored, whole.fingerprint)
        self.rows, self._draws = rows, draws

    def rows_at(self, order: pb.Order, picks: Picks) -> Indices:
        laps = picks.by_lap()
        return joined([self._draws(order.seed, order.epoch + lap, some) for lap, some in laps])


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
