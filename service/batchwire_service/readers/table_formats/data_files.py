"""The Parquet files of a Delta or Iceberg table.

The libraries say which files a version has, and which of their rows are deleted. Their own scans
are not used: Delta's gives rows in any order, and Iceberg's holds whole files in memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchwire_service.core.concurrency import read_ahead
from batchwire_service.readers import metadata, parquet
from batchwire_service.readers.base import Chunk, Context, Part, numbered
from batchwire_service.readers.parquet_fetch import Fetcher
from batchwire_service.readers.table_formats.base import Snapshot, TableFolder
from batchwire_service.readers.table_formats.columns import DeclaredColumn
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class DataFile:
    """A Parquet file, and what its table's metadata says of it.

    Attributes:
        rows: The number of its rows, deleted ones included. None if the table does not say.
        constants: Its partition's values, by `DeclaredColumn.key`.
        deleted: Gives the positions of its deleted rows, in rising order. None if it has none.
        deletions: Tells these deletions from any others of the same file.
    """

    file: SourceFile
    rows: int | None
    constants: Mapping[object, object]
    deleted: Callable[[], Positions] | None
    deletions: object


class ParquetSnapshot(Snapshot):
    """A version whose rows are those of some Parquet files, in order, less the deleted ones."""

    def __init__(
        self,
        folder: TableFolder,
        version: int | str,
        record: SourceFile,
        columns: Sequence[DeclaredColumn],
        data: Sequence[DataFile],
        facts: object,
        warnings: Sequence[str] = (),
    ) -> None:
        self._folder = folder
        self._columns = {column.field.name: column for column in columns}
        self._data: dict[SourceFile, DataFile] = {}
        for index, each in enumerate(data):
            # Iceberg may list a file twice, and two shards must be able to take one each.
            again = replace(each.file, times=(*each.file.times, index))
            self._data[again if each.file in self._data else each.file] = each
        self.version = str(version)
        self.record, self.units = record, list(self._data)
        self.facts = facts
        self.warnings = warnings

    def facts_of(self, unit: SourceFile) -> object:
        data = self._data.get(unit)
        return data and repr([data.rows, sorted(data.constants.items()), data.deletions])

    def parts(self, files: Sequence[SourceFile], context: Context) -> list[Part]:
        schema = pa.schema(column.field for column in self._columns.values())
        fetcher, parts = Fetcher(context.tick), []
        own = {file: self._data[file] for file in files if file in self._data}
        footers = sources.each(metadata.of, [data.file for data in own.values()])
        for (file, data), footer in zip(own.items(), footers, strict=True):
            context.tick()
            places = {name: column.place(footer.schema) for name, column in self._columns.items()}
            names = footer.schema.names
            stored = {name: names[place] for name, place in places.items() if place is not None}
            # A file with none of the wanted columns still has rows.
            narrow = min(footer.schema, key=lambda field: not pa.types.is_primitive(field.type))
            read = partial(self._read, data, stored, narrow.name, fetcher, context)
            parts.append(Part(file, file.size, schema, read))
        return parts or [Part(self.record, 0, schema, lambda _: iter(()))]

    def _read(
        self,
        data: DataFile,
        stored: Mapping[str, str],
        narrow: str,
        fetcher: Fetcher,
        context: Context,
        names: Sequence[str],
    ) -> Iterator[Chunk]:
        """Reads a data file, less its deleted rows. `stored` maps the table's names to its own."""
        deleted = self._folder.call(data.deleted, context.tick) if data.deleted else None
        wanted = [stored[name] for name in names if name in stored] or [narrow]
        start = 0
        for batch, done in read_ahead(parquet.read(data.file, wanted, fetcher)):
            arrays = [
                self._columns[name].converted(batch.column(stored[name]), data.constants)
                if name in stored
                else self._columns[name].filled(len(batch), data.constants)
                for name in names
            ]
            rows = pa.record_batch(arrays, names=list(names))
            yield rows if deleted is None else _without(rows, deleted, start), done
            start += len(batch)
        if data.rows not in (None, start):
            raise self._folder.error(
                f"it counts {data.rows} rows in {data.file}, which holds {start}",
                "Put back the file that the table was written with.",
            )


def _without(batch: pa.RecordBatch, deleted: Positions, start: int) -> pa.RecordBatch:
    batch = numbered(batch, np.arange(start, start + len(batch)))
    first, stop = np.searchsorted(deleted, [start, start + len(batch)])
    if first == stop:
        return batch
    kept = np.ones(len(batch), bool)
    kept[deleted[first:stop] - start] = False
    return batch.filter(kept)
