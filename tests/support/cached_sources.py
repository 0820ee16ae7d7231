"""Sources for `source_cache`. None imports torch, which would slow each worker's start."""

import collections
import datetime
import decimal
import itertools
import os
import random
import time
from pathlib import Path

import ml_dtypes
import numpy as np

ROWS, LATE = 100, 90

Pair = collections.namedtuple("Pair", "left right")


class Structured:
    def __init__(self):
        self.buffer = np.zeros((2, 3), np.float32)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.buffer[:] = index
        inner = {
            "half": np.full(2, index, ml_dtypes.bfloat16),
            "wave": np.full(1 + index % 2, 1j * index, np.complex64),
            "pair": Pair(index, str(index)),
            "by_number": {3: index % 2 == 0},
        }
        return self.buffer, inner, np.full((2, 2), index, ml_dtypes.bfloat16)


def changing():
    for index in range(ROWS):
        late = index >= LATE
        yield {
            "tokens": [index] * (2 + late),
            "grid": np.ones((2, 2 + (index == LATE + 1)), np.int16),
            "maybe": None if index == LATE + 2 else index,
            "number": np.float32(0.5) if index == LATE + 3 else np.int8(index),
            "words": ["a"] * late,
            "nested": {"b": 1} | ({"a": (1, "x")} if late else {}),
            "price": decimal.Decimal("100.25" if late else "1.5"),
            "day": datetime.date(1970, 1, 2) if late else None,
        } | ({"extra": "new"} if index == LATE + 4 else {})


def given(rows):
    return rows


def pictures(files):
    return ((Path(file).read_bytes(), "ab"[at % 2]) for at, file in enumerate(files))


def doubled(row):
    return row["value"] * 2


def drawn():
    return ((random.random(), np.random.rand()) for _ in range(ROWS))


def large(rows=None):
    for index in itertools.islice(itertools.count(), rows):
        yield np.full(2**18, index, np.int32)


def faulty(how):
    yield from ({"x": (1, 2)} for _ in range(LATE))
    if how == "raise":
        raise ConnectionError("the database went away")
    if how == "crash":
        os._exit(1)
    yield {"x": {"text": "one", "longer": (1, 2, 3)}[how]}


def dies_once(mark):
    yield from large(20)
    if not Path(mark).exists():
        Path(mark).touch()
        os._exit(1)


def gated(folder):
    """Fills a file of the spool, notes that it was read, and waits for the file `go`."""
    yield from large(20)
    with Path(folder, "reads").open("a") as file:
        print(os.getpid(), file=file)
    yield from waiting(folder)


def waiting(folder):
    while not Path(folder, "go").exists():
        time.sleep(0.02)
    yield from large(1)


iterator = iter([1])
