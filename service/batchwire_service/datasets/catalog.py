"""The datasets that a server was given, and how far each has got."""

import copy
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError, OptionError, choices
from batchwire_service.cache import mapping
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.config.shard import Shard
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import (
    CallError,
    DataError,
    NotFoundError,
    NotReadyError,
    PreparingError,
    StoppingError,
)
from batchwire_service.datasets import measures
from batchwire_service.datasets.dataset import STAGES, ServedDataset
from batchwire_service.datasets.history import SnapshotHistory
from batchwire_service.datasets.selections import SelectionCache, SelectionJob
from batchwire_service.datasets.served_lengths import SERVED_LENGTHS, LengthColumn
from batchwire_service.datasets.snapshots import ServedSnapshot, Snapshots
from batchwire_service.datasets.source_cache.opening import SourceCache
from batchwire_service.datasets.view import View, kept_view
from batchwire_service.ingest.discovery import Recognised
from batchwire_service.ingest.layouts import splits
from batchwire_service.ingest.parts.crew import Crew
from batchwire_service.ingest.parts.making import PartJob, PartMaker, Report
from batchwire_service.stages.workers import messages
from batchwire_service.stages.workers.pool import WorkerPool
from batchwire_service.stages.workers.process import CrashError
from batchwire_service.tables.base import Check, Table
from batchwire_service.tables.opening import TableFactory
from batchwire_service.user_code.source import PythonSource

log = logging.getLogger(__name__)

T = TypeVar("T")

State = Literal["preparing", "ready", "failed"]

_NOT_ALONE = "this shard's files cannot be served unless those of the others have more columns."


@dataclass
class CatalogEntry:
    """The state of one dataset, or of one of its splits.

    Attributes:
        root: The dataset's name. For a split, `name` adds the split's own to it.
        shard: This server's `--shard`. It is None for a Python source, which every shard has whole.
    """

    name: str
    root: str
    settings: DatasetSettings
    shard: Shard | None
    progress: float = 0.0
    dataset: ServedDataset | None = None
    error: str | None = None
    recognised: Recognised | None = None
    snapshots: Snapshots | None = None

    @property
    def part(self) -> pb.Shard | None:
        """The description of this shard's files for clients, or None if the server is no shard."""
        return self.snapshots.today.shard if self.snapshots else None

    def snapshot(self, selection: pb.Selection, wait: float) -> ServedSnapshot:
        """The snapshot that a selection means. A Python source has only one."""
        dataset = self.require()
        if self.snapshots:
            return self.snapshots.find(selection, wait)
        is_found = selection.snapshot == dataset.fingerprint
        return ServedSnapshot(dataset, lineage=pb.Lineage(is_found=is_found))

    @property
    def state(self) -> State:
        return "ready" if self.dataset else "failed" if self.error else "preparing"

    def require(self) -> ServedDataset:
        if self.error:
            raise DataError(self.error)
        if self.dataset is None:
            raise PreparingError(self.name, self.progress)
        return self.dataset


class Catalog:
    """A server's datasets by name, with the budget, workers and selections that they share."""

    def __init__(self, datasets: Mapping[str, DatasetSettings], settings: Settings) -> None:
        self.entries = {
            name: CatalogEntry(name, name, given, None if given.source else settings.part)
            for name, given in datasets.items()
        }
        self.ticks = 0
        self.stopping = threading.Event()
        self.selections = SelectionCache(self._tick)
        self.budget = Budget(settings.memory_for(datasets.values()), self._evict)
        self.workers = WorkerPool(self.budget)
        self._store = CacheStore(settings.cache_dir, settings.cache_limit)
        self.shard = shard = settings.part
        crew = Crew.within(self.budget.limit, self._in_workers)
        cached = SourceCache(self._store, self.workers, crew)
        self._tables = TableFactory(
            self._store, self.budget, crew, self.stopping, self._measure, cached.open, shard
        )
        self._changing = threading.Lock()

    def view(self, selection: pb.Selection, wait: float) -> View:
        """The view of a selection. Raises `PreparingError` until its rows are ready.

        A shard's rows stand alone, unless the selection brings the other shards' manifests.
        """
        entry = self.ready(selection.dataset)
        dataset = entry.snapshot(selection, wait).dataset
        job, table = self.selections.find(dataset.table, selection, self.budget), dataset.table
        if job:
            table = _awaited(job, entry.name, dataset, wait)
        kept = job.views if job else dataset.views
        if selection.shard.measure:
            view = self._measured(kept, entry, dataset, table, selection)
        else:
            view = kept_view(kept, entry.name, dataset, table, selection)
        if job:
            job.holders.add(view)
        return view

    def longest(self, selection: pb.Selection, wait: float) -> pb.LongestRow:
        """The longest selected row in the column `selection.longest`. It waits as `view` does."""
        undrawn = copy.deepcopy(selection)
        undrawn.weights = undrawn.balance = undrawn.shard.measure = ""
        view, entry = self.view(undrawn, wait), self.ready(selection.dataset)
        column = LengthColumn.of(selection.longest, entry.name, view.dataset, entry.settings)
        job = self.selections.longest(view, undrawn, column)
        return _awaited(job, entry.name, view.dataset, wait)

    def _measured(
        self,
        kept: dict[object, View],
        entry: CatalogEntry,
        dataset: ServedDataset,
        table: Table,
        selection: pb.Selection,
    ) -> View:
        """The view that has a measure of the selection's first column, and nothing else."""
        name, following = entry.name, table.project([])
        if names := selection.columns[1:]:
            following = kept_view(kept, name, dataset, table, pb.Selection(columns=names)).columns
        if is_served := selection.shard.measure == SERVED_LENGTHS:
            column = LengthColumn.of([*selection.columns, ""][0], name, dataset, entry.settings)
            table = measures.LengthTable(table, column.name, following, column.served)
        else:
            table = measures.measured(table, selection, following, self.budget)
        measuring = dataset.over(table, [])
        measuring.fingerprint, measuring.code = dataset.fingerprint, dataset.code
        view = View(name, measuring, table, pb.Selection())
        if is_served:
            # A Read asks for these types, which a server that ignores the measure cannot have.
            view.types = SERVED_LENGTHS
        return view

    def ready(self, name: str) -> CatalogEntry:
        """Like `find`, but raises unless the dataset can be read now."""
        if self.stopping.is_set():
            raise StoppingError
        entry = self.find(name)
        if entry.dataset and not entry.dataset.table.stored.is_intact():
            entry = self._rebuild(entry)
        entry.require()
        return entry

    def close(self) -> None:
        for entry in self.entries.values():
            if entry.dataset:
                entry.dataset.close()
        self.workers.close()
        self._store.close()

    def find(self, name: str) -> CatalogEntry:
        """The entry of a name. A dataset's name finds its only split, and `validation` `val`.

        Until a dataset is ready, the name of any of its splits finds the dataset's entry.
        """
        entries = self.entries
        if name in entries:
            return entries[name]
        for entry in entries.values():
            if entry.state != "ready" and name.startswith(f"{entry.name}/"):
                return entry
        within = [key for key in entries if not name or key.startswith(f"{name}/")]
        root, _, word = name.rpartition("/")
        synonyms = (f"{root}/{each}" for each in splits.synonyms(word))
        within = within or [key for key in synonyms if key in entries and entries[key].root != key]
        if len(within) == 1:
            return entries[within[0]]
        if within:
            whose = f"Dataset {name!r}" if name else "The server"
            what = "splits" if name else "datasets"
            raise OptionError(f"{whose} has several {what}, so name one. {choices('', within)}")
        raise NotFoundError(f"The server has no dataset {name!r}. {choices(name, entries)}")

    def failures(self) -> list[str]:
        return [entry.error for entry in self.entries.values() if entry.error]

    def prepare_all(self, watch: Callable[[CatalogEntry], None]) -> None:
        """Prepares each dataset in turn. One that fails does not stop the others.

        Streamed ones come last, since their windows take the cache that the others leave.
        """
        for entry in sorted(
            self.entries.values(), key=lambda entry: entry.settings.mode == "stream"
        ):
            self._try_preparing(entry, watch)
        if not any(entry.dataset and entry.dataset.stages for entry in self.entries.values()):
            self.workers.retire()

    def _measure(self, source: PythonSource, check: Check) -> int:
        """Gives a source's length. Two workers make it at once, and later compare its rows."""
        try:
            first, second = self.workers.run_apart(source.measure, [(), ()], check)
        except CrashError as error:
            raise DataError(f"The source {source.name} {error}.") from None
        replace(source, length=first).check_length(second)
        return first

    def _in_workers(self, maker: PartMaker) -> Callable[[PartJob, Report], Any]:
        """A function that does what `maker` does, but in a worker."""

        def make(job: PartJob, report: Report) -> Any:
            check = partial(report, 0, 0, [])
            try:
                return self.workers.run(maker, [(job, messages.tell)], check, hear=report)[0]
            except CrashError as error:
                raise DataError(f"Preparing {job.groups[0].files[0]} {error}.") from None

        return make

    def _tick(self) -> None:
        if self.stopping.is_set():
            raise StoppingError
        self.ticks += 1

    def _evict(self) -> bool:
        return self.selections.evict() or self.workers.evict()

    def _rebuild(self, damaged: CatalogEntry) -> CatalogEntry:
        """Starts preparing a dataset again, and gives its new entry."""
        fresh = CatalogEntry(damaged.root, damaged.root, damaged.settings, damaged.shard)
        if self._replace(damaged, {fresh.name: fresh}):
            log.warning("The cache of %r was written to while it was served.", fresh.name)
            threading.Thread(target=self._try_preparing, args=(fresh, lambda _: None)).start()
        return fresh

    def _replace(self, entry: CatalogEntry, new: dict[str, CatalogEntry]) -> bool:
        """Puts `new` in place of all of a dataset's entries, unless another thread has done so."""
        with self._changing:
            if self.entries.get(entry.name) is not entry:
                return False
            entries: dict[str, CatalogEntry] = {}
            for old in self.entries.values():
                entries |= new if old.root == entry.root else {old.name: old}
                if old.root == entry.root and old.dataset:
                    old.dataset.close()
                    self.selections.forget(old.dataset.table)
            # Replaced whole, since other threads are reading it.
            self.entries = entries
        return True

    def _try_preparing(self, entry: CatalogEntry, watch: Callable[[CatalogEntry], None]) -> None:
        try:
            # A copy, since a caller that found this entry for one split must not get another.
            entry = replace(entry, progress=1.0, dataset=self._prepare(entry, watch))
        except mapping.DamageError:
            # When it is opened again, all of its cache is verified.
            self._try_preparing(entry, watch)
            return
        except NotReadyError:
            return
        except BatchwireError as error:
            entry.error = f"Dataset {entry.name!r} cannot be served. {error}"
        except Exception as error:
            log.exception("Preparing %r failed unexpectedly.", entry.name)
            entry.error = f"Dataset {entry.name!r} cannot be served. Unexpected {error!r}."
        pa.default_memory_pool().release_unused()
        watch(entry)

    def _prepare(self, entry: CatalogEntry, watch: Callable[[CatalogEntry], None]) -> ServedDataset:
        """Prepares a dataset and replaces its entry with one for each split. Gives the last."""
        shard = entry.shard

        def progress(fraction: float) -> None:
            self._tick()
            entry.progress = fraction
            watch(entry)

        def go_on() -> None:
            progress(entry.progress)

        def serve(
            table: Table, check: Check = self._tick, *, with_stages: bool = True
        ) -> ServedDataset:
            settings = entry.settings
            if settings.source_cache:
                settings = settings.model_copy(update={"source": None})
            # A stage needs rows to learn from, and no client reads from a shard that has none.
            if not with_stages or (shard and not table.rows):
                settings = settings.model_copy(update={kind.name: None for kind in STAGES})
            return ServedDataset(table, settings, self.budget, self.workers, check)

        ready, opened = {}, self._tables.open(entry.name, entry.settings, progress)
        all_files = sum(len(each.holding.files.names) for each in opened.values() if each.holding)
        for name, (table, holding, place) in opened.items():
            if name != entry.name and name in self.entries:
                raise DataError(f"Its split {name!r} has the name of another dataset. Rename one.")
            refusal = holding.refusal if holding else ""
            try:
                dataset = serve(table, go_on)
            except CallError as error:
                if not shard or shard.total == 1:
                    raise
                # The code may need a column that only other shards' files have.
                dataset, refusal = serve(table, go_on, with_stages=False), str(error)
            snapshots = None
            if holding:
                records = SnapshotHistory(
                    self._store.path_of(place, ".snapshots"), shard, all_files
                )
                snapshots = Snapshots(name, holding, dataset, serve, records, self._tick, refusal)
            warnings = [warning for stage in dataset.stages for warning in stage.warnings]
            warnings += [f"{_NOT_ALONE} {refusal}"] * bool(refusal)
            recognised = self._tables.recognised[entry.name]
            recognised = recognised.with_warnings(warnings, f"Dataset {name!r}")
            ready[name] = replace(
                entry,
                name=name,
                progress=1.0,
                dataset=dataset,
                recognised=recognised,
                snapshots=snapshots,
            )
            log.info("%s", table.stored.summary(name, table.rows))
        self._replace(entry, ready)
        return dataset


def _awaited(job: SelectionJob[T], name: str, dataset: ServedDataset, wait: float) -> T:
    """The result of a job on a dataset's rows. Raises `PreparingError` if it takes over `wait`."""
    try:
        with mapping.Guard(dataset.table.stored.is_intact):
            return job.result(wait)
    except TimeoutError:
        raise PreparingError(name, job.progress) from None
    except DataError as error:
        dataset.errors.add(name, error)
        raise
