"""The configurations and splits of a repository on the Hub, with `datasets` as the judge."""

import io
import json
import threading

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from batchwire_service.cache.store import CacheStore
from batchwire_service.config.loading import dataset_settings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.discovery import discover
from batchwire_service.ingest.prepare import Preparer
from support.hub_server import card, parquet, running
from support.rows import contents

URL = "hf://datasets/owner/data"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running(monkeypatch, tmp_path) as server:
        yield server


def found(url, **options):
    return discover(dataset_settings("data", {"path": url, **options}), threading.Event())


@pytest.fixture
def served(tmp_path):
    def served(url, **options):
        settings = dataset_settings("data", {"path": url, **options})
        store = CacheStore(tmp_path / ".cache", 2**40)
        index = Preparer(found(url, **options), settings, store).prepare(lambda _: None)
        tables = {name: split.rows() for name, split in index.splits.items()}
        return {split: contents(table) for split, table in tables.items()}

    return served


def config(name, others=(), **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, **({"data_files": files} if files else {}), **dict(others)}


def png(shade):
    Image.new("L", (2, 2), shade).save(content := io.BytesIO(), "png")
    return content.getvalue()


def test_configurations_have_the_rows_that_datasets_gives(hub, served, tmp_path, monkeypatch):
    names = "data/train-0 data/train-1 data/train-old/0 data/test-0 x/a x/deep/b y/train y/test"
    names += " z/rows top"
    files = {f"{name}.parquet": parquet(name=[name]) for name in names.split()}
    configs = [
        config("default", train="data/train-*", test="data/test-*"),
        config("swapped", test="./data/train-[01].parquet", held_out=["top.parquet", "x/?.*"]),
        config("overlapping", train="x/*", everything="x/**"),
        config("text", {"data_files": "x/**/*.parquet"}),
        config("list", {"data_files": ["data/test-0.parquet", "top.parquet"]}),
        config("both", {"data_dir": "x"}, dev="deep/*"),
        config("named", {"data_dir": "y"}),
        config("unnamed", {"data_dir": "z/"}),
    ]
    files["README.md"] = card(*configs).encode()
    for name, content in files.items():
        (path := tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    hub.push("data", files)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name in (entry["config_name"] for entry in configs):
        theirs = datasets.load_dataset(str(tmp_path / "copy"), name, cache_dir=tmp_path / "theirs")
        assert served(f"{URL}/{name}") == {s: rows.to_dict() for s, rows in theirs.items()}, name
    assert served(URL) == served(f"{URL}/default")
    assert served(f"{URL}/y") == served(f"{URL}/named")
    recognised = found(URL)
    assert recognised.layout == "parquet in Hub configuration(s) default"
    assert len(recognised.left_out) == 7
    [warning] = recognised.warnings
    assert warning.endswith(f"give a path such as {URL}/swapped.")
    with pytest.raises(DataError, match="Its configurations are default, swapped"):
        found(f"{URL}/swaped")


GLUE = {
    "a/train-00000-of-00001.parquet": parquet(a=[1, 2]),
    "a/test-00000-of-00001.parquet": parquet(a=[3]),
    "b/train-00000-of-00001.parquet": parquet(b=[9]),
}
GLUE_CARD = card(config("a", train="a/train-*", test="a/test-*"), config("b", train="b/train-*"))


@pytest.mark.parametrize("readme", [GLUE_CARD, "# No configurations"], ids=["card", "names"])
def test_unrelated_configurations_are_never_merged(hub, served, readme):
    hub.push("data", GLUE | {"README.md": readme})
    with pytest.raises(DataError, match=f"do not make one table: a, b.* such as {URL}/a.$"):
        served(URL)
    assert served(f"{URL}/a") == {"train": {"a": [1, 2]}, "test": {"a": [3]}}
    assert served(f"{URL}/b") == {"train": {"b": [9]}}


def test_configurations_with_the_same_columns_are_served_together(hub, served):
    files = {"en.jsonl": '{"t": "one"}', "fr/train.jsonl": '{"t": "un"}'}
    files |= {"fr/test.jsonl": '{"t": "deux"}'}
    readme = card(config("default", train="en.jsonl"), config("french", {"data_dir": "fr"}))
    hub.push("data", files | {"README.md": readme})
    assert served(URL) == {
        "default/train": {"t": ["one"]},
        "french/train": {"t": ["un"]},
        "french/test": {"t": ["deux"]},
    }
    hub.push("data", files | {"README.md": readme, "en.jsonl": '{"t": 1}'})
    assert served(URL) == {"train": {"t": [1]}}


def test_the_parquet_branch(hub, served):
    names = "mnli/train-part0 mnli/train-part1 mnli/test_matched mnli/test_mismatched"
    files = {f"{name}/0000.parquet": parquet(n=[n]) for n, name in enumerate(names.split())}
    files["sst2/partial-train/0000.parquet"] = parquet(text=["a"])
    hub.push("data", files, "refs/convert/parquet")
    url = f"{URL}@refs/convert/parquet"
    with pytest.raises(DataError, match=f"such as {url}/mnli"):
        served(url)
    assert served(f"{url}/mnli") == {
        "train": {"n": [0, 1]},
        "test_matched": {"n": [2]},
        "test_mismatched": {"n": [3]},
    }
    assert served(f"{url}/sst2") == {"partial-train": {"text": ["a"]}}


@pytest.mark.parametrize(
    ("names", "path", "splits"),
    [
        ("a b", "", ["train"]),
        ("data/2023/0000 data/2024/0000", "", ["train"]),
        ("train test", "", ["test", "train"]),
        ("test", "", ["test"]),
        ("test/a train/a", "/test", ["test"]),
        ("a b c_test", "", [""]),
        ("train test", "/*.parquet", [""]),
    ],
)
def test_without_a_card_names_tell_the_splits(hub, names, path, splits):
    hub.push("data", {f"{name}.parquet": parquet(n=[1]) for name in names.split()})
    assert sorted(found(URL + path).splits) == splits


def test_images_take_their_splits_from_the_card(hub, served):
    files = {"seen/ant/0.png": png(0), "seen/bee/1.png": png(1), "unseen/bee/2.png": png(2)}
    readme = card(config("default", train="seen/**", test="unseen/**"))
    hub.push("data", files | {"README.md": readme})
    assert served(URL) == {
        "train": {"image": [png(0), png(1)], "label": [0, 1]},
        "test": {"image": [png(2)], "label": [1]},
    }
    tables = {
        "seen/metadata.csv": "file_name,n\nbee/1.png,1\nant/0.png,0\n",
        "unseen/metadata.csv": "file_name,n\nbee/2.png,2\n",
    }
    hub.push("data", files | tables | {"README.md": readme})
    assert served(URL, columns=["image", "n"]) == {
        "train": {"image": [png(1), png(0)], "n": [1, 0]},
        "test": {"image": [png(2)], "n": [2]},
    }


def test_files_that_are_read_together_are_divided_by_their_names(hub, served):
    table = "file_name,n\ntrain/0.png,0\ntest/1.png,1\n"
    readme = card(config("default", train=["*.csv", "train/*"], test=["*.csv", "test/*"]))
    files = {"train/0.png": png(0), "test/1.png": png(1), "metadata.csv": table}
    hub.push("data", files | {"README.md": readme})
    assert {split: rows["n"] for split, rows in served(URL).items()} == {"train": [0], "test": [1]}
    assert "do not fit this layout" in found(URL).warnings[0]
    files = {"README.md": card(config("default", train="x_train.npy", test="x_test.npy"))}
    for number, name in enumerate(["x_train.npy", "x_test.npy"]):
        np.save(content := io.BytesIO(), [number])
        files[name] = content.getvalue()
    hub.push("data", files)
    assert served(URL) == {"train": {"x": [0]}, "test": {"x": [1]}}


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({"sep": "~", "chunksize": 5, "unknown": 1}, b"m~n\n1~2\n"),
        ({"column_names": ["m", "n"]}, b"a,b\nc,d\n"),
        ({"skiprows": 1, "header": 0, "quotechar": '"'}, b"x,y\nm,n\na,b\n"),
        ({"quoting": 3}, b'm,n\n"a",b\n'),
        ({"encoding": "cp1251", "delimiter": ";", "decimal": ","}, b"m;n\n\xe0\xe1;1,500\n"),
    ],
)
def test_a_cards_reader_options_are_applied(hub, served, options, content):
    hub.push(
        "data", {"README.md": card(config("default", options, train="*.csv")), "a.csv": content}
    )
    names = {"column_names": "names"}
    known = {names.get(k, k): v for k, v in options.items() if k not in ("chunksize", "unknown")}
    # `datasets` hands these options to pandas.
    assert served(URL) == {"train": pd.read_csv(io.BytesIO(content), **known).to_dict("list")}


@pytest.mark.parametrize(
    "options",
    [{"comment": "%"}, {"index_col": 0}, {"sep": "::"}, {"header": 2}, {"usecols": ["m"]}],
)
def test_a_cards_option_that_cannot_be_applied_is_refused(hub, options):
    hub.push(
        "data", {"README.md": card(config("default", options, train="*.csv")), "a.csv": "m\n1"}
    )
    with pytest.raises(DataError, match=f"The card of .*(`{min(options)}`.*glob|`columns`)"):
        found(URL)


def test_a_setting_overrules_the_card_and_no_file_is_left_out(hub, served):
    readme = card(config("default", {"sep": "|"}, train="*.csv"))
    hub.push("data", {"README.md": readme, "a.csv": "m~n\n1~2\n"})
    assert served(URL, delimiter="~") == {"train": {"m": [1], "n": [2]}}
    hub.push("data", {"README.md": readme, "a.csv": "m|n\n1|2\n", "_b.csv": "m|n\n3|4\n"})
    with pytest.raises(DataError, match=r"also _b.csv, which may hold rows"):
        found(URL)


def test_a_standalone_file_overrides_the_card(hub, served):
    files = {"README.md": card(config("a", train="a.csv")), "a.csv": "n\n1\n", "b.csv": "n\n2\n"}
    hub.push("data", files | {".huggingface.yaml": json.dumps({"configs": [config("a", x="b*")]})})
    assert served(URL) == {"x": {"n": [2]}}


@pytest.mark.parametrize(
    ("readme", "message"),
    [
        ("---\nconfigs: [\n---\n", "Cannot read the `configs` in .*README.md"),
        ("---\r\nconfigs: a\r\n---\r\n", "'a' should be a list"),
        (card({"data_files": "a.csv"}), "no `config_name`"),
        (card(config("a", {"data_files": [{"train": "a.csv"}]})), "a `split` and a `path`"),
        (card(config("a", {"data_files": [{"split": "x", "path": "*"}] * 2})), "a split twice"),
        (card(config("a", train="a.csv", test="b.csv")), "no file .* split 'test'"),
        (card(config("a", train=["a.csv", "b.csv"])), "no file .* b.csv"),
        (card(config("a", {"data_dir": "nowhere"})), "no file .* configuration 'a'"),
        (card(config("a", train="a.csv", test="*.md")), "'test' has only others, such as README"),
    ],
)
def test_a_wrong_card_is_an_error_and_a_glob_gets_round_it(hub, served, readme, message):
    hub.push("data", {"README.md": readme, "a.csv": "n\n1\n", "a.txt": "a"})
    with pytest.raises(DataError, match=f"{message}.* with a glob"):
        served(URL)
    assert served(f"{URL}/*.csv") == served(f"{URL}/a.csv") == {"": {"n": [1]}}
