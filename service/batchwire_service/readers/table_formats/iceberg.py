"""Iceberg tables, through `pyiceberg` and with no catalog."""

import io
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.io import FileIO, InputFile, InputStream
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile as Entry
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import Schema
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.transforms import IdentityTransform

from batchwire_service.readers.table_formats import iceberg_metadata
from batchwire_service.readers.table_formats.base import (
    Snapshot,
    TableFolder,
    as_number,
    is_absolute,
    plain_path,
)
from batchwire_service.readers.table_formats.columns import DeclaredColumn, field_id, members_of
from batchwire_service.readers.table_formats.data_files import DataFile, ParquetSnapshot, Positions
from batchwire_service.storage import urls
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.sources import natural_key

_REWRITE = "Compact the table into Parquet files with its own engine, as `rewrite_data_files` does."
# One delete file may serve many data files, which are mostly read one after another.
_DELETE_FILES_KEPT = 8


def load(folder: TableFolder) -> Snapshot:
    record, table, warnings = iceberg_metadata.current(folder)
    files = _Files(folder, table.location)
    scan, schema = _scan(folder, table, files)
    try:
        tasks = list(scan.plan_files())
    except ValueError as error:
        # The library has no type for this error.
        if "equality deletes" not in str(error):
            raise
        raise folder.error(
            "it has equality deletes, which pyiceberg cannot apply", _REWRITE
        ) from None
    data = [_data_file(folder, table, files, task) for task in tasks]
    # As a folder of Parquet files is ordered, so a table with no deletes reads as its files do.
    data.sort(key=lambda each: natural_key(each.file.relative))
    mapping = table.name_mapping()
    names = None if mapping is None else _mapped_names(mapping)
    columns = [_column(folder, field, schema, names) for field in schema_to_pyarrow(schema)]
    snapshot = scan.snapshot()
    facts = [str(table.table_uuid), schema.model_dump_json(), mapping and mapping.model_dump_json()]
    if snapshot is None:
        return ParquetSnapshot(folder, "empty", record, columns, data, facts, warnings)
    # Unlike the metadata file, it stays the same through later commits.
    record = files.find(snapshot.manifest_list)
    return ParquetSnapshot(folder, snapshot.snapshot_id, record, columns, data, facts, warnings)


def _scan(folder: TableFolder, table: TableMetadata, files: FileIO) -> tuple[DataScan, Schema]:
    """The scan and the schema of the wanted version.

    A branch has the table's current columns, and a tag or a snapshot those of its own time.
    """
    wanted = folder.settings.version
    if wanted is None:
        return DataScan(table, files), table.schema()
    ref = table.refs.get(str(wanted))
    number = ref.snapshot_id if ref else as_number(wanted)
    if number is None or table.snapshot_by_id(number) is None:
        newest_first = sorted(table.snapshots, key=lambda snapshot: -snapshot.timestamp_ms)
        raise folder.no_version([*table.refs, *(each.snapshot_id for each in newest_first)])
    scan = DataScan(table, files, snapshot_id=number)
    is_branch = ref and ref.snapshot_ref_type == SnapshotRefType.BRANCH
    return scan, table.schema() if is_branch else scan.projection()


def _column(
    folder: TableFolder, field: pa.Field, schema: Schema, names: Mapping[int, list[str]] | None
) -> DeclaredColumn:
    number = field_id(field) or 0

    def is_stored_as(stored: pa.Field) -> bool:
        if field_id(stored) is not None:
            return field_id(stored) == number
        if names is None:
            raise folder.error(
                f"a data file has no field id for {stored.name!r}",
                "Set the table property schema.name-mapping.default.",
            )
        return stored.name in names.get(number, ())

    members = [_column(folder, member, schema, names) for member in members_of(field.type)]
    return DeclaredColumn(
        field, number, is_stored_as, members, schema.find_field(number).initial_default
    )


def _mapped_names(fields: Iterable[MappedField]) -> dict[int, list[str]]:
    """The names of each field id, by which columns are found in data files that have no ids."""
    names: dict[int, list[str]] = {}
    for field in fields:
        names |= _mapped_names(field.fields)
        if field.field_id is not None:
            names[field.field_id] = field.names
    return names


def _data_file(
    folder: TableFolder, table: TableMetadata, files: "_Files", task: FileScanTask
) -> DataFile:
    entry = task.file
    for each in (entry, *task.delete_files):
        if each.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise folder.error(f"it has {each.file_format.name} files", _REWRITE)
    constants: dict[object, object] = {
        field.source_id: entry.partition[place]
        for place, field in enumerate(table.specs()[entry.spec_id].fields)
        if isinstance(field.transform, IdentityTransform)
    }
    deleted = partial(files.deleted, task) if task.delete_files else None
    deletions = sorted(each.file_path for each in task.delete_files)
    return DataFile(files.find(entry.file_path), entry.record_count, constants, deleted, deletions)


class _Files(FileIO):
    """Gives pyiceberg a table's files from where they lie now, though the table has been moved."""

    def __init__(self, folder: TableFolder, location: str) -> None:
        super().__init__()
        self._folder = folder
        self._home = plain_path(location)
        self._deletes = lru_cache(_DELETE_FILES_KEPT)(self._read_deletes)

    def find(self, location: str) -> SourceFile:
        path, root = plain_path(location), self._folder.root
        if path.startswith(f"{self._home}/"):
            return self._folder.file(path.removeprefix(f"{self._home}/"))
        is_home = self._home == root or (
            not urls.scheme(root) and Path(self._home).resolve() == Path(root).resolve()
        )
        if not (is_home and is_absolute(path)):
            raise self._folder.error(
                f"it was moved from {self._home}, and its file {path} lies outside that folder",
                "Serve it from where it was written, or rewrite it with all files in its folder.",
            )
        return self._folder.file(path)

    def deleted(self, task: FileScanTask) -> Positions:
        found = [self._deletes(each).get(task.file.file_path, ()) for each in task.delete_files]
        return np.sort(np.concatenate([np.asarray(each, np.int64) for each in found]))

    def _read_deletes(self, entry: Entry) -> dict[str, pa.Array]:
        content = self.find(entry.file_path).content()
        if entry.file_format == FileFormat.PUFFIN:
            vectors = deletion_vectors_from_puffin_file(PuffinFile(content))
            return {vector.referenced_data_file: vector.to_vector() for vector in vectors}
        with pq.ParquetFile(pa.BufferReader(content), read_dictionary=["file_path"]) as source:
            rows = source.read(["file_path", "pos"]).unify_dictionaries()
        paths = pc.unique(rows["file_path"]).to_pylist()
        return {path: rows["pos"].filter(pc.equal(rows["file_path"], path)) for path in paths}

    def new_input(self, location: str) -> InputFile:
        return _Input(location, self.find(location))

    def new_output(self, location: str) -> NoReturn:
        raise PermissionError("batchwire does not write to tables")

    def delete(self, location: object) -> NoReturn:
        raise PermissionError("batchwire does not write to tables")


class _Input(InputFile):
    """A manifest or a manifest list, as a file that pyiceberg can read."""

    def __init__(self, location: str, file: SourceFile) -> None:
        super().__init__(location)
        self._file = file

    def __len__(self) -> int:
        return self._file.size

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> InputStream:
        return io.BytesIO(self._file.content())
