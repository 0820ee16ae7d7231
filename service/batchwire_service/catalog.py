"""The datasets that a server was given, and how far each has got."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from batchwire_proto.errors import BatchwireError, OptionError, choices
from batchwire_service.cache.store import Store
from batchwire_service.cache.table import Table
from batchwire_service.errors import DataError, NotFoundError, NotReadyError
from batchwire_service.prepare import prepare
from batchwire_service.settings import DatasetSettings
from batchwire_service.sizes import human

log = logging.getLogger(__name__)

State = Literal["preparing", "ready", "failed"]


@dataclass
class Item:
    name: str
    settings: DatasetSettings
    progress: float = 0.0
    table: Table | None = None
    error: str | None = None

    @property
    def state(self) -> State:
        return "ready" if self.table else "failed" if self.error else "preparing"

    def require(self) -> Table:
        if self.error:
            raise DataError(self.error)
        if self.table is None:
            raise NotReadyError(f"Dataset {self.name!r} is being prepared ({self.progress:.0%}).")
        return self.table


class Catalog:
    def __init__(self, datasets: Mapping[str, DatasetSettings], store: Store) -> None:
        self.items = {name: Item(name, settings) for name, settings in datasets.items()}
        self.ticks = 0
        self.stopping = threading.Event()
        self._store = store

    def find(self, name: str) -> Item:
        if not name and len(self.items) == 1:
            return next(iter(self.items.values()))
        if not name:
            raise OptionError(
                f"The server has several datasets, so name one. {choices('', self.items)}"
            )
        if name not in self.items:
            raise NotFoundError(f"The server has no dataset {name!r}. {choices(name, self.items)}")
        return self.items[name]

    def failures(self) -> list[str]:
        return [item.error for item in self.items.values() if item.error]

    def prepare_all(self, watch: Callable[[Item], None]) -> None:
        """Prepare each dataset in turn. One that fails does not stop the others."""
        for item in list(self.items.values()):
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

    def _prepare(self, item: Item, watch: Callable[[Item], None]) -> None:
        def progress(fraction: float) -> None:
            if self.stopping.is_set():
                raise NotReadyError("The server is stopping.")
            item.progress = fraction
            self.ticks += 1
            watch(item)

        table = prepare(item.settings, self._store, progress)
        item.progress, item.table = 1.0, table
        verb = "Reused the cache of" if table.reused else "Prepared"
        log.info(
            "%s %r: %s rows, %s.", verb, item.name, f"{table.rows:,}", human(table.cache_bytes)
        )
