"""Hive partitions, Hugging Face folders, splits, and telling formats apart."""

import io
import threading

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.config.loading import dataset_settings
from batchwire_service.ingest.discovery import discover
from support.rows import contents, save
from support.servers import FREE_PORTS, cli_output, get, serve


def test_hive_partitions(tmp_path, prepared):
    table = pa.table({"x": [1, 2, 3], "year": [2024, 2024, 2025], "city": ["a/b", None, "007"]})
    pq.write_to_dataset(table, tmp_path / "d", partition_cols=["year", "city"])
    pq.write_metadata(table.schema, tmp_path / "d/_common_metadata")
    assert contents(prepared(tmp_path / "d")) == table.take([1, 0, 2]).to_pydict()
    assert contents(prepared(tmp_path / "d", columns=["x"])) == {"x": [2, 1, 3]}
    assert contents(prepared(tmp_path / "d", columns=["year"])) == {"year": [2024, 2024, 2025]}


def test_partition_values_that_are_spelt_apart_stay_apart(tmp_path, prepared):
    for code in ("01", "02"):
        save(tmp_path / f"d/code={code}/0.parquet", {"x": [0]})
    assert contents(prepared(tmp_path / "d"))["code"] == [1, 2]
    assert contents(prepared(tmp_path / "d", types={"code": "string"}))["code"] == ["01", "02"]
    save(tmp_path / "d/code=1/0.parquet", {"x": [0]})
    assert contents(prepared(tmp_path / "d"))["code"] == ["01", "1", "02"]


def test_data_with_a_common_name_is_not_clutter(tmp_path, prepared):
    for name in ("city", "state"):
        (tmp_path / f"{name}.json").write_text(f'{{"x": "{name}"}}')
    assert contents(prepared(tmp_path)) == {"x": ["city", "state"]}


@pytest.fixture(scope="module")
def hub():
    def split(labels, tokens, score):
        columns = {
            "image": [Image.new("L", (3, 2), label) for label in labels],
            "label": labels,
            "tags": [[label] for label in labels],
            "grid": np.arange(6.0 * len(labels)).reshape(-1, 2, 3),
            "tokens": tokens,
            "score": score,
            "source": [f"s{label}" for label in labels],
        }
        return datasets.Dataset.from_dict(columns, features)

    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=["zebra", "ant", "moth"]),
        tags=datasets.Sequence(datasets.ClassLabel(names=["O", "B", "I"])),
        grid=datasets.Array2D((2, 3), "float32"),
        tokens=datasets.Sequence(datasets.Value("int32")),
        score=datasets.Value("float64"),
        source=datasets.Value("string"),
    )
    train = split([1, 2, 2], [[1], [2, 3], []], [None, 1.0, 2.0])
    return datasets.DatasetDict(train=train, test=split([0], [[4]], [3.0]))


def to_disk(hub, folder):
    hub.save_to_disk(folder, num_shards={"train": 2, "test": 1})
    # `map` leaves its result beside the data.
    datasets.load_from_disk(folder)["train"].map(lambda row: {"label": 0})
    assert list(folder.glob("train/cache-*.arrow"))


def as_on_the_hub(hub, folder):
    for name, split in hub.items():
        split.to_parquet(folder / f"data/{name}-00000-of-00001.parquet")
    (folder / "README.md").write_text("# A dataset")


@pytest.mark.parametrize("write", [to_disk, as_on_the_hub])
def test_a_hugging_face_folder(tmp_path, hub, write):
    write(hub, tmp_path / "zoo")
    (tmp_path / "batchwire.toml").write_text(
        '[datasets.zoo]\npath = "zoo"\nencode = ["source", "label"]'
    )
    with serve(tmp_path, *FREE_PORTS) as server:
        listed = {info["name"]: info["rows"] for info in get(server, "/datasets").json()}
        assert listed == {"zoo/train": 3, "zoo/test": 1}
        assert get(server, "/datasets/zoo/test").json()["rows"] == 1
        with pytest.raises(BatchwireError, match=r"several splits.*'zoo/train'"):
            Dataset(server.address, "zoo")
        train, test = (Dataset(server.address, f"zoo/{split}") for split in ("train", "test"))
        first, second = (Loader(split, 3).batch_at(0) for split in (train, test))
        assert "zoo/test" in cli_output("inspect", server.address)
    assert train.schema.equals(test.schema, check_metadata=True)
    assert test.classes == {
        "label": ["zebra", "ant", "moth"],
        "tags": ["O", "B", "I"],
        "source": ["s0", "s1", "s2"],
    }
    assert list(first) == list(second)
    assert {"tokens_mask", "score_mask"} == {key for key in second if key.endswith("mask")}
    assert (first["label"].tolist(), first["source"].tolist()) == ([1, 2, 2], [1, 2, 2])
    assert first["grid"].tolist() == np.arange(18).reshape(3, 2, 3).tolist()
    assert [Image.open(io.BytesIO(image)).getpixel((0, 0)) for image in first["image"]] == [1, 2, 2]


def test_one_saved_dataset_has_no_splits(tmp_path, hub, prepared):
    hub["train"].save_to_disk(tmp_path / "d")
    assert contents(prepared(tmp_path / "d"))["label"] == [1, 2, 2]
    next((tmp_path / "d").glob("*.arrow")).unlink()
    with pytest.raises(BatchwireError, match=r"lacks data-00000-of-00001.arrow"):
        prepared(tmp_path / "d")


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("train.parquet test.parquet", "test train"),
        ("train/0.parquet validation/0.parquet", "train validation"),
        ("data/train_sft-00000-of-00001.parquet data/gen-00000-of-00001.parquet", "gen train_sft"),
        ("en/train-00000-of-00001.parquet fr/train-00000-of-00001.parquet", "en/train fr/train"),
        ("data/train-00000-of-00001.parquet", "train"),
        ("train.parquet", ""),
        ("train-0.parquet train-1.parquet", ""),
        ("part-00000-of-00002.parquet part-00001-of-00002.parquet", ""),
        ("train.parquet other.parquet", ""),
        ("year=1/train.parquet year=2/train.parquet", ""),
    ],
)
def test_which_folders_have_splits(tmp_path, files, splits):
    for name in files.split():
        save(tmp_path / name, {"x": [1]})
    found = discover(dataset_settings("d", {"path": str(tmp_path)}), threading.Event())
    assert " ".join(found.splits) == splits


def test_formats_that_share_a_folder(tmp_path, prepared, caplog):
    save(tmp_path / "a.parquet", {"x": [1]})
    (tmp_path / "stats.json").write_text('{"mean": 1}')
    assert contents(prepared(tmp_path)) == {"x": [1]}
    assert "stats.json" in caplog.text
    np.save(tmp_path / "y.npy", np.array([2]))
    with pytest.raises(BatchwireError, match=r"y.npy, and also a.parquet.*format = "):
        prepared(tmp_path)
    assert contents(prepared(tmp_path, format="npy")) == {"y": [2]}


def test_format_overrules_the_suffix(tmp_path, prepared):
    with (tmp_path / "x.dat").open("wb") as file:
        np.save(file, np.array([2]))
    with pytest.raises(BatchwireError, match="`format`"):
        prepared(tmp_path)
    assert contents(prepared(tmp_path, format="npy")) == {"x.dat": [2]}
