"""Writing Delta, Iceberg and Lance tables. The benchmarks use it too.

The Python libraries cannot write deletion vectors or delete files, so those follow the formats'
specifications, and the tests have each library read them back.
"""

import json
import struct
import uuid
import zlib

import deltalake
import lance
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyiceberg.typedef import Record
from pyroaring import BitMap

FORMATS = ["delta", "iceberg", "lance"]


class Catalog(NoopCatalog, MetastoreCatalog):
    """Writes one table as pyiceberg's own catalogs do, and keeps its pointer in memory."""

    def __init__(self):
        super().__init__("test")
        self.table = None

    def create(self, path, schema, **options):
        return self._keep(self._create_staged_table("db.t", schema, f"file://{path}", **options))

    def load_table(self, identifier):
        return self.table

    def commit_table(self, table, requirements, updates):
        new = self._keep(self._update_and_stage_table(table, table.name(), requirements, updates))
        location = {"metadata-location": new.metadata_location}
        return CommitTableResponse(metadata=new.metadata, **location)

    def _keep(self, staged):
        self._write_metadata(staged.metadata, staged.io, staged.metadata_location)
        self.table = Table(
            staged.name(), staged.metadata, staged.metadata_location, staged.io, self
        )
        return self.table


def iceberg(path, schema, **options):
    return Catalog().create(path, schema, **options)


class Writer:
    """A table in any of the formats. Each change gives the version that it has made."""

    def __init__(self, kind, path):
        self.kind, self.path, self._iceberg = kind, path, None

    def append(self, columns):
        rows = pa.table(columns)
        if self.kind == "delta":
            deltalake.write_deltalake(self.path, rows, mode="append")
        elif self.kind == "lance":
            lance.write_dataset(rows, self.path, mode="append" if self.path.exists() else "create")
        else:
            self._iceberg = self._iceberg or iceberg(self.path, rows.schema)
            self._iceberg.append(rows)
        return self.version

    def delete(self, condition):
        self.table.delete(condition)
        return self.version

    @property
    def table(self):
        if self.kind == "iceberg":
            return self._iceberg
        return (deltalake.DeltaTable if self.kind == "delta" else lance.dataset)(self.path)

    @property
    def version(self):
        if self.kind == "iceberg":
            return self.table.current_snapshot().snapshot_id
        return self.table.version() if self.kind == "delta" else self.table.version


def delta_actions(path, kind):
    lines = (line for log in delta_commits(path) for line in log.read_text().splitlines())
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def delta_commits(path):
    return sorted(path.glob("_delta_log/*.json"))


def delta_commit(path, *actions):
    log = path / f"_delta_log/{int(delta_commits(path)[-1].stem) + 1:020}.json"
    log.write_text("\n".join(map(json.dumps, actions)))


def add_deletion_vector(path, add, positions):
    """Deletes rows of the file that the action `add` brought into a Delta table."""
    name, framed = uuid.uuid4(), _framed_bitmap(positions)
    (path / f"deletion_vector_{name}.bin").write_bytes(b"\1" + framed)
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(">4I", name.bytes)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "".join(digits[w // 85**i % 85] for w in words for i in range(4, -1, -1)),
        "offset": 1,
        "sizeInBytes": len(framed) - 8,
        "cardinality": len(positions),
    }
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    delta_commit(path, {"remove": remove}, {"add": add | {"deletionVector": vector}})


def add_delete_file(table, deleted, kind="positions"):
    """Commits a file that deletes from an Iceberg table. `deleted` has positions by data file."""
    home, snapshot_id = table.location(), uuid.uuid4().int >> 65
    path = f"{home}/data/{uuid.uuid4()}-deletes.{'puffin' if kind == 'vector' else 'parquet'}"
    with table.io.new_output(path).create() as out:
        if kind == "vector":
            out.write(_puffin(deleted))
        else:
            rows = [{"file_path": f, "pos": p} for f in sorted(deleted) for p in deleted[f]]
            pq.write_table(pa.Table.from_pylist(rows), out)
    file = manifest.DataFile.from_args(
        content=manifest.DataFileContent(2 if kind == "equality" else 1),
        file_path=path,
        file_format=manifest.FileFormat("PUFFIN" if kind == "vector" else "PARQUET"),
        partition=Record(),
        record_count=sum(map(len, deleted.values())),
        file_size_in_bytes=len(table.io.new_input(path)),
    )
    parent, number = table.current_snapshot(), table.metadata.next_sequence_number()
    own, listed = (table.io.new_output(f"{home}/metadata/{uuid.uuid4()}.avro") for _ in range(2))
    with _DeleteManifest(table.spec(), table.schema(), own, snapshot_id, "null") as writer:
        added = manifest.ManifestEntryStatus.ADDED
        writer.add(manifest.ManifestEntry.from_args(status=added, data_file=file))
    numbers = snapshot_id, parent.snapshot_id, number
    with manifest.write_manifest_list(2, listed, *numbers, "null") as manifests:
        manifests.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=number,
        manifest_list=listed.location,
        summary=Summary(Operation.DELETE),
        schema_id=table.schema().schema_id,
    )
    main = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
    table._do_commit((AddSnapshotUpdate(snapshot=snapshot), main), ())


class _DeleteManifest(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def _framed_bitmap(positions):
    """A deletion vector, which Delta and Iceberg store alike."""
    body = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()
    return struct.pack(">I", len(body)) + body + struct.pack(">I", zlib.crc32(body))


def _puffin(deleted):
    content, blobs = b"PFA1", []
    for file, positions in deleted.items():
        blob = _framed_bitmap(positions)
        blobs.append(
            {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
            | {"offset": len(content), "length": len(blob)}
            | {"properties": {"referenced-data-file": file}}
        )
        content += blob
    footer = json.dumps({"blobs": blobs}).encode()
    return content + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
