"""Each layout and format, divided among shards, against one server."""

import datetime
import json
from posixpath import basename

import datasets
import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import webdataset

from batchwire_proto.errors import BatchwireError
from support import chat, corpus, hub_server, table_formats, token_files
from support.folders import lines, picture, write
from support.rows import save
from support.shard_tables import Fleets


@pytest.fixture
def fleets(tmp_path):
    return Fleets(tmp_path / ".cache")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "d").mkdir()
    return tmp_path / "d"


def column(served, name):
    return [row[name] for row in served.rows]


@pytest.mark.parametrize(
    "names",
    [
        "0.txt 1.txt 2.txt.gz",
        "train-0.csv train-1.csv train-2.csv test-0.csv",
        "a/x.npy a/y.npy b/x.npy b/y.npy c/c/x.npy c/c/y.npy c/x.npy c/y.npy",
        "a/x_train.npy a/y_train.npy b/x_train.npy b/y_train.npy c/x_train.npy c/x_test.npy",
        "k=1/0.parquet k=2/0.parquet k=x/0.parquet",
        "k=01/0.csv k=1/0.csv k=2/j=5/0.csv",
        "k=1/0.parquet k=2/0.parquet k=__HIVE_DEFAULT_PARTITION__/0.parquet",
        "ant/0.png bee/0.png bee/1.png cat/0.png",
        "0.wav ant/0.wav bee/0.wav",
        "train/bee/0.png train/cat/0.png train/dog/0.png val/bee/0.png val/dog/0.png test/0.png",
    ],
)
def test_folders(folder, fleets, names):
    fleets.alike(write(folder, names), (1, 3))


def test_a_partition_that_only_empty_files_make_text(folder, fleets):
    save(write(folder, "k=1/0.parquet") / "k=x/0.parquet", {"x": pa.array([], pa.int64())})
    assert column(fleets.alike(folder, [2])["d"], "k") == [1]


def test_the_arrays_of_a_folder_stay_together(folder, fleets):
    write(folder, "a.npy c.npy")
    with pytest.raises(BatchwireError, match=r"has 1 folder\(s\) of .npy files"):
        fleets.served(folder, 2)
    np.savez(folder / "b.npz", a=[7], c=[8])
    assert fleets.alike(folder, (1, 2))["d"].rows == [{"a": 0, "c": 1}, {"a": 7, "c": 8}]
    (folder / "b.npz").rename(write(folder, "e/") / "e/b.npy")
    assert column(fleets.alike(folder, [2])["d"], "a") == [0, 7]


def test_safetensors(folder, fleets):
    def halves(number, kind):
        values = torch.full((1, 2), number).to(kind)
        safetensors.torch.save_file({"h": values}, folder / f"{number}.safetensors")

    safetensors.torch.save_file({"x": torch.ones(2, 2, 3)}, folder / "0.safetensors")
    halves(1, torch.bfloat16)
    halves(2, torch.bfloat16)
    glob = folder / "*"
    assert b'"bfloat16":true' in fleets.alike(glob)["d"].schema.field("h").metadata[b"batchwire"]
    fleets.alike(glob, (1, 3), types={"h": "float32"})
    halves(2, torch.uint16)
    with pytest.raises(BatchwireError, match="another kind of float"):
        fleets.served(glob, 3)


def test_token_files(folder, fleets):
    for number, (dtype, version) in enumerate([("uint16", 1), ("uint16", 1), ("uint32", 7)]):
        magic = 20240520 if version == 1 else 20240801
        content = token_files.llm_c(range(number, 9), magic, version, dtype)
        write(folder, **{f"{number}.bin": content})
    fleets.alike(folder, (1, 3))
    assert len(fleets.alike(folder, (1, 3), row_length=4)["d"].rows) == 3 + 2 + 2


def test_token_files_with_indexes(folder, fleets):
    for number, dtype in enumerate(["uint16", "int32", "uint16"]):
        token_files.megatron(folder / str(number), [[number, 1], [], [5] * number], dtype)
    assert len(fleets.alike(folder)["d"].rows) == 9


def tars(folder, *samples):
    for number, sample in enumerate(samples):
        with (folder / f"{number}.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
            for key in range(2 * bool(sample)):
                writer.write({"__key__": f"{number}-{key}", **sample})
    return folder


def test_webdataset(folder, fleets):
    samples = [{"jpg": b"a", "cls": 1}, {}, {"png": b"b", "cls": 2}]
    fleets.alike(tars(folder, *samples), rename={"jpg": "image", "png": "image"})


@pytest.mark.parametrize(
    "other", [{"cls": 2}, {"cls": 2, "npy": np.float32([2])}], ids=["lacking", "another type"]
)
def test_webdataset_members_that_differ(folder, fleets, other):
    tars(folder, {"cls": 1, "npy": np.int8([1])}, other)
    fleets.alike(folder, [2], on_error="skip")
    fleets.alike(folder, (1, 2), columns=["cls"])


def test_saved_and_cached_datasets(tmp_path, folder, fleets):
    features = datasets.Features({"y": datasets.ClassLabel(names=["b", "a"])})
    rows = datasets.Dataset.from_dict({"y": [0, 1, 1, 0, 1, 0]}, features)
    both = datasets.DatasetDict(train=rows, test=rows.select([1]))
    both.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    assert list(fleets.alike(folder)) == ["d/train", "d/test"]
    cache = write(tmp_path / "c", **{"dataset_info.json": json.dumps({"splits": {}})})
    for path in folder.glob("*/*.arrow"):
        path.rename(cache / path.name.replace("data", f"json-{path.parent.name}"))
    assert len(fleets.alike(cache, [3])["d/train"].rows) == 6


def test_a_repository_whose_splits_share_a_file(tmp_path, monkeypatch, fleets):
    splits = [{"split": "all", "path": "*.parquet"}, {"split": "few", "path": "2.parquet"}]
    files = {f"{number}.parquet": hub_server.parquet(x=[number]) for number in range(3)}
    files["README.md"] = hub_server.card({"config_name": "default", "data_files": splits})
    with hub_server.running(monkeypatch, tmp_path) as hub:
        hub.push("data", files)
        fleets.catalog("hf://datasets/owner/data", "1/3").close()
        fetched = {basename(each.target) for each in hub.requests if each.route == "resolve"}
        assert fetched - {"README.md"} <= {"1.parquet", "2.parquet"}
        assert "1.parquet" in fetched
        served = fleets.alike("hf://datasets/owner/data", (1, 2))
    assert [column(each, "x") for each in served.values()] == [[0, 1, 2], [2]]


@pytest.mark.parametrize("kind", table_formats.FORMATS)
def test_tables(tmp_path, fleets, kind):
    writer = table_formats.Writer(kind, tmp_path / "t")
    versions = [writer.append({"x": range(start, start + 3)}) for start in (0, 3, 6)]
    writer.delete("x = 1")
    writer.delete("x = 7")
    assert sorted(column(fleets.alike(writer.path, (1, 3))["d"], "x")) == [0, 2, 3, 4, 5, 6, 8]
    with pytest.raises(BatchwireError, match=r"has 2 data file\(s\), which is fewer than the 3"):
        fleets.served(writer.path, 3, version=versions[1])


def test_deletion_vectors(tmp_path, fleets):
    settings = {"mode": "append", "configuration": {"delta.enableDeletionVectors": "true"}}
    for start in (0, 2):
        deltalake.write_deltalake(tmp_path / "t", pa.table({"x": [start, start + 1]}), **settings)
    first, second = table_formats.delta_actions(tmp_path / "t", "add")
    table_formats.add_deletion_vector(tmp_path / "t", first, [0, 1])
    table_formats.add_deletion_vector(tmp_path / "t", second, [0])
    assert fleets.alike(tmp_path / "t", (1, 2))["d"].rows == [{"x": 3}]


def test_an_iceberg_file_that_is_listed_twice(tmp_path, fleets):
    table = table_formats.iceberg(tmp_path / "t", pa.schema({"x": pa.int64()}))
    path = save(tmp_path / "a.parquet", {"x": [1]})
    for _ in range(2):
        table.add_files([f"file://{path}"], check_duplicate_files=False)
    assert fleets.alike(tmp_path / "t", (1, 2))["d"].rows == [{"x": 1}] * 2


def test_a_table_that_was_made_again_is_another_listing(tmp_path, fleets):
    def listing():
        catalog = fleets.catalog(writer.path, "0/1")
        catalog.close()
        return catalog.ready("d").part.listing

    writer = table_formats.Writer("delta", tmp_path / "t")
    writer.append({"x": [1]})
    before, [log] = listing(), table_formats.delta_commits(writer.path)
    log.write_text(log.read_text().replace(r"\"name\":\"x\"", r"\"name\":\"X\""))
    assert listing() != before


def test_times_that_need_other_units(folder, fleets):
    for number, year in enumerate([2024, 9999]):
        times = {"t": [datetime.datetime(year, 1, 1)]}
        save(folder / f"{number}.parquet", times, use_deprecated_int96_timestamps=True)
    assert fleets.alike(folder, (1, 2))["d"].schema.types == [pa.timestamp("us")]


def test_periods_of_other_lengths(folder, fleets):
    for length in "DM":
        periods = pd.period_range("2024-01", periods=2, freq=length)
        pd.DataFrame({"p": periods}).to_parquet(folder / f"{length}.parquet")
    with pytest.raises(BatchwireError, match="'p' counts periods of one length"):
        fleets.served(folder, 2)


def test_metadata_tables(folder, fleets):
    write(folder, "a/0.png a/spare.png b/0.png b/in/1.png")
    tables = {
        "a/metadata.jsonl": lines({"file_name": "0.png", "n": 1}),
        "b/metadata.jsonl": lines({"file_name": "in/1.png"}, {"file_name": "0.png", "n": 0.5}),
    }
    served = fleets.alike(write(folder, **tables), (1, 2))["d"]
    assert column(served, "image") == [picture(0), picture(3), picture(2)]
    for shard, left_out in [("0/2", ["a/spare.png"]), ("1/2", [])]:
        (catalog := fleets.catalog(folder, shard)).close()
        assert catalog.ready("d").recognised.left_out == left_out


def test_one_metadata_table_for_all_splits(folder, fleets):
    names = ["train/0.png", "train/1.png", "test/0.png"]
    write(folder, " ".join(names), **{"metadata.csv": "\n".join(["file_name", *names])})
    assert [len(each.rows) for each in fleets.alike(folder, [1]).values()] in ([2, 1], [1, 2])
    with pytest.raises(BatchwireError, match=r"1 metadata table\(s\).*a table of its own"):
        fleets.served(folder, 2)


@pytest.mark.parametrize("columns", [None, ["z", "text", "a"]])
def test_tokens_stand_where_their_text_did(tmp_path, folder, fleets, columns):
    save(folder / "0.parquet", {"text": ["w1 w2"], "z": [1]})
    save(folder / "1.parquet", {"a": [1], "text": ["w3"], "z": [2]})
    tokenize = {"tokenizer": str(corpus.tokenizer(tmp_path / "tokenizer.json"))}
    fleets.alike(folder, (1, 2), tokenize=tokenize, columns=columns)


def test_chats(tmp_path, folder, fleets):
    tokenizer = chat.save_tokenizer(tmp_path / "t", chat_template=chat.unmarked(chat.CHATML))
    tokenize = {"tokenizer": str(tokenizer), "chat": True}
    pair = {"prompt": "the", "n": 1, "completion": "cat"}
    write(folder, **{"0.jsonl": lines(pair), "1.jsonl": lines({"a": 1} | pair)})
    served = fleets.alike(folder, (1, 2), tokenize=tokenize | {"column": "completion"})
    assert served["d"].schema.names == ["a", "input_ids", "labels", "n"]
    write(folder, **{"1.jsonl": lines({"messages": chat.turns("the", "cat")})})
    with pytest.raises(BatchwireError, match=r"0\.jsonl, row 0: 'messages' has no messages"):
        fleets.served(folder, 2, tokenize=tokenize)
