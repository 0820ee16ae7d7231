"""The datasets that a server was given, and how far each has got."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError, OptionError, choices
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import DataError, NotFoundError, NotReadyError, PreparingError
from batchwire_service.core.sizes import human
from batchwire_service.datasets.dataset import ServedDataset
from batchwire_service.datasets.selections import AnyTable, Selections
from batchwire_service.datasets.view import View
from batchwire_service.ingest.prepare import prepare
from batchwire_service.tables.windowed.cache import WindowCache
from batchwire_service.tables.windowed.opening import open_streamed
from batchwire_service.tables.windowed.rows import StreamedRows

log = logging.getLogger(__name__)

State = Literal["preparing", "ready", "failed"]


@dataclass
class CatalogEntry:
    """`root` is the name that was given to the dataset, of which this may be one split."""

    name: str
    root: str
    settings: DatasetSettings
    progress: float = 0.0
    source: ServedDataset | None = None
    error: str | None = None

    @property
    def state(self) -> State:
        return "ready" if self.source else "failed" if self.error else "preparing"

    def require(self) -> ServedDataset:
        if self.error:
            raise DataError(self.error)
        if self.source is None:
            raise PreparingError(self.name, self.progress)
        return self.source


class Catalog:
    def __init__(
        self, datasets: Mapping[str, DatasetSettings], store: CacheStore, budget: Budget
    ) -> None:
        self.items = {
            name: CatalogEntry(name, name, settings) for name, settings in datasets.items()
        }
        self.ticks = 0
        self.stopping = threading.Event()
        self.selections = Selections(budget, self.stopping)
        self._windows = WindowCache(store, self.stopping)
        self._store = store
        self._budget = budget
        self._changing = threading.Lock()

    def view(self, selection: pb.Selection, wait: float) -> View:
        """Raises `PreparingError` until the dataset is prepared and its rows are selected."""
        if self.stopping.is_set():
            raise NotReadyError("The server is stopping.")
        item = self.find(selection.dataset)
        if item.source and not item.source.table.seal.is_intact():
            item = self._rebuild(item)
        source = item.require()
        offsets = source.documents.offsets if source.documents else None
        job = self.selections.find(source.table, selection, offsets)
        try:
            return View(item.name, source, selection, job.result(wait) if job else None)
        except TimeoutError:
            raise PreparingError(item.name, job.progress if job else 0) from None

    def close(self) -> None:
        for item in self.items.values():
            if item.source:
                item.source.close()
        self._store.close()

    def find(self, name: str) -> CatalogEntry:
        """A dataset's own name finds its only split. A split is its dataset until that is ready."""
        items = self.items
        if name in items:
            return items[name]
        for item in items.values():
            if item.state != "ready" and name.startswith(f"{item.name}/"):
                return item
        within = [key for key in items if not name or key.startswith(f"{name}/")]
        if len(within) == 1:
            return items[within[0]]
        if within:
            whose = (
                f"Dataset {name!r} has several splits"
                if name
                else "The server has several datasets"
            )
            raise OptionError(f"{whose}, so name one. {choices('', within)}")
        raise NotFoundError(f"The server has no dataset {name!r}. {choices(name, items)}")

    def failures(self) -> list[str]:
        return [item.error for item in self.items.values() if item.error]

    def prepare_all(self, watch: Callable[[CatalogEntry], None]) -> None:
        """Prepare each dataset in turn. One that fails does not stop the others.

        Streamed ones come last, since their windows take the cache that the others leave.
        """
        for item in sorted(self.items.values(), key=lambda item: item.settings.mode == "stream"):
            self._try_preparing(item, watch)

    def _rebuild(self, damaged: CatalogEntry) -> CatalogEntry:
        fresh = CatalogEntry(damaged.root, damaged.root, damaged.settings)
        if self._replace(damaged, {fresh.name: fresh}):
            log.warning("The cache of %r was written to while it was served.", fresh.name)
            threading.Thread(target=self._try_preparing, args=(fresh, lambda _: None)).start()
        return fresh

    def _replace(self, item: CatalogEntry, new: dict[str, CatalogEntry]) -> bool:
        """Puts `new` in place of all of a dataset's items, unless another thread has done so."""
        with self._changing:
            if self.items.get(item.name) is not item:
                return False
            items: dict[str, CatalogEntry] = {}
            for old in self.items.values():
                items |= new if old.root == item.root else {old.name: old}
                if old.root == item.root and old.source:
                    old.source.close()
            # Replaced whole, since other threads are reading it.
            self.items = items
        return True

    def _try_preparing(self, item: CatalogEntry, watch: Callable[[CatalogEntry], None]) -> None:
        try:
            self._prepare(item, watch)
        except NotReadyError:
            return
        except BatchwireError as error:
            item.error = f"Dataset {item.name!r} cannot be served. {error}"
        except Exception as error:
            log.exception("Preparing %r failed unexpectedly.", item.name)
            item.error = f"Dataset {item.name!r} cannot be served. Unexpected {error!r}."
        pa.default_memory_pool().release_unused()
        watch(item)

    def _prepare(self, item: CatalogEntry, watch: Callable[[CatalogEntry], None]) -> None:
        def progress(fraction: float) -> None:
            if self.stopping.is_set():
                raise NotReadyError("The server is stopping.")
            item.progress = fraction
            self.ticks += 1
            watch(item)

        tables: Mapping[str, AnyTable]
        if item.settings.mode == "stream":
            tables = open_streamed(
                item.settings, self._store, self._windows, self._budget, progress
            )
        else:
            tables = prepare(item.settings, self._store, progress)
        ready = {}
        for split, table in tables.items():
            name = f"{item.name}/{split}" if split else item.name
            if split and name in self.items:
                raise DataError(f"Its split {name!r} has the name of another dataset. Rename one.")
            ready[name] = CatalogEntry(
                name,
                item.root,
                item.settings,
                1.0,
                source := ServedDataset(table, item.settings, self._budget),
            )
            _announce(name, source)
        self._replace(item, ready)
        item.progress, item.source = 1.0, source


def _announce(name: str, source: ServedDataset) -> None:
    table, rows = source.table, f"{source.rows:,} rows"
    if isinstance(table, StreamedRows):
        log.info("Streaming %r: %s in %s row groups.", name, rows, f"{len(table.groups.weights):,}")
    else:
        verb = "Reused the cache of" if table.reused else "Prepared"
        skipped = f", {table.skipped:,} skipped" if table.skipped else ""
        log.info("%s %r: %s%s, %s.", verb, name, rows, skipped, human(table.cache_bytes))
