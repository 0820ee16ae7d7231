"""Lance tables."""

import lance
import numpy as np
import pyarrow as pa
import pytest

from support.rows import as_arrow, contents


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


@pytest.mark.parametrize("stable", [False, True])
def test_many_rows_in_many_fragments_come_once_and_in_order(stable, path, prepared):
    x = np.arange(700_000)
    options = {"max_rows_per_file": 30_000, "enable_stable_row_ids": stable}
    lance.write_dataset(pa.table({"x": x}), path, **options).delete("x % 7 = 0")
    assert np.array_equal(as_arrow(prepared(path))["x"], x[x % 7 > 0])


def test_a_tag_names_a_version_with_its_own_columns(path, prepared):
    table = lance.write_dataset(pa.table({"x": [1, 2]}), path)
    table.tags.create("first", 1)
    table.add_columns({"Twice as much": "x * 2"})
    assert contents(prepared(path)) == {"x": [1, 2], "Twice as much": [2, 4]}
    assert contents(prepared(path, version="first")) == {"x": [1, 2]}


def test_vectors_and_tensors_keep_their_shapes(path, prepared):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3), np.float32))
    vectors = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))
    rows = pa.table({"tensor": tensors, "vector": vectors, "s": [{"a": [1]}, None]})
    lance.write_dataset(rows, path)
    served = as_arrow(prepared(path))
    assert served.to_pylist() == rows.to_pylist()
    assert served.schema.types[:2] == rows.schema.types[:2]


def test_blobs_are_their_bytes(tmp_path, prepared):
    blobs = [b"a", b"bb" * 2**16]
    field = pa.field("b", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    older = pa.table([blobs], schema=pa.schema([field]))
    newer = pa.table([lance.blob_array(blobs)], schema=pa.schema([lance.blob_field("b")]))
    for version, rows in ("2.1", older), ("2.2", newer):
        lance.write_dataset(rows, tmp_path / version, data_storage_version=version)
        assert contents(prepared(tmp_path / version)) == {"b": blobs}
