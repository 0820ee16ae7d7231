"""A streamed dataset, from which rows are gathered through the cache of windows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.windowed import Windows
from batchwire_service.cache import layout
from batchwire_service.cache.columns import byte_views
from batchwire_service.cache.rows import CachedColumns
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import Check, Gather, Projection, StoredRows
from batchwire_service.tables.windowed.cache import Window, WindowCache, WindowContent, WindowKey
from batchwire_service.tables.windowed.groups import RowGroups
from batchwire_service.tables.windowed.writer import WindowWriter

# The next window is begun once this share of one is served, so that `batch_at` reads only its own.
_READ_AHEAD_FROM = 1 / 32

# For each column of files that a stage decodes, what gives the length that one will have.
Measures = Mapping[str, Callable[[memoryview], int]]


class StreamedRows(StoredRows):
    """The rows of Parquet files, of which only some windows are in the cache at any time."""

    skipped = 0

    def __init__(
        self,
        groups: RowGroups,
        notes: dict[str, Any],
        measures: Measures,
        windows: WindowCache,
        budget: Budget,
    ) -> None:
        self.groups = groups
        self.windows = windows
        self.schema = groups.schema
        self.rows = int(groups.starts[-1])
        self.notes = notes
        self.measures = measures
        self._budget = budget

    @property
    def cache_bytes(self) -> int:
        return self.windows.bytes_of(self)

    def is_intact(self) -> bool:
        """Always true: each window is checked on its own, and filled again if need be."""
        return True

    def origins(self, rows: Indices) -> pa.Array:
        return self.groups.file_starts.origins(rows)

    def summary(self, name: str, rows: int) -> str:
        return f"Streaming {name!r}: {rows:,} rows in {len(self.groups.weights):,} row groups."

    def key(self, groups: Indices, names: Sequence[str]) -> WindowKey:
        return WindowKey(self, groups.astype(np.int64).tobytes(), frozenset(names))

    def fill(self, window: Window, windows: WindowCache) -> WindowContent:
        groups, starts = window.key.groups, self.groups.starts
        share = sum(map(self.groups.row_bytes.__getitem__, window.key.columns))
        rows = int((starts[groups + 1] - starts[groups]).sum())
        # Only a guess, so it must not be what makes a window too large.
        windows.reserve(window, int(min(share * rows, self.groups.weights[groups].sum())))
        return WindowWriter(self.groups, window, windows, self._budget).run()

    def project(self, names: Sequence[str]) -> Projection:
        return _StreamedColumns(self, names)

    def scan(self, names: Sequence[str]) -> Iterator[tuple[int, int, Gather]]:
        plan = Windows(self.groups.weights, self.groups.starts, self.groups.window_bytes, None)
        for window in range(len(plan)):
            start, stop = plan.starts[window : window + 2].tolist()
            key = self.key(plan.groups(window), names)
            yield start, stop, WindowGather(self, key, tuple(names))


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
    check: Check = lambda: None

    def sizes(self, rows: Indices) -> Indices | int:
        with self.table.windows.pinned(self.key, self.check) as (_, content):
            projection = content.projection(self.names)
            return projection.sizes(content.local(rows) if projection.varies else rows)

    def prefetch(self, rows: Indices) -> None:
        with self.table.windows.pinned(self.key, self.check) as (_, content):
            content.projection(self.names).prefetch(content.local(rows))

    def lengths(self, column: str, rows: Indices) -> Indices:
        with self.table.windows.pinned(self.key, self.check) as (_, content):
            if not (measure := self.table.measures.get(column)):
                return content.table.lengths(column, content.local(rows))
            (files,) = CachedColumns(content.table, [column], [column]).take(content.local(rows))
            lengths = np.zeros(len(rows), np.int64)
            for index, file in enumerate(byte_views(files)):
                self.check()
                lengths[index] = measure(file) if file else 0
            return lengths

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


class _StreamedColumns(Projection):
    """Streamed columns, for a sample. Each gather fills a window of just its row groups."""

    def __init__(self, table: StreamedRows, names: Sequence[str]) -> None:
        self.fields = [table.schema.field(name) for name in names]
        self.row_bytes = sum(table.groups.row_bytes[name] for name in names)
        self.dense_bytes = [layout.dense_bytes(f.type, stats_of(f)) for f in self.fields]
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

    def prefetch(self, rows: Indices) -> None:
        self._holding(rows).prefetch(rows)

    def _holding(self, rows: Indices) -> WindowGather:
        groups = np.unique(self._table.groups.starts.searchsorted(rows, "right") - 1)
        return WindowGather(self._table, self._table.key(groups, self._names), self._names)
