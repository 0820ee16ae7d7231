"""Folders whose data would be wrong, or a sidecar, if their files were read as they are."""

import json
import re

import pytest

from batchwire import BatchwireError
from support.folders import found, lines, write
from support.processes import run, succeed
from support.servers import BATCHWIRE, FREE_PORTS, get, serve_all

COCO = json.dumps(
    {"images": [{"id": 1, "file_name": "01.png"}], "annotations": [{"image_id": 1, "bbox": [0]}]}
)

BIG = bytes(1000)

# The files, the files with given content, what the error says, and a format that reads some.
REFUSED = [
    ("index.json shard.00000.mds", {}, "Mosaic MDS", "json"),
    ("train/index.json train/shard.00000.mds.zstd", {}, "Mosaic MDS", "json"),
    ("index.json chunk-0-0.bin", {}, "LitData", "json"),
    ("dataset_info.json features.json a-train.tfrecord-00000-of-00001", {}, "TensorFlow", "json"),
    ("zarr.json c/0", {}, "Zarr", "json"),
    ("x/.zarray x/0.0 notes.txt", {}, "Zarr", "text"),
    ("data.mdb lock.mdb keys.txt", {}, "LMDB", "text"),
    ("images/1.png masks/1.png", {}, "beside their masks.*mask_file_name", "images"),
    ("train/images/1.png train/labels/1.txt", {}, "beside their masks or labels", "images"),
    ("train_images/1.png train_masks/1.png", {}, "beside their masks", "images"),
    ("train/1.png train_masks/1.png test/2.png", {}, "beside their masks", "images"),
    ("train2017/1.png val2017/2.png unlabeled2017/3.png", {"a.json": COCO}, "COCO", "images"),
    ("JPEGImages/1.png Annotations/1.xml", {}, "beside their masks or labels", "images"),
    ("images/01.png", {"annotations/instances.json": COCO}, "COCO.*file_name", "images"),
    ("train2017/01.png val2017/02.png", {"annotations/a.json": COCO}, "COCO", "images"),
    ("01.png", {"_annotations.coco.json": COCO}, "COCO", "images"),
    ("Images/a.png", {"captions.txt": "a.png,A dog\n"}, "list of them, captions.txt", "images"),
    ("yes/a.wav no/b.wav", {"testing_list.txt": "yes/a.wav\nno/b.wav\n"}, "list of", "audio"),
    ("a.png labels.csv", {}, "both csv.*file_name", "images"),
    ("audio/a.wav", {"esc.csv": "filename,y\na.wav,1\n"}, r"1 \.wav.*file_name", "audio"),
    ("wavs/1.wav wavs/2.wav clips.csv", {}, r"2 \.wav.*file_name", "audio"),
    ("a.wav a.txt b.wav b.txt", {}, r"2 \.wav", "audio"),
    ("84-0.wav 84-1.wav", {"84.trans.txt": "84-0 GO\n84-1 ON\n"}, "list of them", "audio"),
    ("i/a.png i/b.png", {"t.parquet": {"path": ["i/a.png", "i/b.png"]}}, r"2 \.png", "images"),
    ("meta.json train.bin", {}, 'format = "tokens"', "json"),
    ("a.h5 b.h5 metadata.csv", {}, r"not read \.h5 files", "csv"),
    ("a.mp4", {"clips.jsonl": lines({"video": "a.mp4"})}, r"not read \.mp4", "jsonl"),
    ("vocab.txt", {"a.tfrecord": BIG}, r"not read \.tfrecord", "text"),
    ("labels.txt", {"train-00000-of-00001": BIG}, "1 other file", "text"),
    ("dataset.json", {"imagesTr/1.nii.gz": BIG}, r"not read \.nii", "json"),
    ("SHA256SUMS.txt", {"00.jsonl.xz": BIG}, r"not read \.xz", "text"),
    ("train.csv", {"a/1.dcm": BIG, "a/2.dcm": BIG}, r"not read \.dcm", "csv"),
    ("submission.csv", {"train.zip": BIG}, r"not read \.zip", "csv"),
    ("tokenizer.json", {"train.bin": BIG, "val.bin": BIG}, 'format = "tokens"', "json"),
    ("info.json", {"corpus.txt": "word\n" * 100}, 'format = "text"', "text"),
]


@pytest.mark.parametrize(
    ("names", "given", "message", "remedy"), REFUSED, ids=[c[0] for c in REFUSED]
)
def test_it_is_refused_by_name_and_format_overrules(tmp_path, names, given, message, remedy):
    write(tmp_path, names, **given)
    with pytest.raises(BatchwireError, match=message):
        found(tmp_path)
    assert found(tmp_path, format=remedy).files


@pytest.mark.parametrize(
    ("names", "name"),
    [(".hoodie/hoodie.properties", "Hudi"), ("snapshot/1 manifest/1 schema/0", "Paimon")],
)
def test_a_table_format_that_is_not_read(tmp_path, s3, names, name):
    write(tmp_path, f"a.parquet {names}")
    s3.upload(tmp_path, name)
    for path in tmp_path, f"s3://{s3.bucket}/{name}":
        with pytest.raises(BatchwireError, match=f"{name} table.*Export"):
            found(path, format="parquet")
        assert len(found(f"{path}/*.parquet").files) == 1


@pytest.mark.parametrize(
    ("names", "given", "served"),
    [
        ("features.csv scaler.pkl", {}, "features.csv"),
        ("labels.csv model.joblib", {}, "labels.csv"),
        ("book.txt", {"chunks.jsonl": lines(*[{"source": "book.txt"}] * 2)}, "chunks.jsonl"),
        ("book.txt", {"chunks.parquet": {"source": ["book.txt"] * 2}}, "chunks.parquet"),
        ("a.wav b.wav", {"corpus.json": lines(*[{"x": 1}] * 99)}, "corpus.json"),
        ("a.wav b.wav", {"corpus.jsonl": lines(*[{"x": 1}] * 99)}, "corpus.jsonl"),
        ("corpus.txt", {"model.h5": BIG, "training_args.bin": b"x"}, "corpus.txt"),
        ("data.csv", {"demo.mp4": BIG}, "data.csv"),
        ("a.png", {"files.txt": "a.png\n"}, "a.png"),
    ],
)
def test_data_is_not_taken_for_a_sidecar(tmp_path, names, given, served):
    assert [file.relative for file in found(write(tmp_path, names, **given)).files] == [served]


def test_a_script_beside_parquet_is_left_out(tmp_path):
    files = found(write(tmp_path, "prepare.py data/train-00000-of-00001.parquet"))
    assert [file.relative for file in files.splits["train"]] == [
        "data/train-00000-of-00001.parquet"
    ]
    assert [file.relative for file in files.left_out] == ["prepare.py"]


def test_settings_that_the_layout_cannot_honour(tmp_path):
    write(tmp_path / "d", "a.png", **{"metadata.parquet": {"file_name": ["a.png"]}})
    tables = {"a": {"path": "d", "mode": "stream"}, "b": {"path": "d", "version": 1}, "c": "d"}
    with serve_all(tmp_path, tables, *FREE_PORTS) as server:
        errors = [info["error"] for info in get(server, "/datasets").json()]
    assert re.search("only plain Parquet.*listed in parquet metadata.*Leave `mode` out", errors[0])
    assert "no versions" in errors[1]
    assert errors[2] is None


def test_inspect_says_what_it_recognised_in_any_locale(tmp_path):
    write(tmp_path / "Zoë", "prepare.py Zoë.md Zoë/1.png Anaïs/1.png")
    command = *BATCHWIRE, "inspect", tmp_path / "Zoë", "--cache-dir", tmp_path / "cache"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run(*command, env=ascii_only)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert "Recognised as images in class folders." in done.stdout
    assert re.search(r"Left out 2 file\(s\): Zo.*md, prepare.py", done.stdout)
    [report] = json.loads(succeed(*command, "--json", env=ascii_only))["datasets"]
    assert (report["name"], report["left_out"]) == ("Zoë", ["Zoë.md", "prepare.py"])
    assert report["classes"] == {"label": ["Anaïs", "Zoë"]}
