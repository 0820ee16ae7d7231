"""Finding a source's rows in the cache, or else having them read and prepared."""

import contextlib
import json
import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from batchwire_service.cache import files, locks, private
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError, LimitError
from batchwire_service.core.sizes import human
from batchwire_service.datasets.source_cache.spool import Spool
from batchwire_service.datasets.source_cache.writing import SpoolWriter
from batchwire_service.ingest.parts.crew import Crew, Progress
from batchwire_service.ingest.parts.index import PartIndex
from batchwire_service.ingest.prepare import Preparer
from batchwire_service.stages.workers.pool import WorkerPool
from batchwire_service.stages.workers.process import CrashError
from batchwire_service.storage import urls
from batchwire_service.user_code import values

log = logging.getLogger(__name__)

T = TypeVar("T")

# Datasets that share a source each read it, and each may get other rows.
_LISTINGS_KEPT = 8
# The part of the progress that is shown for reading. The rest is for preparing.
_READING = 0.8
_LOG_SECONDS = 30


@dataclass(frozen=True)
class SourceCache:
    """Opens a server's datasets that have `source_cache`."""

    store: CacheStore
    workers: WorkerPool
    crew: Crew

    def open(self, settings: DatasetSettings, progress: Progress) -> tuple[Preparer, PartIndex]:
        """The source's prepared rows. It is read unless the cache has them."""
        name, origin = str(settings.source), _origin(settings)
        # The path keys the prepared rows, so those of an edited source replace the old ones.
        path = f"source://{name}/{xxhash.xxh3_64_hexdigest(origin.encode())}"
        stored = settings.model_copy(update={"path": path, "source": None})
        record = self.store.path_of([origin, self._version(settings, progress)], ".source")
        try:
            with locks.held(record, lambda: progress(0)):
                earlier = _listings(record)
                for spool in earlier:
                    preparer = Preparer(spool.found(name, record), stored, self.store)
                    if index := preparer.cached(progress):
                        return preparer, index
                spool, rows = self._read(settings, stored, progress)
                private.write(record, json.dumps([spool, *earlier][:_LISTINGS_KEPT]).encode())
                return rows
        except OSError as error:
            raise files.unwritable(record.parent, error) from error

    def _version(self, settings: DatasetSettings, progress: Progress) -> list[str]:
        """The source's `source_version`, or else a hash of its code."""
        if settings.source_version is not None:
            return ["version", str(settings.source_version)]
        text, _ = self._run(settings, SpoolWriter(settings).code, (), lambda *_: progress(0))
        return ["code", text]

    def _read(
        self, settings: DatasetSettings, stored: DatasetSettings, progress: Progress
    ) -> tuple[Spool, tuple[Preparer, PartIndex]]:
        """Has a worker write a spool, prepares that, and deletes it."""
        name, store = str(settings.source), self.store
        held, logged = 0, time.monotonic()

        def hear(rows: int, expected: int, size: int) -> None:
            nonlocal held, logged
            store.hold(size - held)
            held = size
            if size and store.room(0) < 0:
                raise LimitError(
                    f"The source {name} gave {rows:,} rows of {human(size)} and was stopped, as "
                    "the cache has no room for them. If it is endless, give it an end, as with "
                    "itertools.islice. Otherwise raise --cache-limit."
                )
            if time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                log.info("The source %s has given %s rows.", name, f"{rows:,}")
            progress(_READING * min(1, rows / expected) if expected else 0)

        def preparing(share: float) -> None:
            progress(_READING + (1 - _READING) * share)

        log.info("Reading the source %s into the cache.", name)
        folder = Path(tempfile.mkdtemp(dir=store.scratch()))
        try:
            spool = self._run(settings, SpoolWriter(settings).write, (folder,), hear)
            preparer = Preparer(spool.found(name, folder), stored, store, crew=self.crew)
            try:
                return spool, (preparer, preparer.prepare(preparing))
            except LimitError as error:
                raise LimitError(
                    f"{error} Until it is prepared, a copy of the source's rows also takes "
                    f"{human(held)} of the cache."
                ) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            store.hold(-held)

    def _run(
        self,
        settings: DatasetSettings,
        function: Callable[..., T],
        arguments: tuple[Any, ...],
        hear: Callable[..., None],
    ) -> T:
        try:
            return self.workers.run(function, [arguments], hear=hear)[0]
        except CrashError as error:
            raise DataError(f"The source {settings.source} {error}.") from None


def _origin(settings: DatasetSettings) -> str:
    """What tells a source from any other in the cache, apart from its version or code.

    Two projects may share a cache and each have a `rows:Rows` that reads its own `data.h5`. So
    where the module lies counts, and the working folder does if an argument may be a relative path.
    """
    top = str(settings.source).partition(":")[0].partition(".")[0]
    spec = PathFinder.find_spec(top, [*sys.path, str(Path.cwd())])
    module = spec and (spec.origin or list(spec.submodule_search_locations or ()))
    arguments = settings.source_args or None
    texts = (value for _, value in values.leaves(arguments) if isinstance(value, str))
    is_absolute = all(text.startswith("/") or urls.scheme(text) for text in texts)
    declared = {} if settings.map else settings.model_dump()["row_schema"]
    parts = [settings.source, module, arguments, None if is_absolute else Path.cwd(), declared]
    return json.dumps(parts, sort_keys=True, default=str)


def _listings(record: Path) -> list[Spool]:
    """The spools that were made of a source, the latest first. A damaged record has none."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [
            Spool(schema, [(size, digest, first) for size, digest, first in written])
            for schema, written in json.loads(record.read_bytes())
        ]
    return []
