"""Datasets and maps as users write them, for servers to import."""

import itertools
import os
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import torch
from PIL import Image

Pair = namedtuple("Pair", "left right")
ROWS = 1000
# No sample of `ROWS` rows holds it.
ODD_ROW = 503


class Rows(torch.utils.data.Dataset):
    """The rows that a function of this module makes."""

    def __init__(self, make, length=ROWS):
        self.make, self.length = globals()[make], length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def draws(index):
    return index, random.random(), np.random.rand(), torch.rand(2)


def collatable(i):
    grid = torch.arange(6).reshape(2, 3) + i
    return {
        "tensors": {str(t): grid.to(t) for t in (torch.uint8, torch.half, torch.bfloat16)},
        "flags": grid % 2 == 0,
        "spectrum": torch.fft.rfft(grid.float()),
        "strided": grid.T,
        "with_grad": torch.ones(2, requires_grad=True) * i,
        "array": np.full((2, 2, 2), i, np.float32),
        "numbers": (i, i / 3, i % 2 == 0, np.float32(i), np.int16(i), torch.tensor(i)),
        "half_whole": i + 0.5 if i % 4 != 3 else i,
        "text": f"Zoë {i}",
        "bytes": b"\xff" * (i % 3),
        "list": [i, i + 1],
        "pair": Pair(np.arange(2) + i, [f"a{i}", f"b{i}"]),
        "by_number": {7: i, 3: -i},
    }


def tokens(i):
    return {"input_ids": list(range(i, i + 64))}


def bare(i):
    return np.full(3, i, ">i4")


def ragged(i):
    count = i % 4
    target = {
        "boxes": torch.full((count, 4), float(i)) if count else torch.tensor([]),
        "names": ["cat"] * count,
        "objects": [{"box": [i, 0.5, 2, 3], "id": k} for k in range(count)],
        "tokens": list(range(count)),
        "maybe": np.full((2, 2), i) if count else None,
        "nothing": None,
    }
    return Image.new("RGB", (2 + i % 3, 1 + i % 2), (i % 256, 1, 2)), target


BUFFER = np.zeros(2, np.int64)


def reused(i):
    BUFFER[:] = i
    return BUFFER


RING = itertools.cycle(np.zeros((100, 2), np.int64))


def in_a_ring(i):
    """It has more buffers than a sample has rows."""
    (buffer := next(RING))[:] = i
    return buffer


ODD = {
    "dtype": {"x": np.zeros(2, np.float64)},
    "shape": {"x": np.ones(3, np.float32)},
    "rank": {"x": np.zeros((2, 1), np.float32)},
    "none": {"x": None},
    "kind": {"x": "text"},
    "float": {"meta": (0.5, "a")},
    "items": {"meta": (1, "a", 2)},
    "extra": {"more": 7},
    "set": {"meta": ({1}, "a")},
}


class Odd(Rows):
    """One row differs from the others, in one way."""

    def __init__(self, way):
        self.way, self.length = way, ROWS

    def __getitem__(self, index):
        row = {"x": np.zeros(2, np.float32), "meta": (index, "a")}
        if index != ODD_ROW:
            return row
        if self.way == "crash":
            os._exit(1)
        return {"x": row["x"]} if self.way == "missing" else row | ODD[self.way]


class Batched(Rows):
    """Leaves a file for each call of `__getitems__`, which may also get its rows wrong."""

    def __init__(self, make, marks, offset=0):
        super().__init__(make)
        self.marks, self.offset = Path(marks), offset

    def __getitems__(self, indices):
        self.marks.touch()
        return [self.make(index + self.offset) for index in indices]


def seldom(index):
    return random.random() if index in (1, ODD_ROW) else 0.0


def from_torchs_seed(index):
    return np.random.default_rng(torch.initial_seed()).random()


OWN = np.random.default_rng(0)


def own_generator(index):
    return {"id": index, "noise": OWN.random()}


def made_at_random():
    """Its split and the order of its classes are chosen as it is made."""
    names = list({f"class {number}" for number in range(ROWS)})
    rows = [(names[i], random.random(), np.random.rand()) for i in range(ROWS)]
    return torch.utils.data.random_split(rows, [0.5, 0.5])[0]


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


def failing():
    raise FileNotFoundError("no such archive")


def views(row, augment):
    row["x"] += augment
    return {**row, "views": [row["x"] + torch.rand(1).item(), np.random.rand() + random.random()]}


def described(row):
    def kind(value):
        if isinstance(value, np.ndarray | np.generic):
            return f"{value.dtype}{list(value.shape)}"
        if isinstance(value, dict):
            return {key: kind(each) for key, each in value.items()}
        return list(map(kind, value)) if isinstance(value, list) else type(value).__name__

    return {key: str(kind(value)) for key, value in row.items()}


def cropped(row):
    return row["image"][:, :2, : 1 + row["label"]], row["label"]
