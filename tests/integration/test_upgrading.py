"""Folders as the first release read them: unchanged where it was right, else by a way back."""

import pytest

from support import corpus
from support.folders import lines, write
from support.releases import Code, NoHistoryError
from support.servers import FREE_PORTS, get, serve, toml

LISTED = {"metadata.json": lines({"file_name": "a.png", "y": 1})}
CHAT_MODEL = {"a.jsonl": lines({"text": "w0 w1"})}
LABELLED = {"a.parquet": {"input_ids": [[1, 2]], "labels": [[-100, 2]]}}
PACK = {"length": 4, "end_token": 0}
# What some cases are served with, then as now.
SETTINGS = {
    "chat_model": {"tokenize": "tokenizer.json", "pack": 4},
    "labels": {"pack": PACK},
    "ended": {"pack": PACK},
}

# The files, those with given content, and the settings under which today's code reads the same.
CASES = {
    "shards": ("part-0.parquet part-1.parquet stats.json logo.png", {}, {}),
    "hub": ("data/train-00000-of-00001.parquet data/val-00000-of-00001.parquet", {}, {}),
    "partitions": ("split=train/0.parquet split=test/0.parquet", {}, {}),
    "one_split": ("en/train.jsonl fr/train.jsonl", {}, {}),
    "books": ("night-train.txt the-test.txt a.txt b.txt c.txt jingle.wav", {}, {}),
    "model": ("data.csv model.pt prepare.py", {}, {}),
    "called_metadata": ("metadata.csv prepare.py archive.zip", {}, {}),
    "columns": ("x.npy y.npy", {}, {}),
    "graph": ("x.npy train_mask.npy test_mask.npy", {}, {}),
    "classes": ("car/1.png empty/ test_tube/1.png train/1.png classes.txt", {}, {}),
    "nested": ("a/x/1.png a/y/1.png b/x/1.png 0.png", {}, {}),
    "masked": ("with_mask/1.png without_mask/1.png", {}, {}),
    "captioned": ("a.png a.txt b.png b.txt", {}, {}),
    "named_splits": ("sst2_train.parquet sst2_test.parquet", {}, {"path": "*"}),
    "text_splits": ("train.jsonl.gz test.jsonl.gz", {}, {"path": "*"}),
    "array_splits": ("x_train.npy x_test.npy", {}, {"path": "*"}),
    "cache": (
        "json-train.arrow json-test.arrow cache-65c8.arrow dataset_info.json",
        {},
        {"path": "*"},
    ),
    "image_splits": ("train/ant/1.png train/bee/1.png val/ant/1.png", {}, {"path": "*"}),
    "val": ("ant/1.png bee/ cat/1.png", {}, {"path": "*"}),
    "listed": ("a.png", LISTED, {"format": "images"}),
    "listed_in_parquet": (
        "a.png",
        {"metadata.parquet": {"file_name": ["a.png"]}},
        {"format": "parquet"},
    ),
    "masks": ("images/1.png masks/1.png", {}, {"format": "images"}),
    "sidecar": ("a.wav b.wav clips.csv", {}, {"format": "csv"}),
    "sidecar_splits": ("a.wav b.wav train.csv test.csv", {}, {"path": "*", "format": "csv"}),
    "audio": ("a.wav b.wav notes.txt", {}, {"format": "text"}),
    "mds": ("index.json shard.00000.mds", {}, {"format": "json"}),
    "quotes": ("", {"a.tsv": 'x\ty\n1\t"a\n2\tb"\n3\tc\n'}, {"quoting": True}),
    "chat_model": ("", CHAT_MODEL, {"pack": {"length": 4, "end_token": corpus.END}}),
    "labels": ("", LABELLED, {"pack": PACK | {"carry": False}}),
    "ended": ("", {"a.parquet": {"input_ids": [[1, 0], [2]]}}, {}),
    "hudi": (".hoodie/hoodie.properties a.parquet", {}, {"path": "*"}),
}


def fingerprints(folder, datasets, env):
    tables = [f"{name} = {toml(settings)}" for name, settings in datasets.items()]
    (folder / "batchwire.toml").write_text("\n".join(["[datasets]", *tables]))
    with serve(folder, *FREE_PORTS, env=env) as server:
        listed = get(server, "/datasets").json()
    assert [info["error"] for info in listed if info["error"]] == []
    return {info["name"]: info["fingerprint"] for info in listed}


def test_each_folder_can_give_its_old_rows_and_fingerprint(tmp_path, tmp_path_factory):
    try:
        release = Code.of_commit("51425d5", tmp_path_factory.mktemp("release"))
    except NoHistoryError as error:
        pytest.skip(str(error))
    then, now = {}, {}
    corpus.tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "w9"}')
    for name, (names, given, way_back) in CASES.items():
        write(tmp_path / name, names, **given)
        then[name] = {"path": name} | SETTINGS.get(name, {})
        now[name] = then[name] | way_back | {"path": f"{name}/{way_back.get('path', '')}"}
    assert fingerprints(tmp_path, now, {}) == fingerprints(tmp_path, then, release.env)
