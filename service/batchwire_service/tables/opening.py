"""Choosing the kind of table that a dataset's settings ask for."""

import threading
from collections.abc import Callable, Mapping

from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.cache.rows import CachedRows
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.shard import Shard
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.discovery import LeftOut, Recognised, discover
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.prepare import Progress, prepare, recover
from batchwire_service.ingest.shards import division
from batchwire_service.tables.base import Check, Table
from batchwire_service.tables.cached import CachedTable
from batchwire_service.tables.packed.table import PackedTable
from batchwire_service.tables.source import SourceTable
from batchwire_service.tables.windowed.cache import WindowCache
from batchwire_service.tables.windowed.opening import open_streamed
from batchwire_service.user_code.source import PythonSource

_NO_STREAM = (
    'A shard prepares its files, and mode = "stream" keeps none. Leave out `mode` and give the '
    "shards the disk between them, or leave out --shard."
)


class TableFactory:
    """Opens a server's tables, which share its cache and its memory.

    Args:
        measure: Gives the length of a Python source, which only a worker can.
        cache_source: Gives the rows of a source that has `source_cache`.

    Attributes:
        recognised: What was made of each dataset's files, when it was last opened.
        versions: On a shard, what `division.seen_versions` gave for each dataset then.
    """

    def __init__(
        self,
        store: CacheStore,
        budget: Budget,
        stopping: threading.Event,
        measure: Callable[[PythonSource, Check], int],
        cache_source: Callable[[DatasetSettings, Progress], dict[str, CachedRows]],
        shard: Shard | None,
    ) -> None:
        self._shard = shard
        self._measure, self._cache_source = measure, cache_source
        self._store = store
        self._budget = budget
        self._stopping = stopping
        self._windows = WindowCache(store, stopping)
        self.recognised: dict[str, Recognised] = {}
        self.versions: dict[str, pb.Shard] = {}

    def open(self, name: str, settings: DatasetSettings, progress: Progress) -> Mapping[str, Table]:
        """The table of each split, by the name under which it is served.

        A dataset is opened again when its cache has been written to, perhaps to no effect.
        """

        def served(split: str) -> str:
            return f"{name}/{split}" if split else name

        def find() -> DatasetFiles:
            found = discover(settings, self._stopping)
            self.recognised[name] = Recognised.of(found, settings.path)
            if self._shard:
                self.versions[name] = division.seen_versions(found, self._shard, settings.location)
            return found

        if self._shard and settings.mode == "stream":
            raise DataError(_NO_STREAM)
        if settings.source and not settings.source_cache:
            length = self._measure(
                PythonSource(settings.source, settings.source_args), lambda: progress(0)
            )
            self.recognised[name] = Recognised("a Python source", None, [], 0, [])
            return {name: SourceTable(settings.source, length)}
        if settings.mode == "stream":
            tables = open_streamed(find(), settings, self._windows, self._budget, progress)
            return {served(split): table for split, table in tables.items()}
        store, shard = self._store, self._shard
        splits: dict[str, CachedRows] | None = None
        if settings.source:
            splits = self._cache_source(settings, progress)
            found = Recognised("a cached Python source", None, [], 0, [])
            warnings = splits[""].notes["warnings"]
            self.recognised[name] = found.with_warnings(warnings, settings.source)
        elif name in self.recognised:
            splits = recover(settings, store, progress, shard)
        if not splits:
            splits = prepare(find(), settings, store, progress, self._stopping, shard)
            notes = next(iter(splits.values())).notes
            found = self.recognised[name].with_unlisted(LeftOut(*notes["left_out"]), settings.path)
            self.recognised[name] = found.with_warnings(notes["warnings"], settings.path)

        def table(name: str, rows: CachedRows) -> Table:
            if not settings.pack:
                return CachedTable(rows)
            return PackedTable(name, rows, settings.pack, None, self._budget, lambda: progress(1))

        return {served(split): table(served(split), rows) for split, rows in splits.items()}
