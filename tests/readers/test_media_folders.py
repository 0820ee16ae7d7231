"""Image and audio folders: classes, splits, and metadata tables that list the files."""

import gc

import datasets
import pytest

from batchwire import BatchwireError
from batchwire_proto import column_stats
from support.folders import found, lines, picture, sound, write
from support.rows import contents
from support.servers import FREE_PORTS, get, serve


def labels(table):
    return contents(table)["label"], column_stats.classes(table.schema)["label"]


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{label}/1.png",
        "archive/{split}/{label}/1.png",
        "seg_{split}/seg_{split}/{label}/1.png",
        "{label}/{split}/1.png",
        "{split}_{label}/1.png",
        "{label}/{split}_1.png",
        "{split}/{label}/1.wav",
    ],
)
def test_splits_share_their_classes(tmp_path, prepared, pattern):
    members = ("train", "ant"), ("train", "bee"), ("train", "cat"), ("val", "ant"), ("val", "cat")
    write(tmp_path / "d", " ".join(pattern.format(split=s, label=c) for s, c in members))
    train, val = (prepared(tmp_path / "d", split=split) for split in ("train", "val"))
    assert labels(train) == ([0, 1, 2], ["ant", "bee", "cat"])
    assert labels(val) == ([0, 2], ["ant", "bee", "cat"])
    column, make = ("audio", sound) if "wav" in pattern else ("image", picture)
    assert contents(val)[column] == [make(3), make(4)]


def test_a_class_may_be_called_train(tmp_path, prepared):
    write(tmp_path / "a", "car/1.png test_tube/1.png train/1.png")
    assert labels(prepared(tmp_path / "a")) == ([0, 1, 2], ["car", "test_tube", "train"])
    write(tmp_path / "b", "train/car/1.png train/train/1.png test/train/1.png")
    assert labels(prepared(tmp_path / "b", split="test")) == ([1], ["car", "train"])


def test_two_folders_of_one_split_share_their_classes(tmp_path, prepared):
    write(tmp_path / "a", "train_old/ant/1.png train_new/ant/1.png train_new/bee/ val/bee/1.png")
    assert labels(prepared(tmp_path / "a", split="train")) == ([0, 0], ["ant", "bee"])
    write(tmp_path / "b", "train/1.png test_a/1.png test_b/1.png")
    assert list(contents(prepared(tmp_path / "b", split="test"))) == ["image"]


@pytest.mark.parametrize(
    "names",
    [
        "images/1.png masks/1.png",
        "scans/a.png scans/b.png labels/a.png",
        "train/1.png train_masks/1.png test/2.png",
        "1.png 1_mask.png",
        "img_1.png img_2.png mask_1.png mask_2.png",
        "cat/tom.png cat/tom-seg.png dog/rex.png dog/rex-seg.png",
        "1_before.png 1_after.png 2_before.png 2_after.png",
        "1.jpg 1.png 2.jpg 2.png",
        "clean/1.wav noisy/1.wav",
        "PNGImages/Ped001.png PedMasks/Ped001_mask.png",
        "7f/images/7f.png 7f/masks/c2.png",
    ],
)
def test_files_that_come_in_pairs_are_no_rows(tmp_path, names):
    write(tmp_path, names)
    with pytest.raises(BatchwireError, match=r"come in pairs.*mask_file_name"):
        found(tmp_path)
    name = "audio" if "wav" in names else "images"
    assert len(found(tmp_path, format=name).files) == len(names.split())


@pytest.mark.parametrize(
    "names",
    [
        "cat/1.png cat/2.png dog/1.png dog/2.png",
        "with_mask/1.png without_mask/1.png",
        "target/1.png background/1.png",
        "clean/1.png clean/2.png messy/1.png messy/2.png",
        "2024_beach.png 2024_party.png 2024_dog.png",
        "image1.png 1.png 2.png 3.png",
        "1.png 1_copy.png 2.png 2_copy.png 3.png 4.png 5.png 6.png 7.png",
        "cat.1.png cat.2.png dog.1.png dog.2.png",
    ],
)
def test_names_that_are_alike_by_chance(tmp_path, names):
    assert len(found(write(tmp_path, names)).files) == len(names.split())


def test_a_class_that_training_lacks(tmp_path, prepared):
    folder = write(tmp_path / "d", "train/n1/images/1.png train/n2/images/2.png val/images/3.png")
    with pytest.raises(BatchwireError, match="class 'images' in val, but not in train"):
        found(folder)
    assert list(contents(prepared(folder, split="val", columns=["image"]))) == ["image"]
    listed = {"label": ["n1/images", "n2/images", "images"]}
    assert labels(prepared(folder, split="train", encode=listed))[0] == [0, 1]
    (folder / "val/images/3.png").rename(folder / "val/3.png")
    assert labels(prepared(folder, split="train"))[0] == [0, 1]


def test_splits_with_no_classes(tmp_path, prepared):
    write(tmp_path / "a", "train/1.png test/1.png")
    assert contents(prepared(tmp_path / "a", split="test")) == {"image": [picture(1)]}
    write(tmp_path / "b", "train/ant/1.png train/bee/1.png test/1.png")
    assert labels(prepared(tmp_path / "b", split="test"))[0] == [-1]


def test_a_held_out_split_that_is_served_apart_has_the_classes_of_training(tmp_path, prepared):
    folder = write(tmp_path / "d", "train/ant/1.png train/bee/1.png train/cat/1.png train/asp/")
    write(folder, "val/ant/1.png val/cat/1.png test/cat/1.png test/dog/1.png")
    assert labels(prepared(folder / "train")) == ([0, 1, 2], ["ant", "bee", "cat"])
    assert labels(prepared(folder / "val")) == ([0, 2], ["ant", "bee", "cat"])
    with pytest.raises(BatchwireError, match="'dog' in test, but not in its sibling folder train"):
        found(folder / "test")
    (folder / "train/dog").mkdir()
    for split in "train", "val", "test":
        assert labels(prepared(folder / split))[1] == ["ant", "bee", "cat", "dog"]


def test_other_siblings_that_are_served_apart(tmp_path, prepared, caplog):
    folder, full, partial = tmp_path / "d", "fold1", "fold2"
    write(folder / full, "ant/1.png bee/1.png cat/1.png")
    write(folder / partial, "ant/1.png cat/1.png")
    assert labels(prepared(folder / partial)) == ([0, 1], ["ant", "cat"])
    assert f"differ from those of its sibling folder {full}, in 'bee'" in caplog.text
    caplog.clear()
    shared = {"label": ["ant", "bee", "cat"]}
    assert labels(prepared(folder / partial, encode=shared)) == ([0, 2], shared["label"])
    (folder / partial / "bee").mkdir()
    assert labels(prepared(folder / partial)) == ([0, 2], shared["label"])
    assert labels(prepared(folder / partial, encode=["label"])) == ([0, 2], shared["label"])
    assert labels(prepared(folder / full)) == ([0, 1, 2], shared["label"])
    assert not caplog.text


def test_a_stray_empty_folder_is_no_class(tmp_path, prepared):
    write(tmp_path / "photos", "ant/1.png bee/ cat/1.png")
    assert labels(prepared(tmp_path / "photos")) == ([0, 1], ["ant", "cat"])


def test_classes_in_a_store(tmp_path, s3, prepared):
    write(
        tmp_path / "d",
        "train/ant/1.png train/bee/1.png train/cat/1.png val/ant/1.png val/cat/1.png",
    )
    s3.upload(tmp_path / "d", "insects")
    url = f"s3://{s3.bucket}/insects"
    assert labels(prepared(url, split="val"))[0] == [0, 2]
    s3.filesystem.create_dir(f"{s3.bucket}/insects/train/asp")
    assert labels(prepared(f"{url}/val"))[0] == [0, 2]


TABLES = {
    "metadata.csv": "file_name,text\nsub/b.png,second\n./a.png,first\n",
    "metadata.jsonl": lines(
        {"file_name": "sub/b.png", "text": "second"}, {"file_name": "./a.png", "text": "first"}
    ),
    "metadata.parquet": {"file_name": ["sub/b.png", "./a.png"], "text": ["second", "first"]},
}


# `datasets` leaves a CSV file open.
@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")
@pytest.mark.parametrize("name", TABLES)
def test_a_metadata_table_gives_the_rows_that_datasets_gives(tmp_path, prepared, name):
    folder = write(tmp_path / "d", "a.png sub/b.png unlisted.png", **{name: TABLES[name]})
    theirs = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=tmp_path / "hf")[
        "train"
    ]
    gc.collect()
    ours = contents(prepared(folder))
    assert ours["text"] == list(theirs["text"]) == ["second", "first"]
    assert ours["image"] == [picture(row["image"].getpixel((0, 0))) for row in theirs]
    assert contents(prepared(folder, columns=["image"])) == {"image": [picture(1), picture(0)]}
    assert prepared(folder, image={"resize": 2}).rows == 2
    with pytest.raises(BatchwireError, match="no column 'label'"):
        prepared(folder, columns=["label"])


def test_several_files_to_a_row(tmp_path, prepared):
    rows = lines(
        {"photo_file_name": "a.png", "file_name": "x.wav", "frames_file_names": ["b.png", "a.png"]},
        {"photo_file_name": None, "file_name": "sub\\y.wav", "frames_file_names": None},
        {"photo_file_name": "b.png", "file_name": "z.wav", "frames_file_names": []},
    )
    write(tmp_path / "d", "a.png b.png x.wav sub/y.wav z.wav", **{"metadata.jsonl": rows})
    assert contents(prepared(tmp_path / "d", columns=["photo", "audio", "frames"])) == {
        "photo": [picture(0), None, picture(1)],
        "audio": [sound(2), sound(3), sound(4)],
        "frames": [[picture(1), picture(0)], None, []],
    }


@pytest.mark.parametrize(
    "tables",
    [
        {
            "train/metadata.csv": "file_name,y\nb.png,1\na.png,2\n",
            "test/metadata.csv": "file_name,y\na.png,3\n",
        },
        {"metadata.csv": "file_name,y\ntrain/b.png,1\ntest/a.png,3\ntrain/a.png,2\n"},
    ],
    ids=["a table in each", "one table for all"],
)
def test_listed_files_in_splits(tmp_path, s3, prepared, tables):
    write(tmp_path / "d", "train/a.png train/b.png test/a.png", **tables)
    s3.upload(tmp_path / "d", key := f"listed{len(tables)}")
    for path in tmp_path / "d", f"s3://{s3.bucket}/{key}":
        train, test = (contents(prepared(path, split=split)) for split in ("train", "test"))
        assert (train["y"], train["image"]) == ([1, 2], [picture(1), picture(0)])
        assert (test["y"], test["image"]) == ([3], [picture(2)])


@pytest.mark.parametrize("name", ["gone.png", "../outside.png", "{tmp_path}/outside.png"])
def test_a_row_can_name_only_the_datasets_own_files(tmp_path, prepared, name):
    table = f"file_name,y\na.png,1\n{name.format(tmp_path=tmp_path)},2\n"
    write(tmp_path, "d/a.png outside.png", **{"d/metadata.csv": table})
    with pytest.raises(
        BatchwireError, match=r"metadata.csv, row 1: .*png' is no file of the dataset"
    ):
        prepared(tmp_path / "d")
    skipping = prepared(tmp_path / "d", on_error="skip")
    assert (contents(skipping)["y"], skipping.skipped) == ([1], 1)


def test_a_changed_file_is_read_again(tmp_path, prepared):
    write(tmp_path / "d", "a.png", **{"metadata.csv": "file_name,y\na.png,1\n"})
    assert contents(prepared(tmp_path / "d"))["image"] == [picture(0)]
    (tmp_path / "d/a.png").write_bytes(picture(7))
    assert contents(prepared(tmp_path / "d"))["image"] == [picture(7)]


def test_listed_files_that_fill_several_chunks(tmp_path, prepared):
    files = {f"{n}.wav": bytes([n]) * 3 * 2**20 for n in range(7)}
    write(tmp_path / "d", **files, **{"metadata.jsonl": lines(*({"file_name": n} for n in files))})
    assert contents(prepared(tmp_path / "d"))["audio"] == list(files.values())


def test_a_manifest_of_shards_lists_no_rows(tmp_path):
    write(tmp_path, "a.parquet logo.png", **{"metadata.json": lines({"file_name": "a.parquet"})})
    assert [file.relative for file in found(tmp_path).files] == ["a.parquet"]


def test_a_manifest_beside_a_paper_lists_no_rows(tmp_path):
    write(tmp_path, "a.csv paper.pdf", **{"metadata.json": lines({"file_name": "a.csv"})})
    assert [file.relative for file in found(tmp_path).files] == ["a.csv"]


def test_a_parquet_manifest_beside_a_figure_lists_no_rows(tmp_path):
    write(tmp_path, "0.tar figure.png", **{"metadata.parquet": {"file_name": ["0.tar"]}})
    with pytest.raises(BatchwireError, match=r"metadata.parquet, and also 0.tar"):
        found(tmp_path)


def test_files_in_no_row_are_reported_at_every_start(tmp_path):
    table = "file_name,notes_file_name\ntrain/a.png,a.txt\n"
    write(tmp_path / "d", "train/a.png a.txt test/b.png extra/c.png", **{"metadata.csv": table})
    for start in "Prepared", "Reused":
        with serve(tmp_path, "d", *FREE_PORTS) as server:
            [info] = get(server, "/datasets").json()
            assert start in server.log
            assert "2 file(s) that no row names, such as extra/c.png" in server.log
        assert (info["rows"], info["left_out"]) == (1, ["extra/c.png", "test/b.png"])
        assert "served as one dataset" in info["warnings"][0]


def test_the_advice_for_a_table_beside_other_labels_leads_to_its_rows(tmp_path, prepared):
    write(folder := tmp_path / "d", "wavs/a-01.wav wavs/a-02.wav wavs/a-03.wav")
    for name in "metadata.csv", "other.csv":
        (folder / name).write_text("file_name,text\na-01,x\na-02,y\na-03,z\n")
    with pytest.raises(BatchwireError, match=r"suffix included\. metadata\.csv has no such column"):
        prepared(folder)
    (folder / "metadata.csv").write_text("file_name,text\nwavs/a-01.wav,x\n")
    with pytest.raises(BatchwireError, match=r'columns = \["audio", '):
        prepared(folder)
    assert contents(prepared(folder, columns=["audio", "text"]))["text"] == ["x"]
