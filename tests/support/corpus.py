"""Small datasets for the features that run on the server."""

import datetime
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from support.rows import save

WORDS = ["<unk>", "<|endoftext|>", *(f"w{i}" for i in range(60))]
END = 1
ROWS = 61


def tokenizer(path, words=WORDS):
    made = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.enable_truncation(3)  # A saved limit must not cut documents.
    made.save(str(path))
    return path


def tokens_of(row):
    return [2 + (row + i) % 60 for i in range(row * 7 % 23)]


def table(rows=ROWS):
    ids = range(rows)
    return pa.table(
        {
            "id": ids,
            "kind": [["ant", "bee", "cat"][i % 3] for i in ids],
            "score": [None if i % 5 == 0 else i / 2 for i in ids],
            "day": [datetime.date(2024, 1, 1) + datetime.timedelta(i) for i in ids],
            "input_ids": pa.array(map(tokens_of, ids), pa.list_(pa.int32())),
        }
    )


def png(row, size=(12, 9)):
    pixels = np.random.RandomState(row).randint(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def datasets(folder):
    plain = save(folder / "plain.parquet", table())
    texts = [" ".join(WORDS[token] for token in tokens_of(row)) for row in range(ROWS)]
    text = save(folder / "text.parquet", {"id": range(ROWS), "text": texts})
    images = save(
        folder / "images.parquet", {"id": range(ROWS), "image": list(map(png, range(ROWS)))}
    )
    grouped = save(folder / "grouped.parquet", table(), row_group_size=4)
    pictures = save(folder / "pictures.parquet", pq.read_table(images), row_group_size=5)
    streamed = {"path": grouped, "mode": "stream", "window": 1500}
    tokenize = tokenizer(folder / "tokenizer.json")
    return {
        "plain": plain,
        "few": save(folder / "few.parquet", table(7)),
        "coded": {"path": plain, "encode": ["kind"]},
        "tokenized": {"path": text, "tokenize": tokenize},
        "packed": {"path": text, "tokenize": tokenize, "pack": 16},
        "whole": {"path": text, "tokenize": tokenize, "pack": {"length": 32, "whole": True}},
        "images": {"path": images, "image": {"random_resized_crop": 4, "flip": True}},
        "noisy": {"path": plain, "transform": "user_transforms:noisy"},
        "streamed": streamed,
        "streamed noisy": streamed | {"transform": "user_transforms:noisy"},
        "streamed images": streamed
        | {"path": pictures, "window": 8000, "image": {"random_resized_crop": 4, "flip": True}},
    }
