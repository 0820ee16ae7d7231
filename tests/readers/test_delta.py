"""Delta Lake tables."""

import datetime
import json
import shutil
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from batchwire import BatchwireError
from support.rows import as_arrow, contents, save
from support.table_formats import add_deletion_vector, delta_actions, delta_commit, delta_commits

NESTED = {
    "struct": [{"a": 1, "deep": [{"b": "x"}, None]}, None, {"a": None, "deep": None}],
    "list": [[[1.5], None], [], None],
    "map": pa.array(
        [[("k", {"c": 1})], None, []], pa.map_(pa.string(), pa.struct({"c": pa.int8()}))
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t"


def change_schema(path, change):
    described = delta_actions(path, "metaData")[-1]
    schema = json.loads(described["schemaString"])
    change(schema["fields"])
    delta_commit(path, {"metaData": described | {"schemaString": json.dumps(schema)}})


def test_rows_come_as_written_before_and_after_a_checkpoint(path, prepared):
    for x in range(6):
        write_deltalake(path, pa.table({"x": [x]}), mode="append")
    assert contents(prepared(path)) == {"x": [0, 1, 2, 3, 4, 5]}
    DeltaTable(path).create_checkpoint()
    for commit in delta_commits(path)[:-1]:
        commit.unlink()
    assert contents(prepared(path, columns=["x"])) == {"x": [0, 1, 2, 3, 4, 5]}
    with pytest.raises(BatchwireError, match=r"no version 2\. Choose from '5'\."):
        prepared(path, version=2)


def test_a_log_with_a_gap_is_refused(path, prepared):
    for x in range(3):
        write_deltalake(path, pa.table({"x": [x]}), mode="append")
    delta_commits(path)[1].unlink()
    with pytest.raises(BatchwireError, match="commits are missing"):
        prepared(path)


@pytest.mark.parametrize("mode", ["none", "name", "id"])
def test_partitions_and_nested_columns_keep_their_values(mode, path, prepared):
    partitions = {
        "text": ["007", "a b%20/=é", None],
        "day": [datetime.date(2020, 1, 2)] * 2 + [None],
        "time": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)] * 3,
        "flag": [True, False, None],
        "price": [Decimal("1.50")] * 3,
        "small": pa.array([-1, 0, 1], pa.int16()),
    }
    rows = pa.table({"x": [0, 1, 2]} | partitions | NESTED)
    mapping = {"delta.columnMapping.mode": mode}
    write_deltalake(path, rows, partition_by=list(partitions), configuration=mapping)
    assert as_arrow(prepared(path)).sort_by("x").to_pylist() == rows.to_pylist()
    assert sorted(contents(prepared(path, columns=["small"]))["small"]) == [-1, 0, 1]


def test_mapped_columns_may_swap_names_or_be_dropped_and_added(path, prepared):
    rows = pa.table({"a": [1], "b": [2], "c": [3]})
    write_deltalake(path, rows, configuration={"delta.columnMapping.mode": "name"})

    def change(fields):
        fields[0]["name"], fields[1]["name"] = "b", "a"
        fields[2]["metadata"]["delta.columnMapping.physicalName"] = "col-new"

    change_schema(path, change)
    assert contents(prepared(path)) == {"b": [1], "a": [2], "c": [None]}
    assert contents(prepared(path, version=0)) == rows.to_pydict()


def test_added_columns_are_null_in_older_rows(path, prepared):
    write_deltalake(path, pa.table({"s": [{"a": 1}]}))
    newer = pa.table({"s": [{"a": 2, "b": "x"}], "y": [1.5]})
    write_deltalake(path, newer, mode="append", schema_mode="merge")
    assert contents(prepared(path)) == {
        "s": [{"a": 1, "b": None}, {"a": 2, "b": "x"}],
        "y": [None, 1.5],
    }
    assert contents(prepared(path, columns=["y"])) == {"y": [None, 1.5]}


def test_deletion_vectors_are_applied(tmp_path, prepared, s3):
    path, rows = tmp_path / "a b é", pa.table({"x": np.arange(3000), "p": ["a b%"] * 3000})
    for start in (0, 1000, 2000):
        vectors = {"delta.enableDeletionVectors": "true"}
        some = rows.slice(start, 1000)
        write_deltalake(path, some, mode="append", partition_by="p", configuration=vectors)
    first, _, last = delta_actions(path, "add")
    add_deletion_vector(path, first, [0, 15, 16, 500])
    add_deletion_vector(path, last, [999])
    kept = sorted(set(range(3000)) - {0, 15, 16, 500, 2999})
    assert sorted(pa.table(DeltaTable(path).scan())["x"].to_pylist()) == kept
    (tmp_path / "link").symlink_to(path)
    for place in (path, tmp_path / "link", s3.upload(path, f"{tmp_path.name}/a b é")):
        assert contents(prepared(place))["x"] == kept
    assert prepared(path, version=2).rows == 3000
    next(path.glob("deletion_vector_*")).unlink()
    with pytest.raises(BatchwireError, match="Cannot read the Delta table"):
        prepared(path, columns=["x"])


def test_timestamps_as_spark_writes_them(path, prepared):
    times = pa.table({"t": [datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)]})
    write_deltalake(path, times)
    save(
        next(path.glob("*.parquet")),
        times,
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    assert contents(prepared(path)) == times.to_pydict()


def test_a_data_file_with_other_rows_than_the_log_says_is_refused(path, prepared):
    write_deltalake(path, pa.table({"x": [1, 2]}))
    save(next(path.glob("*.parquet")), {"x": [1]})
    with pytest.raises(BatchwireError, match=r"counts 2 rows in .* which holds 1"):
        prepared(path)


@pytest.mark.parametrize("feature", ["fromTheFuture", "variantShredding"])
def test_a_table_feature_that_is_not_read_is_refused(feature, path, prepared):
    write_deltalake(path, pa.table({"x": [1]}))
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    delta_commit(path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(BatchwireError, match=f"(?i){feature}"):
        prepared(path)


def test_a_path_that_the_library_would_misread_is_refused(tmp_path, prepared):
    write_deltalake(tmp_path / "a b", pa.table({"x": [1]}))
    with pytest.raises(BatchwireError, match="Rename the folder"):
        prepared(shutil.copytree(tmp_path / "a b", tmp_path / "a%20b"))


def test_a_store_that_fails_the_library_is_an_error_with_no_secret(path, prepared, s3, s3_proxy):
    write_deltalake(path, pa.table({"x": [1]}))
    url = s3.upload(path, f"{path.parent.name}/t")
    s3_proxy.fault = lambda request: "503" if "/_delta_log/" in request.target else None
    with pytest.raises(BatchwireError, match=f"the Delta table {url}: .*503.*`endpoint`") as caught:
        prepared(url)
    assert s3.access_key not in str(caught.value)
    assert s3.secret_key not in str(caught.value)
