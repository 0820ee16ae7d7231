"""The table of a streamed dataset, and one stream's way through its windows."""

import weakref
from collections.abc import Callable, Iterator

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks, joined, keyed_runs
from batchwire_proto.order.windowed import GroupSizes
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
from batchwire_service.tables.windowed.rows import StreamedRows, WindowGather


class WindowedTable(Table):
    """Streamed rows, gathered from windows of row groups: all of them, or those in `kept`."""

    stored: StreamedRows
    groups: GroupSizes

    def __init__(self, stored: StreamedRows, kept: Bitmap | None = None) -> None:
        groups = stored.groups
        self.stored, self.schema, self.kept = stored, stored.schema, kept
        self.rows = stored.rows if kept is None else len(kept)
        self.fingerprint = Fingerprint(groups.fingerprint)
        firsts = groups.starts if kept is None else kept.searchsorted(groups.starts)
        self.groups = GroupSizes(groups.weights, firsts, groups.window_bytes)

    def subset(self, masks: Masks, budget: Budget) -> Table:
        return WindowedTable(self.stored, Bitmap(self.stored.rows, masks, budget))

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        raise OptionError(
            f"{sampling.option} needs every row at hand, but stream mode holds only a window of "
            "them, so the copies of a row would all come together. Serve the dataset with "
            'mode = "prepare", or draw from a Mixture of filtered datasets, by weight.'
        )

    def locator(self, order: pb.Order, columns: Projection, check: Check) -> Locate:
        return _WindowLocator(self, order, columns, check)

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        base.check_grouping(self.schema, order.group_by)
        locate = _WindowLocator(self, order, columns, check)
        return lambda picks: joined(
            [gather.lengths(order.group_by, rows) for rows, gather in locate(picks)]
        )

    def sample(self, count: int) -> Indices:
        return np.arange(count)


class _WindowLocator:
    """A `Locate` that cuts picks wherever their window changes, and leases the one it is in."""

    def __init__(
        self, table: WindowedTable, order: pb.Order, columns: Projection, check: Check
    ) -> None:
        self._table, self._order, self._check = table, order, check
        self._names = tuple(field.name for field in columns.fields)
        self._lease = table.stored.windows.lease()
        weakref.finalize(self, self._lease.end)

    def __call__(self, picks: Picks) -> Iterator[tuple[Indices, WindowGather]]:
        table, order = self._table, self._order
        for lap, indices in picks.by_lap():
            epoch = order.epoch + lap
            windows = table.groups.windows(order, epoch)
            rows = table.rows_at(order, Picks(indices))
            for window, some in keyed_runs(windows.holding(indices), rows):
                self._lease.keys = self._key(epoch, window), self._key(epoch, window + 1)
                (key, following), size = self._lease.keys, windows.size(window)
                gather = WindowGather(table.stored, key, self._names, following, size, self._check)
                yield some, gather

    def _key(self, epoch: int, window: int) -> WindowKey:
        """The key of a window. The one after an epoch's last is the next epoch's first."""
        table, order = self._table, self._order
        if window == len(table.groups.windows(order, epoch)):
            epoch, window = epoch + 1, 0
        groups = table.groups.windows(order, epoch).groups(window)
        return table.stored.key(groups, [*self._names, *filter(None, [order.group_by])])
