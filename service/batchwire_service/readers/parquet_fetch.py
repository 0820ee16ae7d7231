"""Parquet files in a store: only the wanted columns are fetched, some row groups at a time.

Each run of row groups goes to a sparse temporary file, where it lies at its own offsets, so Arrow
reads it page by page as it would the real file, and a huge row group costs no RAM. On disk are the
run being read, the next one, and the first run of the next few files.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.readers import metadata
from batchwire_service.storage import objects, threads
from batchwire_service.storage.base import Range
from batchwire_service.storage.staging import RemoteFile

_RUN_BYTES = 64 * 2**20
# Fetching this much that is not wanted is quicker than another request.
_GAP_BYTES, _WHOLE_BYTES = 2**16, 2**18


class Run(NamedTuple):
    """Row groups from `start` up to `stop`, and a file in which they can be read."""

    footer: pq.FileMetaData
    start: int
    stop: int
    content: pa.Buffer


class Fetcher:
    """Fetches the row groups of remote Parquet files ahead of their reading."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._begun: dict[tuple[RemoteFile, tuple[str, ...]], Future[Run]] = {}

    def runs(self, file: RemoteFile, columns: Sequence[str]) -> Iterator[Run]:
        """A file's runs in order. The next one, and the next files' first, are fetched early."""
        wanted = tuple(columns)
        files = [file, *file.staging.following(file, _RUN_BYTES, 2 * _RUN_BYTES)]
        self._begun = {
            (one, wanted): self._begun.get((one, wanted))
            or threads.tasks.submit(_first_run, one, wanted)
            for one in files
        }
        run = threads.awaited(self._begun.pop((file, wanted)), self._tick)
        while run.stop < run.footer.num_row_groups:
            coming = threads.tasks.submit(_run, file, wanted, run.footer, run.stop)
            yield run
            run = threads.awaited(coming, self._tick)
        yield run


def _first_run(file: RemoteFile, columns: Sequence[str]) -> Run:
    (end,) = file.read([(0, file.size) if file.size <= _WHOLE_BYTES else metadata.end_of(file)])
    footer = metadata.footer(file, end, columns)
    if len(end) == file.size:
        return Run(footer, 0, footer.num_row_groups, end)
    return _run(file, columns, footer, 0)


def _run(file: RemoteFile, columns: Sequence[str], footer: pq.FileMetaData, start: int) -> Run:
    # A name with a dot may take in a column too many, which does no harm.
    names, nested = set(columns), tuple(f"{name}." for name in columns)
    paths = (footer.schema.column(i).path for i in range(footer.num_columns))
    leaves = [i for i, path in enumerate(paths) if path in names or path.startswith(nested)]
    ranges: list[Range] = []
    stop, size = start, 0
    while stop < footer.num_row_groups and size < _RUN_BYTES:
        group = footer.row_group(stop)
        for leaf in leaves if group.num_rows else ():
            ranges.append(range_of(group.column(leaf), file.size))
            size += ranges[-1][1]
        stop += 1
    return Run(footer, start, stop, file.staging.sparse(file, objects.joined(ranges, _GAP_BYTES)))


def range_of(chunk: pq.ColumnChunkMetaData, file_size: int) -> Range:
    """The bytes of a file that Arrow reads for one column chunk."""
    start = chunk.data_page_offset
    if 0 < (chunk.dictionary_page_offset or 0) < start:
        start = chunk.dictionary_page_offset
    if not 0 <= start <= start + chunk.total_compressed_size <= file_size:
        raise pa.ArrowInvalid("its footer places a column outside the file")
    # Old Java writers left the dictionary page's header out of the size. Arrow allows this much.
    return start, min(chunk.total_compressed_size + 100, file_size - start)
