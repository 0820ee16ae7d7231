"""Choosing the kind of table that a dataset's settings ask for."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.shard import Shard
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.discovery import Recognised, discover
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts.crew import Crew, Progress
from batchwire_service.ingest.parts.index import PartIndex
from batchwire_service.ingest.prepare import Preparer
from batchwire_service.storage import sources
from batchwire_service.tables.base import Check, Table
from batchwire_service.tables.holdings.base import Holding
from batchwire_service.tables.holdings.prepared import PreparedHolding
from batchwire_service.tables.holdings.shard import ShardHolding
from batchwire_service.tables.holdings.streamed import StreamedHolding
from batchwire_service.tables.source import SourceTable
from batchwire_service.tables.windowed.cache import WindowCache
from batchwire_service.tables.windowed.opening import open_streamed
from batchwire_service.user_code.source import PythonSource

_NO_STREAM = (
    'A shard prepares its files, and mode = "stream" keeps none. Leave out `mode` and give the '
    "shards the disk between them, or leave out --shard."
)


class OpenedSplit(NamedTuple):
    """One split of a dataset.

    Attributes:
        holding: None for a Python source, which has no files.
        place: Tells the split from any other, whatever its name and settings.
    """

    table: Table
    holding: Holding | None = None
    place: object = None


class TableFactory:
    """Opens a server's tables, which share its cache and its memory.

    Args:
        measure: Gives the length of a Python source, which only a worker can.
        cache_source: Prepares a source that has `source_cache`.

    Attributes:
        recognised: What was made of each dataset's files, when it was last opened.
    """

    def __init__(
        self,
        store: CacheStore,
        budget: Budget,
        crew: Crew,
        stopping: threading.Event,
        measure: Callable[[PythonSource, Check], int],
        cache_source: Callable[[DatasetSettings, Progress], tuple[Preparer, PartIndex]],
        shard: Shard | None,
    ) -> None:
        self._store, self._budget, self._crew, self._stopping = store, budget, crew, stopping
        self._measure, self._cache_source, self._shard = measure, cache_source, shard
        self._windows = WindowCache(store, stopping)
        self._preparers: dict[str, Preparer] = {}
        self.recognised: dict[str, Recognised] = {}

    def open(
        self, name: str, settings: DatasetSettings, progress: Progress
    ) -> Mapping[str, OpenedSplit]:
        """Opens a dataset, and gives each split by the name under which it is served.

        A dataset is opened again when its cache has been written to, perhaps to no effect.
        """

        def served(split: str) -> str:
            return f"{name}/{split}" if split else name

        if self._shard and settings.mode == "stream":
            raise DataError(_NO_STREAM)
        if settings.source and not settings.source_cache:
            source = PythonSource(settings.source, settings.source_args)
            length = self._measure(source, lambda: progress(0))
            self.recognised[name] = Recognised("a Python source")
            return {name: OpenedSplit(SourceTable(settings.source, length))}
        holdings: dict[str, Holding] = {}
        if settings.mode == "stream":
            found = self._find(name, settings)
            opener = partial(open_streamed, settings, self._windows, self._budget)
            for split, table in opener(found, progress).items():
                holdings[split] = StreamedHolding(found, split, table, opener)
        else:
            preparer, index = self._prepared(name, settings, progress)
            settings, kind = preparer.settings, ShardHolding if preparer.shard else PreparedHolding
            for split in index.splits:
                holdings[split] = kind(
                    served(split), split, preparer, index, self._budget, progress
                )
        where = sources.identity(settings.location)
        return {served(s): OpenedSplit(own.table, own, [where, s]) for s, own in holdings.items()}

    def _find(self, name: str, settings: DatasetSettings) -> DatasetFiles:
        found = discover(settings, self._stopping)
        self.recognised[name] = Recognised.of(found, settings.path)
        return found

    def _prepared(
        self, name: str, settings: DatasetSettings, progress: Progress
    ) -> tuple[Preparer, PartIndex]:
        # The files may be gone by the time that a dataset is opened again.
        preparer = self._preparers.get(name)
        if preparer and (index := preparer.cached(progress, is_suspect=True)):
            return preparer, index
        if settings.source:
            preparer, index = self._cache_source(settings, progress)
            self.recognised[name] = Recognised("a cached Python source")
        else:
            found = self._find(name, settings)
            preparer = Preparer(found, settings, self._store, self._shard, self._crew)
            index = preparer.prepare(progress)
        subject, unnamed = settings.source or settings.path, preparer.unnamed(index)
        recognised = self.recognised[name].with_left_out(unnamed, "that no row names", subject)
        self.recognised[name] = recognised.with_warnings(index.notes["warnings"], subject)
        self._preparers[name] = preparer
        return preparer, index
