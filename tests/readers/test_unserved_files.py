"""Every file in a folder is served, is shown to hold no rows or labels, or is refused by name."""

import gzip
import io
import json
import re
import zipfile

import pytest

from batchwire import BatchwireError
from support.folders import found, lines, write
from support.processes import run, succeed
from support.rows import contents
from support.servers import BATCHWIRE, FREE_PORTS, get, serve_all

COCO = json.dumps(
    {"images": [{"id": 1, "file_name": "01.png"}], "annotations": [{"image_id": 1, "bbox": [0]}]}
)


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "x\n0\n")
    return content.getvalue()


# The files, those with given content, and the one that the error must name.
REFUSED = [
    ("train/1.png", {"train/_classes.csv": "filename,cat\n1.png,1\n"}, "train/_classes.csv"),
    ("01.png", {"_annotations.coco.json": COCO}, "_annotations.coco.json"),
    ("images/01.png", {"annotations/instances.json": COCO}, "annotations/instances.json"),
    ("1.png 2.png", {"_labels/all.csv": "id,y\n1,0\n"}, "_labels/all.csv"),
    ("a.png a.txt b.png b.txt", {}, "a.txt"),
    ("cat.png", {"cat.json": '{"score": 1}'}, "cat.json"),
    ("1.png 1.yaml 2.png 2.yaml", {}, "1.yaml"),
    ("1.png 2.png", {"ground_truth.txt": "0\n1\n"}, "ground_truth.txt"),
    ("1.png 2.png imagelabels.mat", {}, "imagelabels.mat"),
    ("1.png 2.png labels.xlsx", {}, "labels.xlsx"),
    ("1.png 2.heic", {}, "2.heic"),
    ("a.png b.png", {"notes.txt": "a.png cat\nb.png dog\n"}, "notes.txt"),
    ("part1/1.png part2/2.png", {"labels.csv": "id,y\n1,cat\n2,dog\n"}, "labels.csv"),
    ("yes/a.wav no/b.wav", {"testing_list.txt": "yes/a.wav\n"}, "testing_list.txt"),
    ("train/a/1.png test/a/1.png extra/a/1.png", {}, "extra/a/1.png"),
    ("wavs/1.wav wavs/2.wav clips.csv", {}, "clips.csv"),
    ("i/a.png i/b.png", {"t.parquet": {"path": ["i/a.png", "i/b.png"]}}, "t.parquet"),
    ("cat.png dog.png", {"t.csv": "file,y\ncat.png,0\ndog.png,1\n"}, "t.csv"),
    ("a.pdf b.pdf", {"t.csv": "file,y\na.pdf,0\nb.pdf,1\n"}, "a.pdf"),
    ("a.mp4", {"clips.jsonl": lines({"video": "a.mp4"})}, "a.mp4"),
    ("train.csv a/1.dcm", {}, "a/1.dcm"),
    ("train.csv test.csv labels.csv", {}, "labels.csv"),
    ("train.csv", {"train.zip": zipped("1.png")}, "train.zip"),
    ("a.csv _b.csv", {}, "_b.csv"),
    ("0.jsonl 1.jsonl.xz", {}, "1.jsonl.xz"),
    ("0.parquet 1.parquet.part", {}, "1.parquet.part"),
    ("0.parquet 1.orc", {}, "1.orc"),
    ("train.csv test.json", {}, "test.json"),
    ("x.npy labels.txt", {}, "labels.txt"),
    ("x.npy y.pkl", {}, "y.pkl"),
    ("x.npy", {"metadata.json": '[{"y": 1}]'}, "metadata.json"),
    ("x.npy", {"info.json": '{"id1": 0, "id2": 1}'}, "info.json"),
    ("data.parquet model_outputs/embeddings.npy", {}, "data.parquet"),
    ("patients.csv", {"clinical_notes.json": '[{"id": 1}]'}, "clinical_notes.json"),
    ("images/1.png images/2.png", {"labels.csv": "images,y\n1,a\n2,b\n"}, "labels.csv"),
    ("1.png 2.png 3.png", {"classes.json": '{"1": "a", "2": "b", "3": "a"}'}, "classes.json"),
    ("f1.png f1.tex", {}, "f1.tex"),
    ("a.csv", {"a.csv.gz": gzip.compress(b"x\n1\n2\n")}, "a.csv.gz"),
    ("train.bin val.bin input.txt", {}, "train.bin"),
]


@pytest.mark.parametrize(("names", "given", "named"), REFUSED, ids=[c[0] for c in REFUSED])
def test_it_is_refused_by_name_and_all_the_advice_works(tmp_path, names, given, named):
    write(tmp_path, names, **given)
    with pytest.raises(BatchwireError, match=f"and also .*{re.escape(named)}") as refusal:
        found(tmp_path)
    chosen, *others = re.findall(r'format = "(\w+)"', str(refusal.value))
    files = found(tmp_path, format=chosen)
    assert named in [file.relative for file in (*files.files, *files.left_out)]
    for other in others:
        assert named in [file.relative for file in found(tmp_path, format=other).files]
    if glob := re.search(r"as one, give the glob (\S+)\.( |$)", str(refusal.value)):
        assert named in [file.relative for file in found(glob[1]).files]


def test_tokens_beside_their_text_ask_for_a_type(tmp_path):
    write(tmp_path, "train.bin val.bin input.txt")
    with pytest.raises(BatchwireError, match='dtype = "uint16"'):
        found(tmp_path)
    assert list(found(tmp_path, dtype="uint16").splits) == ["train", "val"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("texts.txt labels.txt", "labels.txt and texts.txt"),
        ("news.de.txt news.en.txt", "belong together"),
        ("train.article.txt train.title.txt", "belong together"),
        ("pos/1.txt pos/2.txt neg/1.txt neg/2.txt", "like label=neg"),
    ],
)
def test_text_whose_labels_or_pairs_would_be_lost(tmp_path, names, message):
    with pytest.raises(BatchwireError, match=message):
        found(write(tmp_path, names))
    assert len(found(tmp_path, format="text").files) == len(names.split())


def test_text_that_only_seems_so(tmp_path, prepared):
    write(tmp_path / "a", "train_wiki.txt", **{"train_books.txt": "two\nlines\n"})
    assert prepared(tmp_path / "a").rows == 3
    write(tmp_path / "b", "label=neg/1.txt label=neg/2.txt label=pos/1.txt label=pos/2.txt")
    assert contents(prepared(tmp_path / "b"))["label"] == ["neg", "neg", "pos", "pos"]


NOTES = """
    README.md README.roboflow.txt LICENSE LICENSE-MIT requirements.txt SHA256SUMS md5sum.txt
    prepare.py scripts/run.sh explore.ipynb paper.pdf params.yaml batchwire.toml job.log _SUCCESS
    Thumbs.db data_description.txt notes.txt classes.txt data_dictionary.xlsx model.h5 scaler.pkl
    training_args.bin assets/logo.png demo.mp4 archive.zip Makefile
"""
SETTINGS = {
    "config.json": '{"lr": 0.1, "layers": [{"size": 2}]}',
    "stats.json": '{"mean": [0.5, 0.5]}',
    "dataset-metadata.json": '{"title": "T", "id": "a/b", "licenses": [{"name": "CC0"}]}',
    "download": "#!/bin/sh\n",
    "DONE.flag": "",
}


@pytest.mark.parametrize(
    "names",
    [
        "a.csv b.csv",
        "train.jsonl test.jsonl",
        "data/0.parquet data/1.parquet",
        "x.npy y.npy",
        "yes/1.wav no/1.wav",
        "train/ant/1.png train/bee/1.png val/ant/1.png",
    ],
)
def test_notes_need_no_setting(tmp_path, names):
    write(tmp_path, f"{names} {NOTES}", **SETTINGS)
    assert {file.relative for file in found(tmp_path).files} == set(names.split())


@pytest.mark.parametrize(
    ("names", "given", "served"),
    [
        ("labels.csv model.joblib", {}, "labels.csv"),
        ("notes.csv prepare.py", {}, "notes.csv"),
        ("notes.txt prepare.py", {}, "notes.txt"),
        ("corpus.txt requirements.txt tokenizer.json", {}, "corpus.txt"),
        ("data.csv data.csv.bak confusion.png", {"preprocess.json": '{"size": 2}'}, "data.csv"),
        ("data.csv", {"raw.zip": zipped("raw/data.csv")}, "data.csv"),
        ("pets/a.png pets.tar.gz", {"pets.tar.gz": b"x"}, "pets/a.png"),
        ("0.parquet _temporary/0/1.parquet _committed_12", {}, "0.parquet"),
        ("a.csv", {"manifest.json": '[{"file": "a.csv"}]'}, "a.csv"),
        ("corpus.txt vocab.txt data_description.txt README_zh.txt", {}, "corpus.txt"),
        ("data.csv sample_submission.csv", {"data.csv.gz": gzip.compress(b"x\n0\n")}, "data.csv"),
        ("data.jsonl", {"schema.json": '[{"name": "x"}]'}, "data.jsonl"),
        ("data.csv", {"emotions.txt": "joy\nanger\n"}, "data.csv"),
        ("0.tar", {"sizes.json": '{"0.tar": 5}'}, "0.tar"),
        ("0.tar 0.idx", {}, "0.tar"),
        ("paper.pdf", {"chunks.jsonl": lines(*[{"source": "paper.pdf"}] * 2)}, "chunks.jsonl"),
        ("a.png", {"files.txt": "a.png\n"}, "a.png"),
    ],
)
def test_data_and_what_lies_beside_it(tmp_path, names, given, served):
    write(tmp_path, " ".join(name for name in names.split() if name not in given), **given)
    assert [file.relative for file in found(tmp_path).files] == [served]


def test_notes_and_figures_beside_classes(tmp_path):
    write(tmp_path, "n01/1.png n01/2.png n02/1.png assets/logo.png")
    write(tmp_path, **{"labels.csv": "id,title\nn01,Tench\nn02,Goldfish\n"})
    assert [file.relative for file in found(tmp_path).left_out] == ["assets/logo.png", "labels.csv"]


def test_a_split_that_no_metadata_table_lists(tmp_path):
    write(tmp_path, "train/1.png test/2.png", **{"train/metadata.csv": "file_name\n1.png\n"})
    with pytest.raises(BatchwireError, match=r"also test/2.png"):
        found(tmp_path)


def test_a_file_that_no_column_of_a_metadata_table_can_name(tmp_path):
    write(tmp_path, "a.png scores.csv", **{"metadata.csv": "file_name,y\na.png,1\n"})
    with pytest.raises(BatchwireError, match=r"also scores.csv.*columns = "):
        found(tmp_path)
    assert found(tmp_path, columns=["image", "y"]).files


def test_arrays_that_are_all_numbered_are_no_columns(tmp_path):
    write(tmp_path, "x_0.npy x_1.npy y_0.npy y_1.npy")
    with pytest.raises(BatchwireError, match=r'numbered like shards.*format = "npy"'):
        found(tmp_path)
    assert found(tmp_path, format="npy").files
    assert found(write(tmp_path / "other", "view1.npy view2.npy y.npy")).files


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
