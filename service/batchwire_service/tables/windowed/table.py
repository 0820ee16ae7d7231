"""The table of a streamed dataset, and one stream's way through its windows."""

import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Indices
from batchwire_proto.order.sequence import EpochOrder, keyed_runs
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
from batchwire_service.tables.windowed.bitmap import Bitmap
from batchwire_service.tables.windowed.cache import WindowKey
from batchwire_service.tables.windowed.order import RangeMap, WindowPlan
from batchwire_service.tables.windowed.rows import StreamedRows, WindowGather

_PLANS_KEPT = 8


class WindowedTable(Table):
    """Streamed rows, shuffled within windows of row groups: all of them, or those in `kept`.

    Attributes:
        plan: Gives the windows of an epoch, and keeps the latest for other streams.
    """

    stored: StreamedRows

    def __init__(self, stored: StreamedRows, kept: Bitmap | None = None) -> None:
        groups = stored.groups
        self.stored, self.schema, self._kept = stored, stored.schema, kept
        self.rows = stored.rows if kept is None else len(kept)
        self.fingerprint = Fingerprint(groups.fingerprint)
        firsts = groups.starts if kept is None else kept.searchsorted(groups.starts)
        plan = functools.partial(WindowPlan, groups.weights, firsts, groups.window_bytes)
        self.plan = functools.lru_cache(_PLANS_KEPT)(plan)

    def subset(self, masks: Masks, budget: Budget) -> Table:
        return WindowedTable(self.stored, Bitmap(self.stored.rows, masks, budget))

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        raise OptionError(
            f"{sampling.option} needs every row at hand, but stream mode holds only a window of "
            "them, so the copies of a row would all come together. Serve the dataset with "
            'mode = "prepare", or draw from a Mixture of filtered datasets, by weight.'
        )

    def order(self, asked: pb.Order, columns: Projection, check: Check) -> Locate:
        if asked.group_by:
            base.check_grouping(self.schema, asked.group_by)
        return _WindowOrder(self, tuple(field.name for field in columns.fields), asked, check)

    def sample(self, count: int) -> Indices:
        return np.arange(count)

    def rows_at(self, indices: Indices) -> Indices:
        return indices if self._kept is None else self._kept[indices]


class _Visit(NamedTuple):
    place: tuple[int, int]
    first: int
    within: EpochOrder
    indices: RangeMap
    gather: WindowGather


class _WindowOrder:
    """A `Locate` that cuts positions wherever the window changes, and leases the one it is in."""

    def __init__(
        self, table: WindowedTable, names: tuple[str, ...], asked: pb.Order, check: Check
    ) -> None:
        self._table = table
        self._names = names
        self._asked = asked
        self._check = check
        self._visit: _Visit | None = None
        self._lease = table.stored.windows.lease()
        weakref.finalize(self, self._lease.end)

    def __call__(self, positions: Indices) -> Iterator[tuple[Indices, WindowGather]]:
        laps, positions = np.divmod(positions, self._table.rows)
        for lap, in_lap in keyed_runs(laps, positions):
            epoch = self._asked.epoch + lap
            windows = self._plan(epoch).starts.searchsorted(in_lap, "right") - 1
            for window, some in keyed_runs(windows, in_lap):
                visit = self._enter(epoch, window)
                indices = visit.indices(visit.within(some - visit.first))
                yield self._table.rows_at(indices), visit.gather

    def _plan(self, epoch: int) -> WindowPlan:
        return self._table.plan((self._asked.seed, epoch % 2**64) if self._asked.shuffle else None)

    def _key(self, epoch: int, window: int) -> WindowKey:
        """The key of a window. The one after an epoch's last is the next epoch's first."""
        plan = self._plan(epoch)
        groups = plan.groups(window) if window < len(plan) else self._plan(epoch + 1).groups(0)
        return self._table.stored.key(groups, [*self._names, *filter(None, [self._asked.group_by])])

    def _enter(self, epoch: int, window: int) -> _Visit:
        if self._visit is None or self._visit.place != (epoch, window):
            table, plan, column = self._table, self._plan(epoch), self._asked.group_by
            key, following = self._key(epoch, window), self._key(epoch, window + 1)
            self._lease.keys = key, following
            first, end = plan.starts[window : window + 2].tolist()
            gather = WindowGather(
                table.stored, key, self._names, following, end - first, self._check
            )
            indices = plan.indices(window)

            def lengths(places: Indices) -> Indices:
                return gather.lengths(column, table.rows_at(indices(places)))

            inner = pb.Order()
            inner.CopyFrom(self._asked)
            inner.seed, inner.epoch, inner.run_on = plan.seed(window), 0, False
            within = EpochOrder(end - first, inner, lengths if column else None, self._check)
            self._visit = _Visit((epoch, window), first, within, indices, gather)
        return self._visit
