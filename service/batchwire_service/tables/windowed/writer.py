"""Writing a window's row groups, many at a time, into one table laid out for random access."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext

import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_proto.order.windowed import RangeMap
from batchwire_service.cache import files
from batchwire_service.cache.volume import Volume
from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.column_settings import column_errors
from batchwire_service.readers.base import CHUNK_BYTES
from batchwire_service.tables.windowed import nulls
from batchwire_service.tables.windowed.cache import Window, WindowCache, WindowContent
from batchwire_service.tables.windowed.groups import RowGroupRead, RowGroups

# Enough requests under way to hide an object store's latency.
_THREADS = 16
_MAX_HELD_BYTES = 256 * 2**20
_MEMORY_WAIT_SECONDS = 30
# A window has only the columns that are read, so checking a file costs less than joining it.
_MAX_FILES = 64


class WindowWriter:
    """Fills one window. Chunks are written as they are decoded, and their places noted."""

    def __init__(
        self, groups: RowGroups, window: Window, windows: WindowCache, budget: Budget
    ) -> None:
        self._groups = groups
        self._window = window
        self._windows = windows
        self._budget = budget
        self._schema = pa.schema(f for f in groups.schema if f.name in window.key.columns)
        self._places: list[tuple[int, int]] = []
        self._failed = self._uneven = False
        self._writing = threading.Lock()
        # Each thread has its own heap. Few that decode can reuse their memory, where many would
        # each fault in more.
        self._decoders = ThreadPoolExecutor(machine.cores(), "batchwire-decode")

    def run(self) -> WindowContent:
        path = self._window.path
        try:
            volume = Volume.create(path, self._schema)
            self._writer = volume.writer(self._claim)
            self._add_all()
            volume.commit(self._writer, None)
            volume.join(self._claim, lambda: None, _MAX_FILES)
            table = volume.rows()
            table.buffers.files.verify()
        except OSError as error:
            raise files.unwritable(path.parent.parent, error) from error
        self._check_nulls(table.schema)
        starts, targets = np.array(sorted(self._places)).T
        return WindowContent(table, RangeMap(starts, targets), len(table.buffers.files.buffers))

    def _claim(self, size: int) -> None:
        window = self._window
        if window.written + size > window.size:
            self._windows.reserve(window, window.written + size)
        window.written += size

    def _add_all(self) -> None:
        """Writes every row group: one at a time, and more at once while memory is spare."""
        donors = self._windows.donors(self._window.key)
        most = min(_MAX_HELD_BYTES, self._budget.limit // 2)
        pending: dict[Future[None], int] = {}

        def finish_one() -> None:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                del pending[future]
                future.result()

        with self._decoders, ThreadPoolExecutor(_THREADS, "batchwire-fill") as pool:
            try:
                for group in self._window.key.groups.tolist():
                    reading = self._groups.reading(group, self._schema.names, most // 8)
                    size = reading.memory
                    while pending and not (
                        len(pending) < _THREADS
                        and sum(pending.values()) + size <= most
                        and self._budget.take_spare(size)
                    ):
                        finish_one()
                    if not pending:
                        self._budget.take(size, "Reading a row group", _MEMORY_WAIT_SECONDS)
                    future = pool.submit(self._add, group, reading, donors.get(group))
                    future.add_done_callback(self._budget.giver(size))
                    pending[future] = size
                while pending:
                    finish_one()
            except BaseException:
                self._failed = True
                raise

    def _add(self, group: int, reading: RowGroupRead, donor: Window | None) -> None:
        """Writes one row group: from `donor` as far as that lasts, and the rest from its file."""
        first, end = self._groups.starts[group : group + 2].tolist()
        copied = self._append(first, self._copies(donor, first, end)) if donor else first
        if copied < end and not self._failed:
            self._windows.check(self._window)
            reading.group.fetch()
            rest = copied, _after(reading.chunks(), copied - first), reading
            if reading.group.is_whole:
                self._decoders.submit(self._append, *rest).result()
            else:
                self._append(*rest)

    def _copies(self, donor: Window, first: int, end: int) -> Iterator[list[pa.Array]]:
        """Yields rows from another window, and ends early if that is evicted or damaged."""
        while first < end:
            with self._windows.borrowed(donor) as content:
                if content is None or not content.table.is_intact():
                    return
                projection = content.projection(tuple(self._schema.names))
                stop = min(end, first + 1 + int(CHUNK_BYTES / 8 / max(8, projection.row_bytes)))
                arrays = projection.take(content.local(np.arange(first, stop)))
                if not content.table.is_intact():
                    return
            del content, projection
            yield arrays
            first = stop

    def _append(
        self, first: int, chunks: Iterable[list[pa.Array]], reading: RowGroupRead | None = None
    ) -> int:
        """Writes chunks whose first row has the number `first`, and gives the next row's."""
        for arrays in chunks:
            self._windows.check(self._window)
            with self._writing:
                if self._failed or self._uneven:
                    break
                # A chunk that fails half-way leaves the columns uneven, so none may follow it.
                self._uneven = True
                self._places.append((first, self._writer.rows))
                for column, name in enumerate(self._schema.names):
                    with column_errors(name, reading.part) if reading else nullcontext():
                        self._writer.append(column, arrays[column])
                self._writer.end_chunk()
                self._uneven = False
            first += len(arrays[0])
        return first

    def _check_nulls(self, found: pa.Schema) -> None:
        for promised, field in zip(self._schema, found, strict=True):
            if not nulls.covers(stats_of(promised), stats_of(field)):
                raise DataError(
                    f"Column {field.name!r} has nulls that the Parquet footers do not count. "
                    'Write the files again, or leave out mode = "stream".'
                )


def _after(chunks: Iterator[list[pa.Array]], rows: int) -> Iterator[list[pa.Array]]:
    """The chunks without their first `rows` rows."""
    for arrays in chunks:
        if rows < len(arrays[0]):
            yield [array.slice(rows) for array in arrays] if rows > 0 else arrays
        rows -= len(arrays[0])
