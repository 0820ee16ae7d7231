"""Delta Lake tables, through `deltalake`."""

import os
import re
from collections.abc import Collection
from functools import cache, partial
from posixpath import basename
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

from batchwire_service.readers.table_formats import object_store
from batchwire_service.readers.table_formats.base import (
    Snapshot,
    TableFolder,
    as_number,
    plain_path,
)
from batchwire_service.readers.table_formats.columns import DeclaredColumn, field_id, members_of
from batchwire_service.readers.table_formats.data_files import DataFile, ParquetSnapshot, Positions
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.sources import natural_key

# Any other may change what a data file means.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\..*)")


def load(folder: TableFolder) -> Snapshot:
    if unquote(folder.root) != folder.root:
        # The library decodes it once too often, and so looks in another folder.
        raise folder.error("deltalake cannot read a path with a % code in it", "Rename the folder.")
    version, record = _choose(folder)
    table = DeltaTable(object_store.url(folder), version, _options(folder))
    for feature in sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES):
        raise folder.error(
            f"it has the table feature {feature}, which batchwire does not read",
            "Drop the feature, or export the rows as Parquet.",
        )
    described, schema = table.metadata(), table.schema()
    mode = described.configuration.get("delta.columnMapping.mode", "none").lower()
    partitions = described.partition_columns
    columns = [_column(field, mode, partitions) for field in pa.schema(schema.to_arrow())]
    facts = [described.id, schema.to_json()]
    return ParquetSnapshot(folder, version, record, columns, _data(folder, table), facts)


def _options(folder: TableFolder) -> dict[str, str]:
    if options := object_store.options(folder):
        options |= {"max_retries": "5", "retry_timeout": "20s"}
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            options["certificate_path"] = bundle
        if not (os.environ.get("AWS_ACCESS_KEY_ID") or "aws_skip_signature" in options):
            # Without it, profiles are passed over for any store but AWS.
            options["AWS_FORCE_CREDENTIAL_LOAD"] = "true"
    return options


def _choose(folder: TableFolder) -> tuple[int, SourceFile]:
    """The wanted version's number, and its file in the log.

    A version can be read if the log reaches it from the first commit, or from a checkpoint.
    """
    readable: dict[int, SourceFile] = {}
    named = [(_LOG_FILE.fullmatch(basename(file.relative)), file) for file in folder.marks]
    logged = [(int(match[1]), match[2] == "json", file) for match, file in named if match]
    for number, is_commit, file in logged:
        if not is_commit or number == 0 or number - 1 in readable:
            readable[number] = file
    wanted, latest = folder.settings.version, max((each[0] for each in logged), default=0)
    if wanted is None and latest not in readable:
        raise folder.error("commits are missing from its _delta_log", "Copy the whole table.")
    version = latest if wanted is None else as_number(wanted)
    if version is None or version not in readable:
        raise folder.no_version(reversed(readable))
    return version, readable[version]


def _column(field: pa.Field, mode: str, partitions: Collection[str] = ()) -> DeclaredColumn:
    notes = field.metadata or {} if mode != "none" else {}
    name = notes.get(b"delta.columnMapping.physicalName", field.name.encode()).decode().lower()
    number = int(notes.get(b"delta.columnMapping.id", -1))

    def is_stored_as(stored: pa.Field) -> bool:
        if mode == "id" and field_id(stored) is not None:
            return field_id(stored) == number
        return bool(stored.name.lower() == name)

    if field.name in partitions:
        # The log has the last word, even where a file has the column too.
        return DeclaredColumn(field, field.name, lambda _: False)
    return DeclaredColumn(
        field, None, is_stored_as, [_column(m, mode) for m in members_of(field.type)]
    )


def _data(folder: TableFolder, table: DeltaTable) -> list[DataFile]:
    """A version's data files, oldest first. The library's own order changes with checkpoints."""
    actions = pa.table(table.get_add_actions())
    needed = {"path", "modification_time", "num_records", "partition", "deletion_vector"}
    rows = actions.select(sorted(needed.intersection(actions.schema.names))).to_pylist()
    rows.sort(key=lambda row: (row["modification_time"], natural_key(row["path"])))

    @cache
    def masks() -> dict[str, pa.Array]:
        """Whether each row is kept, by its file's path."""
        return {
            _path(uri.as_py()): mask.values
            for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
            for uri, mask in zip(batch["filepath"], batch["selection_vector"], strict=True)
        }

    def deleted(path: str, count: int) -> Positions:
        whole = path if path in masks() else f"{_path(table.table_uri)}/{path}"
        positions = np.flatnonzero(~masks()[whole].to_numpy(zero_copy_only=False))
        if len(positions) != count:
            raise ValueError(f"the deletion vector of {path} has not the {count} rows it should")
        return positions

    data = []
    for row in rows:
        path, vector = _path(row["path"]), row.get("deletion_vector")
        gone = partial(deleted, path, vector["cardinality"]) if vector else None
        constants = row.get("partition", {})
        data.append(DataFile(folder.file(path), row["num_records"], constants, gone, vector))
    return data


def _path(uri: str) -> str:
    return plain_path(unquote(uri))
