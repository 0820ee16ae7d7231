"""Iceberg tables."""

import datetime
import gzip
import json
import shutil
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyiceberg.types import LongType, StringType

from batchwire import BatchwireError
from support.rows import as_arrow, contents, save
from support.table_formats import add_delete_file, iceberg

X = pa.schema({"x": pa.int64()})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t"


def filled(path, *values):
    table = iceberg(path, X)
    for x in values:
        table.append(pa.table({"x": [x]}))
    return table


def metadata_files(path):
    return sorted(path.glob("metadata/*.metadata.json"))


def xs(rows):
    return sorted(contents(rows)["x"])


@pytest.mark.parametrize("kind", ["positions", "vector"])
def test_delete_files_are_applied_also_after_a_move(kind, path, tmp_path, prepared):
    table, files = iceberg(path, X), []
    for start in (0, 1000):
        table.append(pa.table({"x": np.arange(start, start + 1000)}))
        files += {task.file.file_path for task in table.scan().plan_files()} - set(files)
    add_delete_file(table, {files[0]: [0, 15, 16], files[1]: [999]}, kind)
    add_delete_file(table, {files[0]: [0, 15, 16, 500]}, kind)
    kept = sorted(set(range(2000)) - {0, 15, 16, 500, 1999})
    assert sorted(table.scan().to_arrow()["x"].to_pylist()) == kept
    assert xs(prepared(path)) == kept
    assert xs(prepared(path.rename(tmp_path / "moved"))) == kept


def test_equality_deletes_are_refused(path, prepared):
    table = filled(path, 1)
    before = table.current_snapshot().snapshot_id
    add_delete_file(table, {"any": [0]}, "equality")
    with pytest.raises(BatchwireError, match=r"equality deletes.*Compact"):
        prepared(path)
    assert xs(prepared(path, version=before)) == [1]


def test_columns_are_followed_through_changes_of_the_schema(path, prepared):
    rows = pa.table(
        {
            "a": pa.array([1, 2], pa.int32()),
            "b": ["b", None],
            "c": [3, 3],
            "list": [[{"old": 1}, None], []],
            "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int32())),
        }
    )
    table = iceberg(path, rows.schema)
    table.append(rows)
    table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "v1").commit()
    with table.update_schema() as update:
        update.rename_column("a", "z").delete_column("c").rename_column("list.old", "new")
        update.add_column(("list", "more"), StringType())
    with table.update_schema() as update:
        update.update_column("z", LongType()).rename_column("b", "a").add_column("c", LongType())
    for version in (None, "main"):
        assert contents(prepared(path, version=version)) == {
            "z": [1, 2],
            "a": ["b", None],
            "list": [[{"new": 1, "more": None}, None], []],
            "map": [[("k", 1)], None],
            "c": [None, None],
        }
    assert prepared(path).schema.field("z").type == pa.int64()
    assert contents(prepared(path, version="v1")) == rows.to_pydict()


def test_partitions_and_types_keep_their_values(path, prepared):
    rows = pa.table(
        {
            "x": [0, 1],
            "text": ["a b%20/é", None],
            "time": [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)] * 2,
            "price": [Decimal("1.50"), None],
            "id": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
            "clock": [datetime.time(1, 2), None],
            "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        }
    )
    table = iceberg(path, rows.schema)
    with table.update_spec() as update:
        update.add_identity("text").add_field("time", "day", "day")
    table.append(rows)
    with table.update_schema() as update:
        update.add_column("other", table.schema().find_type("id"))
    expected = [row | {"other": None} for row in rows.to_pylist()]
    assert as_arrow(prepared(path)).sort_by("x").to_pylist() == expected


def test_a_partition_gives_the_column_that_its_files_lack(path, prepared):
    rows = pa.table({"x": [1], "day": [datetime.date(2020, 1, 2)], "name": ["007"]})
    table = iceberg(path, rows.schema)
    with table.update_spec() as update:
        update.add_identity("day").add_identity("name")
    table.append(rows)
    only_x = pa.schema([pa.field("x", pa.int64(), metadata={"PARQUET:field_id": "1"})])
    save(next(path.rglob("*.parquet")), pa.table({"x": [1]}, only_x))
    assert contents(prepared(path)) == rows.to_pydict()


def test_files_outside_the_folder_are_read_unless_it_has_moved(path, tmp_path, prepared):
    table = filled(path, 1)
    table.add_files([str(save(tmp_path / "outside.parquet", {"x": [2]}))])
    with table.update_schema() as update:
        update.rename_column("x", "y")
    assert sorted(contents(prepared(path))["y"]) == [1, 2]
    with pytest.raises(BatchwireError, match=r"was moved from .*outside\.parquet"):
        prepared(shutil.copytree(path, tmp_path / "copy"))


def test_a_copy_never_reads_from_the_original(path, tmp_path, prepared):
    filled(path, 1)
    copy = shutil.copytree(path, tmp_path / "copy")
    shutil.rmtree(copy / "data")
    with pytest.raises(BatchwireError, match=r"copy/data/.* is missing"):
        prepared(copy)


def test_a_table_with_no_snapshot_is_empty(path, prepared):
    filled(path)
    assert contents(prepared(path)) == {"x": []}


def test_the_path_may_name_a_metadata_file(path, tmp_path, prepared, s3):
    filled(path, 1, 2)
    older = metadata_files(path)[1]
    assert xs(prepared(older)) == [1]
    assert xs(prepared(f"{s3.upload(path, tmp_path.name)}/metadata/{older.name}")) == [1]
    assert xs(prepared(older.rename(older.with_stem("own.metadata")), format="iceberg")) == [1]


def test_a_hadoop_table_is_read_past_a_stale_hint(path, prepared):
    filled(path, 1, 2)
    for number, file in enumerate(metadata_files(path), 8):
        file.with_name(f"v{number}.gz.metadata.json").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    (path / "metadata/version-hint.text").write_text("9\n")
    assert xs(prepared(path)) == [1, 2]


def test_a_hint_that_names_a_file_is_followed(path, prepared, caplog):
    filled(path, 1, 2)
    name = metadata_files(path)[1].name
    for hint in (name, name.removesuffix(".metadata.json"), "1"):
        (path / "metadata/version-hint.text").write_text(hint)
        assert xs(prepared(path)) == [1]
    assert "later files exist" in caplog.text


def test_two_files_of_the_highest_number_are_refused(path, prepared):
    table = filled(path, 1)
    shutil.copy(metadata_files(path)[0], path / f"metadata/00001-{uuid.uuid4()}.metadata.json")
    with pytest.raises(BatchwireError, match=r"either 00001-.* or 00001-.* Set `path`"):
        prepared(path)
    assert xs(prepared(table.metadata_location)) == [1]
    table.append(pa.table({"x": [2]}))
    assert xs(prepared(path)) == [1, 2]


def test_a_dropped_table_is_not_served_for_the_one_made_in_its_place(path, prepared):
    filled(path, 1, 2, 3)
    table = filled(path, 9)
    with pytest.raises(BatchwireError, match="may be current"):
        prepared(path)
    assert xs(prepared(Path(table.metadata_location.removeprefix("file://")))) == [9]


def with_a_deleted_row(path, pattern, has_log=True):
    """The metadata files of a table of 1 and 3, oldest first. Their UUIDs sort the other way."""
    table = iceberg(path, X)
    table.append(pa.table({"x": [1, 2, 3]}))
    table.delete("x = 2")
    old = metadata_files(path)
    ids = [uuid.UUID(f"{99999999 - n}{'a' * 24}") for n in range(len(old))]
    new = [
        path / f"metadata/{pattern.format(n=n, id=id)}.metadata.json" for n, id in enumerate(ids)
    ]
    for file, target in zip(old, new, strict=True):
        text = file.read_text()
        for before, after in zip(old, new, strict=True):
            text = text.replace(before.name, after.name)
        file.unlink()
        target.write_text(json.dumps(json.loads(text) | ({} if has_log else {"metadata-log": []})))
    return new


@pytest.mark.parametrize("has_log", [True, False])
@pytest.mark.parametrize("pattern", ["v{n}-{id}", "{id}", "table-{id}"])
def test_metadata_files_may_have_any_names(path, prepared, pattern, has_log):
    files = with_a_deleted_row(path, pattern, has_log)
    assert xs(prepared(path)) == [1, 3]
    (path / "metadata/version-hint.text").write_text(files[-1].name.split(".")[0])
    assert xs(prepared(path)) == [1, 3]


@pytest.mark.parametrize("rival", ["table-uuid", "current-snapshot-id", "hint"])
def test_unnumbered_files_that_each_have_a_claim_are_refused(path, prepared, rival):
    *_, before, last = with_a_deleted_row(path, "{id}")
    if rival == "hint":
        (path / "metadata/version-hint.text").write_text(before.name)
    else:
        value = str(uuid.uuid4()) if rival == "table-uuid" else 7
        other = json.loads(last.read_text()) | {rival: value}
        other["last-updated-ms"] -= 1
        (path / "metadata/other.metadata.json").write_text(json.dumps(other))
    with pytest.raises(BatchwireError, match=r"may be current. Set `path`"):
        prepared(path)
    assert xs(prepared(last)) == [1, 3]
