"""What stream mode makes of footers and settings, and what it refuses."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import BatchwireError, Dataset, Loader
from support import corpus, reference
from support.rows import ids, public_data, read_table, save
from support.servers import get, serve_all

MIXED = pa.table(
    {
        "id": range(6),
        "late_null": [1, 2, 3, 4, 5, None],
        "flag": [True, False] * 3,
        "text": pa.array(["a", None, "c", "a", "", "é"]).dictionary_encode(),
        "ragged": [[[1], []], [], None, [[2, None]], [[3]], [[4, 5]]],
        "even": [[i, i] for i in range(6)],
        "sized": pa.array([[i, i] for i in range(6)], pa.list_(pa.uint8(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24.0).reshape(6, 2, 2)),
        "struct": [{"a": i, "b": None if i == 4 else 0.5} for i in range(6)],
        "map": pa.array([[("k", i)] for i in range(6)], pa.map_(pa.string(), pa.int16())),
    }
)


def jpeg(damaged):
    pixels = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    data = file.getvalue()
    return data[:1500] + data[-2:] if damaged else data


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    mixed = save(folder / "mixed.parquet", MIXED, row_group_size=2)
    plain = save(folder / "plain.parquet", corpus.table(), row_group_size=8)
    save(folder / "parts/year=2023/a.parquet", {"id": pa.array([0, 1], pa.int32()), "x": [1.5, 2]})
    save(folder / "parts/year=2024/a.parquet", {"id": [2]})
    save(folder / "parts/year=2024/empty.parquet", {"id": pa.array([], pa.string())})
    save(folder / "hub/train.parquet", {"x": [1, 2]})
    save(folder / "hub/test.parquet", {"x": [None, 3]})
    pictures = {"id": range(4), "image": [jpeg(False), jpeg(True), None, jpeg(False)]}
    pictures = save(folder / "pictures.parquet", pictures, row_group_size=1)
    cut = save(folder / "cut.parquet", MIXED)
    cut.write_bytes(cut.read_bytes()[:-20])
    uuids = {"x": pa.array([bytes(16)], pa.uuid())}
    datasets = {
        "mixed": {"path": mixed, "window": 1},
        "other window": {"path": mixed, "window": 2},
        "moved": {
            "path": save(folder / "else/mixed.parquet", MIXED, row_group_size=2),
            "window": 1,
        },
        "no counts": {"path": save(folder / "bare.parquet", {"x": [1]}, write_statistics=False)},
        "uuid": {"path": save(folder / "uuid.parquet", uuids, store_schema=False)},
        "empty": {"path": save(folder / "empty.parquet", MIXED.slice(0, 0))},
        "parts": {"path": folder / "parts"},
        "hub": {"path": folder / "hub"},
        "shaped": {
            "path": mixed,
            "rename": {"even": "x"},
            "columns": ["x", "text"],
            "types": {"x": "float32"},
            "shape": {"x": [1, 2]},
            "encode": {"text": ["é", "a", "c", ""]},
        },
        "stray": {"path": plain, "encode": {"kind": ["ant"]}},
        "pictures": {"path": pictures, "image": {"center_crop": 8}},
        "no vocabulary": {"path": plain, "encode": ["kind"]},
        "tokenize": {"path": plain, "tokenize": "tokenizer.json"},
        "pack": {"path": plain, "pack": 8},
        "skip": {"path": plain, "on_error": "skip"},
        "no size": {"path": pictures, "image": True},
        "arrow": {"path": save(folder / "table.arrow", {"x": [1]})},
        "cut": {"path": cut},
    }
    with serve_all(folder, {n: d | {"mode": "stream"} for n, d in datasets.items()}) as server:
        yield server


def test_keys_come_from_all_footers_and_values_are_exact(streaming):
    dataset = Dataset(streaming.address, "mixed")
    reference.assert_same_rows(read_table(dataset, 4), MIXED)
    for batch in Loader(dataset, 1, shuffle=True):
        reference.assert_batch(batch, MIXED.drop_columns("tensor").take(batch["id"].tolist()))
        masks = {key for key in batch if key.endswith("_mask")}
        assert masks == {"late_null_mask", "ragged_mask", "even_mask"}
        assert set(batch["struct"]) == {"a", "b", "b_mask"}
        assert batch["tensor"].shape == (1, 2, 2)


def test_a_column_without_counts_gets_a_mask(streaming):
    (batch,) = Loader(Dataset(streaming.address, "no counts"), 1)
    assert batch["x_mask"].tolist() == [True]


def test_logical_types_need_no_arrow_schema_in_the_file(streaming):
    assert Dataset(streaming.address, "uuid").schema.types == [pa.uuid()]


def test_partitions_and_files_that_differ(streaming):
    expected = {"id": [0, 1, 2], "x": [1.5, 2, None], "year": [2023, 2023, 2024]}
    assert read_table(Dataset(streaming.address, "parts")).to_pydict() == expected
    only = Dataset(streaming.address, "parts", columns=["year"], filters=[("year", "<", 2024)])
    assert [set(batch) for batch in Loader(only, 1)] == [{"year"}] * 2


def test_splits_share_their_masks(streaming):
    (batch,) = Loader(Dataset(streaming.address, "hub/train"), 2)
    assert batch["x_mask"].tolist() == [True, True]


def test_settings_apply(streaming):
    dataset = Dataset(streaming.address, "shaped")
    (batch,) = Loader(dataset, 6)
    assert dataset.classes == {"text": ["é", "a", "c", ""]}
    assert batch["text"].tolist() == [1, -1, 2, 1, 3, 0]
    assert batch["x"].tolist() == [[[i, i]] for i in range(6)]
    assert (set(batch), str(batch["x"].dtype)) == ({"x", "text"}, "torch.float32")


def test_no_rows(streaming):
    assert list(Loader(Dataset(streaming.address, "empty"), 2, shuffle=True)) == []
    none = Dataset(streaming.address, "mixed", filters=[("id", "<", 0)])
    assert list(Loader(none, 2, shuffle=True)) == []


def test_the_fingerprint_follows_the_window_but_not_the_place(streaming):
    mixed, moved, other = (
        Dataset(streaming.address, n) for n in ("mixed", "moved", "other window")
    )
    assert mixed.fingerprint == moved.fingerprint != other.fingerprint


def test_a_selection_keeps_the_rows_that_it_would_when_prepared(get_dataset):
    options = {"filters": [("score", ">", 4)], "split": (0.1, 0.8), "row_ids": True}
    streamed, prepared = (read_table(get_dataset(n, **options)) for n in ("streamed", "plain"))
    assert streamed.to_pydict() == prepared.to_pydict()
    assert 20 < len(streamed) < 40


def test_the_http_routes_show_its_rows(replicas, get_dataset):
    batch = Loader(get_dataset("streamed"), 7, shuffle=True).batch_at(3)
    query = {"step": 3, "batch_size": 7, "shuffle": True}
    shown = get(replicas[0], "/datasets/streamed/batch", params=query).json()
    assert shown["row_ids"] == [row["id"] for row in shown["rows"]] == batch["id"].tolist()
    assert get(replicas[0], "/memory").json()["cache"]["datasets"]["streamed"] > 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no vocabulary", r"column 'kind'.*encode = \{ kind = \[\.\.\.\] \}"),
        ("tokenize", "`tokenize` takes a full pass.*`transform`"),
        ("pack", "`pack` takes a full pass.*leave `mode` out"),
        ("skip", '"skip" takes a full pass'),
        ("no size", "resize = 224"),
        ("arrow", r"table\.arrow is not Parquet"),
        ("cut", r"cut\.parquet: it is cut short"),
    ],
)
def test_refused_at_start(streaming, name, words):
    with pytest.raises(BatchwireError, match=words):
        Dataset(streaming.address, name)


def test_a_bad_value_names_its_file_when_it_is_reached(streaming):
    with pytest.raises(BatchwireError, match=r"'kind' in .*plain\.parquet.*'(bee|cat)' is not in"):
        list(Loader(Dataset(streaming.address, "stray"), 4))


def test_a_bad_image_is_named_and_can_be_filtered_out(streaming):
    loader = Loader(Dataset(streaming.address, "pictures"), 1)
    with pytest.raises(BatchwireError, match=r"pictures\.parquet, row 1\): .*(damaged|cut short)"):
        loader.batch_at(1)
    with pytest.raises(BatchwireError, match=r"pictures\.parquet, row 2\): .*null"):
        loader.batch_at(2)
    good = Dataset(streaming.address, "pictures", filters=[("id", "in", [0, 3])])
    assert ids(Loader(good, 2)) == [0, 3]


def test_files_from_other_writers_give_the_same_rows_in_both_modes(tmp_path):
    paths = sorted(public_data("parquet-testing").glob("*.parquet"))
    # Its dates need `types` in stream mode.
    paths = [path for path in paths if path.stem != "int96_from_spark"]
    modes = {f"{p.stem} {m}": {"path": p, "mode": m} for p in paths for m in ("prepare", "stream")}
    compared = 0
    with serve_all(tmp_path, modes) as server:
        for path in paths:
            expected, got = (
                Dataset(server.address, f"{path.stem} {m}") for m in ("prepare", "stream")
            )
            reference.assert_same_rows(read_table(got), read_table(expected))
            compared += len(got) == pq.read_table(path).num_rows
    assert compared == len(paths) > 10
