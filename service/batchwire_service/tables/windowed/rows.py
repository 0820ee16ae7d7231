"""A streamed dataset, from which rows are gathered through the cache of windows."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import layout
from batchwire_service.cache.files import ModificationCheck
from batchwire_service.cache.rows import Gather
from batchwire_service.core.budget import Budget
from batchwire_service.order.windows import Plans
from batchwire_service.tables.windowed.bitmap import Bitmap
from batchwire_service.tables.windowed.cache import Window, WindowCache, WindowContent, WindowKey
from batchwire_service.tables.windowed.groups import MergedSchema, RowGroups
from batchwire_service.tables.windowed.writer import WindowWriter

# The next window is begun once this share of one is served, so that `batch_at` reads only its own.
_READ_AHEAD_FROM = 1 / 32


class StreamedRows:
    """Has what the rest of the server asks of a prepared `Table`."""

    skipped = 0
    # Each window has a seal of its own.
    seal = ModificationCheck([])

    def __init__(
        self,
        groups: RowGroups,
        columns: MergedSchema,
        notes: dict[str, Any],
        windows: WindowCache,
        budget: Budget,
    ) -> None:
        self.groups = groups
        self.windows = windows
        self.schema = groups.schema
        self.fingerprint = groups.fingerprint
        self.rows = int(groups.starts[-1])
        self.notes = notes
        self.row_bytes = columns.row_bytes
        self._budget = budget
        self._window_bytes = int(columns.settings.window)
        self._all = Plans(groups.weights, groups.starts, self._window_bytes)
        self._selected: weakref.WeakKeyDictionary[Bitmap, Plans] = weakref.WeakKeyDictionary()

    @property
    def cache_bytes(self) -> int:
        return self.windows.bytes_of(self)

    def plans(self, kept: Bitmap | None) -> Plans:
        if kept is not None and kept not in self._selected:
            firsts = kept.searchsorted(self.groups.starts)
            self._selected[kept] = Plans(self.groups.weights, firsts, self._window_bytes)
        return self._all if kept is None else self._selected[kept]

    def key(self, groups: Indices, names: Sequence[str]) -> WindowKey:
        return WindowKey(self, groups.astype(np.int64).tobytes(), frozenset(names))

    def fill(self, window: Window, windows: WindowCache) -> WindowContent:
        groups, starts = window.key.groups, self.groups.starts
        share = sum(map(self.row_bytes.__getitem__, window.key.columns))
        rows = int((starts[groups + 1] - starts[groups]).sum())
        # Only a guess, so it must not be what makes a window too large.
        windows.reserve(window, int(min(share * rows, self.groups.weights[groups].sum())))
        return WindowWriter(self.groups, window, windows, self._budget).run()

    def select(self, names: Sequence[str]) -> "StreamedColumns":
        return StreamedColumns(self, names)

    def in_order(self, names: Sequence[str]) -> Iterator[tuple[int, int, Gather]]:
        plan = self._all.of(None)
        for window in range(len(plan)):
            start, stop = plan.starts[window : window + 2].tolist()
            yield (
                start,
                stop,
                WindowGather(self, self.key(plan.groups(window), names), tuple(names)),
            )


@dataclass(frozen=True)
class WindowGather:
    """Gathers from one window. It holds no part of it, and has it filled again if it is evicted.

    Attributes:
        selected: How many of its rows are to be served before those of `following`.
    """

    table: StreamedRows
    key: WindowKey
    names: tuple[str, ...]
    following: WindowKey | None = None
    selected: int = 0
    check: Callable[[], None] = lambda: None

    def sizes(self, rows: Indices) -> Indices | int:
        with self.table.windows.pinned(self.key, self.check) as (_, content):
            projection = content.projection(self.names)
            return projection.sizes(content.local(rows) if projection.varies else rows)

    def request(self, rows: Indices) -> None:
        with self.table.windows.pinned(self.key, self.check) as (_, content):
            content.projection(self.names).request(content.local(rows))

    def lengths(self, column: str, rows: Indices) -> Indices:
        with self.table.windows.pinned(self.key, self.check) as (_, content):
            offsets, local = content.table.spans(column)[0], content.local(rows)
            return offsets[local + 1] - offsets[local]

    def take(self, rows: Indices) -> list[pa.Array]:
        with self.table.windows.pinned(self.key, self.check) as (window, content):
            self._count(window, len(rows))
            return content.projection(self.names).take(content.local(rows))

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        with self.table.windows.pinned(self.key, self.check) as (window, content):
            self._count(window, len(rows))
            content.projection(self.names).take_into(content.local(rows), targets)

    def _count(self, window: Window, rows: int) -> None:
        window.served_rows += rows
        if self.following and window.served_rows >= _READ_AHEAD_FROM * self.selected:
            self.table.windows.read_ahead(self.following)


class StreamedColumns:
    """Some of a streamed table's columns. By itself it suits only a few rows, such as a sample."""

    def __init__(self, table: StreamedRows, names: Sequence[str]) -> None:
        self.rows = table.rows
        self.fields = [table.schema.field(name) for name in names]
        self.row_bytes = sum(table.row_bytes[name] for name in names)
        dense = [_dense_bytes(field.type, stats_of(field)) for field in self.fields]
        self.dense_bytes = dense if all(dense) else None
        self._table = table
        self._names = tuple(names)

    def sizes(self, rows: Indices) -> Indices | int:
        return self._holding(rows).sizes(rows)

    def take(self, rows: Indices) -> list[pa.Array]:
        if not len(rows):
            return [pa.nulls(0, field.type) for field in self.fields]
        return self._holding(rows).take(rows)

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        self._holding(rows).take_into(rows, targets)

    def request(self, rows: Indices) -> None:
        self._holding(rows).request(rows)

    def _holding(self, rows: Indices) -> WindowGather:
        groups = np.unique(self._table.groups.starts.searchsorted(rows, "right") - 1)
        return WindowGather(self._table, self._table.key(groups, self._names), self._names)


def _dense_bytes(kind: pa.DataType, stats: ColumnStats) -> int:
    """The bytes of each value if every window will hold this column densely, else 0."""
    kind = nesting.plain_type(kind)
    if stats.nulls or pa.types.is_boolean(kind):
        return 0
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * _dense_bytes(kind.value_type, stats.children[0])
    return layout.width(kind) or 0
