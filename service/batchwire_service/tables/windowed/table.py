"""One stream's way through the windows: the row at each position, and where to gather it."""

import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.nesting import Indices
from batchwire_service.order.sequence import EpochOrder, keyed_runs
from batchwire_service.order.windows import RangeMap, WindowPlan
from batchwire_service.tables.windowed.bitmap import Bitmap
from batchwire_service.tables.windowed.cache import WindowKey
from batchwire_service.tables.windowed.rows import StreamedRows, WindowGather


class _Visit(NamedTuple):
    place: tuple[int, int]
    first: int
    within: EpochOrder
    indices: RangeMap
    gather: WindowGather


class Walk(EpochOrder):
    """`check` is called while it waits for a window, and may raise to give up."""

    def __init__(
        self,
        table: StreamedRows,
        kept: Bitmap | None,
        names: list[str],
        asked: pb.Order,
        check: Callable[[], None],
    ) -> None:
        super().__init__(table.rows if kept is None else len(kept), asked, None)
        self._table = table
        self._kept = kept
        self._plans = table.plans(kept)
        self._names = tuple(names)
        self._check = check
        self._visit: _Visit | None = None
        self._lease = table.windows.lease()
        weakref.finalize(self, self._lease.end)

    def __call__(self, positions: Indices) -> Indices:
        return np.concatenate([indices for indices, _ in self.pieces(positions)])

    def pieces(self, positions: Indices) -> Iterator[tuple[Indices, WindowGather]]:
        """The indices at these positions, cut wherever the window changes."""
        laps, positions = np.divmod(positions, self._size)
        for lap, in_lap in keyed_runs(laps, positions):
            epoch = self._asked.epoch + lap
            windows = self._plan(epoch).starts.searchsorted(in_lap, "right") - 1
            for window, some in keyed_runs(windows, in_lap):
                visit = self._enter(epoch, window)
                yield visit.indices(visit.within(some - visit.first)), visit.gather

    def _plan(self, epoch: int) -> WindowPlan:
        return self._plans.of((self._asked.seed, epoch % 2**64) if self._asked.shuffle else None)

    def _key(self, epoch: int, window: int) -> WindowKey:
        """The window after an epoch's last is the next epoch's first."""
        plan = self._plan(epoch)
        groups = plan.groups(window) if window < len(plan) else self._plan(epoch + 1).groups(0)
        return self._table.key(groups, [*self._names, *filter(None, [self._asked.group_by])])

    def _enter(self, epoch: int, window: int) -> _Visit:
        if self._visit is None or self._visit.place != (epoch, window):
            plan, kept, column = self._plan(epoch), self._kept, self._asked.group_by
            key, following = self._lease.keys = (
                self._key(epoch, window),
                self._key(epoch, window + 1),
            )
            first, end = plan.starts[window : window + 2].tolist()
            gather = WindowGather(
                self._table, key, self._names, following, end - first, self._check
            )
            indices = plan.indices(window)

            def lengths(places: Indices) -> Indices:
                found = indices(places)
                return gather.lengths(column, found if kept is None else kept[found])

            inner = pb.Order()
            inner.CopyFrom(self._asked)
            inner.seed, inner.epoch, inner.run_on = plan.seed(window), 0, False
            within = EpochOrder(end - first, inner, lengths if column else None)
            self._visit = _Visit((epoch, window), first, within, indices, gather)
        return self._visit
