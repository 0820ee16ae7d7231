"""Values arrive unchanged, from real files and from random ones."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Arrays, Dataset, Loader, Tensors
from support.random_tables import random_table
from support.reference import assert_batch, assert_same_rows
from support.rows import as_is, ids, public_data, read_table, save
from support.servers import FREE_PORTS, serve, serve_all

SEEDS = range(50)


def layout(batch):
    return {
        key: layout(value)
        if isinstance(value, dict)
        else (getattr(value, "dtype", 0), getattr(value, "ndim", 0))
        for key, value in batch.items()
    }


def assert_served(address, name, table, batch_size):
    """As record batches and as tensors, shuffled."""
    dataset = Dataset(address, name, row_ids=True)
    assert len(dataset) == len(table)
    assert_same_rows(read_table(dataset).drop_columns("row_id"), table)
    layouts = []
    for collate_fn in (None, lambda batch: Tensors()(batch)):
        for batch in Loader(dataset, batch_size, shuffle=True, collate_fn=collate_fn):
            assert_batch(batch, pa.concat_tables(table[i : i + 1] for i in ids([batch], "row_id")))
            layouts.append(layout(batch))
    assert all(found == layouts[0] for found in layouts)


def test_every_file_of_parquet_testing(tmp_path):
    files = {path.stem: path for path in public_data("parquet-testing").glob("*.parquet")}
    assert len(files) > 50
    # pyarrow lets its times overflow. tests/readers/test_timestamps.py has the right ones.
    del files["int96_from_spark"]
    with serve_all(tmp_path, files) as server:
        for name, path in files.items():
            table = pq.read_table(path)
            assert_served(server.address, name, table, max(2, len(table) // 5))


@pytest.fixture(scope="module")
def random_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    paths = {
        str(seed): save(
            folder / f"{seed}.arrow", random_table(random.Random(seed)), max_chunksize=11
        )
        for seed in SEEDS
    }
    with serve_all(folder, paths) as server:
        yield server


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_table(random_server, seed):
    assert_served(random_server.address, str(seed), random_table(random.Random(seed)), 7)


def test_cutting_lists_of_deeply_nested_fixed_size_lists():
    cubes = np.arange(60).reshape(5, 3, 2, 2).tolist()
    kind = pa.list_(pa.list_(pa.list_(pa.list_(pa.int64(), 2), 2), 3))
    column = pa.array([cubes[:1], cubes[1:3], cubes[3:]], kind).slice(1)
    assert Arrays(max_length=1)(pa.record_batch({"x": column}))["x"].tolist() == [
        cubes[1:2],
        cubes[3:4],
    ]


def test_a_batch_over_many_frames_and_a_row_in_pieces(tmp_path):
    lengths = [3, 2_000_000, 0, 300_000, 5] * 2
    table = pa.table(
        {
            "id": np.arange(10),
            "ragged": [np.arange(n, dtype=np.int32) + i for i, n in enumerate(lengths)],
            "blob": [bytes([i]) * n for i, n in enumerate(lengths)],
            "maybe": [None, *range(9)],
        }
    )
    with serve(tmp_path, save(tmp_path / "huge.arrow", table), *FREE_PORTS) as server:
        dataset = Dataset(server.address)
        assert read_table(dataset, 4).equals(table)
        for batch in Loader(dataset, 4, shuffle=True, collate_fn=Arrays()):
            for row, i in enumerate(batch["id"]):
                assert batch["ragged_mask"][row].sum() == lengths[i]
                assert np.array_equal(batch["ragged"][row, : lengths[i]], np.arange(lengths[i]) + i)
                assert not batch["ragged"][row, lengths[i] :].any()
                assert batch["blob"][row] == bytes([i]) * lengths[i]
                assert batch["maybe_mask"][row] == (i > 0)


def test_over_2_gib_of_strings_in_one_column(tmp_path):
    words = pa.array([letter * 2**18 for letter in "abc"])
    rows = np.arange(8400)
    column = pa.DictionaryArray.from_arrays((rows % 3).astype(np.int32), words)
    path = save(tmp_path / "text.parquet", {"id": rows, "text": column}, store_schema=False)
    with serve(tmp_path, path, *FREE_PORTS) as server:
        seen = []
        for batch in Loader(Dataset(server.address), 50, shuffle=True, collate_fn=as_is):
            assert batch["text"].equals(words.take(batch["id"].to_numpy() % 3))
            seen += batch["id"].to_pylist()
    assert sorted(seen) == rows.tolist()


def test_dense_frames_that_are_made_from_earlier_ones(tmp_path):
    random = np.random.default_rng(0)
    cubes = random.integers(256, size=(9000, 3, 9, 37), dtype=np.uint8)
    columns = {f"f{i}": random.random(9000, np.float32) for i in range(20)} | {
        "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "byte": cubes[:, 0, 0, 0],
        "even": list(random.random((9000, 5))),
    }
    table = pa.table(columns)
    with serve(tmp_path, save(tmp_path / "dense.arrow", table), *FREE_PORTS) as server:
        for names, batch_size in [(None, 7), (None, 4000), (["even", "f3"], 2)]:
            got = read_table(
                Dataset(server.address, columns=names, row_ids=True), batch_size, shuffle=True
            )
            expected = table.select(names or table.column_names).take(got["row_id"])
            assert got.drop_columns("row_id").equals(expected)
        loader = Loader(Dataset(server.address, row_ids=True), 7, shuffle=True, collate_fn=Arrays())
        for batch in loader:
            assert np.array_equal(batch["cube"], cubes[batch["row_id"]])
            assert np.array_equal(batch["f19"], columns["f19"][batch["row_id"]])


def test_many_narrow_columns_in_any_selection(tmp_path):
    kinds = [np.int8, np.int16, np.float32, np.float32, np.int64]
    table = pa.table({f"c{i}": (np.arange(99) + i % 20).astype(kinds[i % 5]) for i in range(200)})
    with serve(tmp_path, save(tmp_path / "wide.parquet", table), *FREE_PORTS) as server:
        for columns in (None, ["c199", "c2", "c4"], table.column_names[::-3]):
            got = read_table(Dataset(server.address, columns=columns))
            assert got.equals(table.select(columns or table.column_names))
