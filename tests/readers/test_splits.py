"""Splits in the names of files and folders."""

import gzip

import datasets
import numpy as np
import pytest
from datasets.data_files import get_data_patterns, resolve_pattern

from batchwire import BatchwireError, Dataset
from batchwire_service.ingest.layouts.splits import meaning
from support.folders import found, lines, write
from support.rows import contents, read_table
from support.servers import FREE_PORTS, get, serve


@pytest.mark.parametrize(
    "names",
    [
        "sst2_train.parquet sst2_test.parquet",
        "train.jsonl.gz test.jsonl.gz",
        "train.snappy.parquet dev.snappy.parquet",
        "my-training.csv my-eval.csv my.valid.csv",
        "c4-train.00000-of-01024.json.gz c4-train.00001-of-01024.json.gz c4-validation.0.json.gz",
        "train2017/a.csv train2017/b.csv val2017/a.csv",
        "v1/set_train/a.txt v1/set_testing/a.txt",
        "data/train_sft-00000-of-00001.jsonl data/gen-00000-of-00001.jsonl",
        "train.csv test_a.csv test_b.csv sample_submission.csv",
        "lang=en/train.csv lang=en/test.csv",
        "train/test_1.csv train/2.csv test/train_1.csv",
    ],
)
def test_splits_are_those_that_datasets_finds(tmp_path, names):
    write(tmp_path / "d", names)
    expected = {
        meaning(str(split)): {
            path for pattern in patterns for path in resolved(pattern, tmp_path / "d")
        }
        for split, patterns in get_data_patterns(str(tmp_path / "d")).items()
    }
    ours = {meaning(s): set(map(str, own)) for s, own in found(tmp_path / "d").splits.items()}
    assert len(ours) > 1
    assert ours == expected


def resolved(pattern, folder):
    try:
        return resolve_pattern(pattern, str(folder))
    except FileNotFoundError:
        return []


@pytest.mark.parametrize(
    ("names", "splits", "warns"),
    [
        ("Train.csv TEST.csv", "test train", False),
        ("train/0.jsonl train/1.jsonl val.jsonl", "train val", False),
        ("train_val.csv test.csv", "test train_val", False),
        ("train_test_split/a_train.csv train_test_split/a_test.csv", "test train", False),
        ("cola/train.csv cola/dev.csv rte/train.csv", "cola/dev cola/train rte/train", False),
        ("x_train.csv a_val.csv b_dev.csv", "train validation", False),
        ("en/train.jsonl fr/train.jsonl", "", False),
        ("data/train-00000-of-00001.jsonl", "", False),
        ("contest.csv strain.csv latest.csv", "", False),
        ("split=train/0.parquet split=test/0.parquet", "", False),
        ("night-train.txt emma.txt", "", False),
        ("developers-00000-of-00001.jsonl books-00000-of-00001.jsonl", "", False),
        ("visits.csv blood_test.csv", "", True),
        ("dev/setup.txt testing/howto.txt guide/a.txt", "", True),
        ("night-train.txt the-test.txt a.txt b.txt c.txt", "", True),
    ],
)
def test_which_names_are_splits(tmp_path, names, splits, warns):
    files = found(write(tmp_path, names))
    assert " ".join(sorted(files.splits)) == splits
    assert len(files.files) == len(names.split())
    assert any("one dataset" in warning for warning in files.warnings) == warns


@pytest.mark.parametrize("names", ["data.csv test.csv", "data.csv data_val.csv data_test.csv"])
def test_held_out_files_never_join_the_others_unasked(tmp_path, names):
    with pytest.raises(BatchwireError, match=r"test.csv, which would be served together"):
        found(write(tmp_path, names))
    (tmp_path / "data.csv").rename(tmp_path / "data_train.csv")
    assert "test" in found(tmp_path).splits


def test_a_glob_is_never_split_but_warns(tmp_path, prepared, caplog):
    write(tmp_path / "d", "a_train.csv a_test.csv")
    assert contents(prepared(tmp_path / "d/*.csv")) == {"x": [1, 0]}
    assert "such as a_test.csv, are served as one dataset" in caplog.text


def test_token_files(tmp_path, prepared):
    write(tmp_path / "d", "train.bin val.bin meta.pkl")
    assert contents(prepared(tmp_path / "d", dtype="uint16", split="val")) == {"input_ids": [1, 1]}


def test_arrays_of_each_split_have_the_same_columns(tmp_path, prepared):
    write(tmp_path / "d", "x_train.npy train_y.npy x_test.npy test_y.npy")
    assert contents(prepared(tmp_path / "d", split="train")) == {"x": [0], "y": [1]}
    assert contents(prepared(tmp_path / "d", split="test")) == {"x": [2], "y": [3]}


def test_arrays_under_two_words_of_one_split_are_both_served(tmp_path, prepared):
    write(tmp_path / "d", "x_train.npy x_eval.npy x_test.npy")
    assert contents(prepared(tmp_path / "d", split="test")) == {"x": [1, 2]}


def test_arrays_of_two_splits_in_one_folder_are_never_one_table(tmp_path, prepared):
    write(tmp_path / "d", "train/x.npy x_train.npy test/x.npy x_test.npy")
    assert contents(prepared(tmp_path / "d", split="train")) == {"x": [0, 1]}
    assert contents(prepared(tmp_path / "d", split="test")) == {"x": [2, 3]}


def test_compressed_arrays_in_splits(tmp_path, prepared):
    for path in list(write(tmp_path / "d", "x_train.npy x_test.npy").iterdir()):
        path.write_bytes(gzip.compress(path.read_bytes()))
        path.rename(f"{path}.gz")
    assert contents(prepared(tmp_path / "d", split="test")) == {"x": [1]}


def test_masks_of_splits_are_columns_beside_arrays_of_their_length(tmp_path, prepared):
    write(tmp_path / "a", "x.npy train_mask.npy test_mask.npy")
    assert contents(prepared(tmp_path / "a")) == {"x": [0], "train_mask": [1], "test_mask": [2]}
    write(tmp_path / "b", "x_train.npy x_test.npy", **{"classes.npy": np.arange(3)})
    assert contents(prepared(tmp_path / "b", split="test")) == {"x": [1]}


def test_splits_are_served_under_their_synonyms_too(tmp_path):
    write(tmp_path / "d", "a_train.csv a_val.csv submission.csv prepare.py")
    with serve(tmp_path, "d", *FREE_PORTS) as server:
        listed = get(server, "/datasets").json()
        assert read_table(Dataset(server.address, "d/validation"))["x"].to_pylist() == [1]
        with pytest.raises(BatchwireError, match="no dataset 'd/test'"):
            Dataset(server.address, "d/test")
        assert "ignoring 2 file(s)" in server.log
    assert [info["name"] for info in listed] == ["d/train", "d/val"]
    for info in listed:
        assert (info["layout"], info["version"], info["left_out_count"]) == ("csv", None, 2)
        assert info["left_out"] == ["prepare.py", "submission.csv"]


def test_the_cache_of_the_datasets_library(tmp_path, prepared):
    rows = {"train": [1, 2], "test": [9], "unsupervised": [5]}
    write(tmp_path, **{f"{s}.jsonl": lines(*({"x": x} for x in own)) for s, own in rows.items()})
    files = {split: str(tmp_path / f"{split}.jsonl") for split in rows}

    def load(**options):
        return datasets.load_dataset("json", cache_dir=str(tmp_path / "hf"), **options)

    load(data_files=files)["train"].map(lambda row: {"x": 10 * row["x"]})
    [derived] = (tmp_path / "hf").rglob("cache-*.arrow")
    for path in derived.parent, tmp_path / "hf":
        assert derived.name in [file.path.name for file in found(path).left_out]
        assert {split: contents(prepared(path, split=split))["x"] for split in rows} == rows
    load(data_files=files["test"])
    with pytest.raises(BatchwireError, match=r"holds 2 datasets or versions.*path of one"):
        found(tmp_path / "hf")


def test_results_of_map_are_left_out_of_datasets_that_were_saved_apart(tmp_path, prepared):
    for split, values in {"train": [1, 2], "test": [9]}.items():
        datasets.Dataset.from_dict({"x": values}).save_to_disk(tmp_path / "d" / split)
        datasets.load_from_disk(tmp_path / "d" / split).map(lambda row: {"x": 0})
    assert contents(prepared(tmp_path / "d", split="train")) == {"x": [1, 2]}


def test_another_tools_info_file_is_not_read(tmp_path):
    write(tmp_path, "a.jsonl", **{"dataset_info.json": "{} // a comment"})
    assert [file.relative for file in found(tmp_path).files] == ["a.jsonl"]
