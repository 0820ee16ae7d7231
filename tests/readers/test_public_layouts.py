"""The layouts of well-known public datasets, rebuilt small: each is served rightly, or refused."""

import json

import pytest

from batchwire import BatchwireError
from batchwire_proto import column_stats
from support.folders import found, lines, write

COCO = json.dumps({"images": [{"id": 9, "file_name": "000009.png"}], "annotations": []})
REVIEW = {"text": ["good", "bad"], "label": [1, 0]}


def each(pattern, *values):
    return " ".join(pattern.replace("#", value) for value in values)


# The files, those with given content, the rows of each split, and any classes.
SERVED = {
    "ImageNet": (
        "train/n01/n01_1.png train/n02/n02_1.png val/n02/ILSVRC2012_val_01.png",
        {"LOC_synset_mapping.txt": "n01 tench\nn02 goldfish\n"},
        {"train": 2, "val": 1},
        ["n01", "n02"],
    ),
    "Cats and Dogs": (
        each("PetImages/#/0.png PetImages/#/1.png PetImages/#/Thumbs.db", "Cat", "Dog")
        + " readme[1].txt CDLA-Permissive-2.0.pdf",
        {},
        {"": 4},
        ["PetImages/Cat", "PetImages/Dog"],
    ),
    "Flowers": (
        "daisy/100080576_f52e8ee070_n.png roses/102501987_3cdb8e5394_n.png LICENSE.txt",
        {},
        {"": 2},
        ["daisy", "roses"],
    ),
    "Intel scenes": (
        each("seg_#/seg_#/sea/1.png seg_#/seg_#/street/2.png", "train", "test"),
        {},
        {"train": 2, "test": 2},
        ["sea", "street"],
    ),
    "Face masks": (
        each("#/1.png #/2.png", "mask", "no_mask"),
        {},
        {"": 4},
        ["mask", "no_mask"],
    ),
    "GTZAN": (each("#/#.00000.wav #/#.00001.wav", "jazz", "pop"), {}, {"": 4}, ["jazz", "pop"]),
    "Spoken digits": (
        each("recordings/#_jackson_0.wav recordings/#_theo_1.wav", "0", "1")
        + " metadata.py utils/fsdd.py pip_requirements.txt",
        {},
        {"": 4},
        ["recordings"],
    ),
    "Titanic": (
        "gender_submission.csv",
        {"train.csv": "Id,Survived,Age\n1,0,22\n", "test.csv": "Id,Age\n2,30\n"},
        {"train": 1, "test": 1},
        None,
    ),
    "House Prices": (
        "train.csv test.csv sample_submission.csv data_description.txt",
        {},
        {"train": 1, "test": 1},
        None,
    ),
    "Banking77": (
        "train.csv test.csv",
        {"categories.json": '["card_arrival", "exchange_rate"]'},
        {"train": 1, "test": 1},
        None,
    ),
    "IMDb on the Hub": (
        "README.md .gitattributes",
        {f"plain_text/{s}-00000-of-00001.parquet": REVIEW for s in ("train", "unsupervised")},
        {"train": 2, "unsupervised": 2},
        None,
    ),
    "C4": (
        each("en/c4-#.00000-of-01024.json.gz", "train", "validation") + " c4.py README.md",
        {},
        {"train": 1, "validation": 1},
        None,
    ),
    "NYC taxis": (
        "",
        {
            "yellow_tripdata_2024-12.parquet": {"VendorID": [1], "fare": [9.5]},
            "yellow_tripdata_2025-01.parquet": {"VendorID": [2], "fare": [7.0], "cbd_fee": [0.75]},
        },
        {"": 2},
        None,
    ),
    "GSM8K": (
        "train.jsonl test.jsonl train_socratic.jsonl test_socratic.jsonl",
        {},
        {"train": 2, "test": 2},
        None,
    ),
    "WikiText": (each("wiki.#.txt", "train", "valid"), {}, {"train": 1, "valid": 1}, None),
    "An image folder of datasets": (
        "train/1.png README.md",
        {"train/metadata.jsonl": lines({"file_name": "1.png", "text": "A cat"})},
        {"": 1},
        None,
    ),
}

# The files, those with given content, and what the error says.
REFUSED = {
    "Jigsaw": (
        "sample_submission.csv",
        {
            "train.csv": "id,text,toxic\n1,a,0\n",
            "test.csv": "id,text\n2,b\n",
            "test_labels.csv": "id,toxic\n2,1\n",
        },
        "test_labels.csv",
    ),
    "MovieLens": (
        "README.txt",
        {"movies.csv": "movieId,title\n1,Heat\n", "ratings.csv": "userId,movieId,rating\n1,1,4\n"},
        "movies.csv.*ratings.csv",
    ),
    "LeRobot": (
        "meta/info.json meta/stats.json",
        {
            "data/chunk-000/file-000.parquet": {"action": [0.5], "task_index": [0]},
            "meta/tasks.parquet": {"task_index": [0], "task": ["push"]},
        },
        "meta/tasks.parquet",
    ),
    "Tiny ImageNet": (
        "train/n01/images/n01_0.png train/n02/images/n02_0.png val/images/val_0.png wnids.txt",
        {"val/val_annotations.txt": "val_0.png\tn02\t0\t32\n"},
        "val_annotations.txt",
    ),
    "Roboflow": (
        "train/1.png valid/2.png README.roboflow.txt",
        {"train/_classes.csv": "filename, cat\n1.png, 1\n"},
        "train/_classes.csv",
    ),
    "COCO": (
        "train2017/000009.png val2017/2.png",
        {"annotations/a.json": COCO},
        "a.json.*file_name",
    ),
    "Pascal VOC": ("JPEGImages/2007_27.png Annotations/2007_27.xml", {}, "2007_27.xml"),
    "YOLO": ("images/train/1.png labels/train/1.txt data.yaml", {}, "labels/train/1.txt"),
    "Cityscapes": (
        each(
            "leftImg8bit/#/ulm/ulm_0_19_leftImg8bit.png gtFine/#/ulm/ulm_0_19_gtFine_color.png",
            "train",
            "val",
        ),
        {},
        "come in pairs",
    ),
    "Breast ultrasound": (each("#/#(1).png #/#(1)_mask.png", "benign", "normal"), {}, "in pairs"),
    "VoiceBank": (each("#_trainset_wav/p226_001.wav", "clean", "noisy"), {}, "in pairs"),
    "MVTec": ("train/good/000.png test/good/000.png test/crack/000.png", {}, "'crack' in test"),
    "Food-101": (
        "images/pho/1001.png images/pie/1002.png meta/classes.txt",
        {"meta/test.txt": "pho/1001\n"},
        "meta/test.txt",
    ),
    "CelebA": (
        "img_align_celeba/000001.png",
        {"list_attr_celeba.txt": "1\nBald\n000001.png -1\n"},
        "list_attr_celeba.txt",
    ),
    "LibriSpeech": (
        "84/121/84-121-0.wav LICENSE.TXT",
        {"84/121/84-121.trans.txt": "84-121-0 GO\n"},
        "trans.txt",
    ),
    "LJSpeech": ("wavs/LJ001-0001.wav README", {"metadata.csv": "LJ001-0001|Hi|Hi\n"}, "file_name"),
    "ESC-50": ("audio/1-10-A-0.wav", {"meta/esc50.csv": "filename,y\n1-10-A-0.wav,0\n"}, "esc50"),
    "TweetEval": (
        each("#_text.txt #_labels.txt", "train", "test") + " mapping.txt",
        {},
        "test_labels.txt",
    ),
    "nanoGPT": ("train.bin val.bin meta.pkl input.txt prepare.py", {}, "`dtype`"),
    "MNIST": ("", {"train-images-idx3-ubyte.gz": b"x"}, "no data in a format.*`source`"),
}


@pytest.mark.parametrize("name", SERVED)
def test_it_is_served_with_no_setting(tmp_path, prepared, name):
    names, given, rows, classes = SERVED[name]
    folder = write(tmp_path / "d", names, **given)
    tables = {split: prepared(folder, split=split) for split in found(folder).splits}
    assert {split: table.rows for split, table in tables.items()} == rows
    assert column_stats.classes(tables[min(rows)].schema).get("label") == classes


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cause(tmp_path, prepared, name):
    names, given, message = REFUSED[name]
    with pytest.raises(BatchwireError, match=message):
        prepared(write(tmp_path / "d", names, **given))
