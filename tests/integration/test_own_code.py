"""Users' own datasets from end to end: a notebook, and a run that is killed."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from batchwire import Arrays, BatchwireError, Dataset, Loader
from batchwire._data.history import detached
from batchwire_service import local
from batchwire_service.config import loading
from support.servers import FREE_PORTS, serve

WINDOWS = """
import random

import numpy as np


class Windows:
    def __init__(self, path="series.npy", length=64):
        self.series, self.length = np.load(path, mmap_mode="r"), length

    def __len__(self):
        return len(self.series)

    def __getitem__(self, index):
        start = random.randrange(self.series.shape[1] - self.length)
        window = self.series[index, start : start + self.length + 1]
        return window[:-1] + np.random.normal(0, 0.1, self.length), window[-1]
"""


def test_local_serves_tables_arrays_and_objects():
    scale = 3

    class Squares:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index, scale * index**2

    grids = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    columns = {
        "grid": grids.transpose(0, 2, 1),
        "half": torch.ones(4, 2, dtype=torch.half),
        "name": np.array(list("abcd")),
        "steps": [np.ones((count, 2), np.int8) for count in range(4)],
        "label": [0, 1, 0, 1],
        "boxes": [np.array([]), None, np.ones(2, np.int8), np.ones(1, np.int8)],
        "sums": list(torch.arange(4)),
    }
    given = {
        "arrays": columns,
        "table": pa.table({"id": [1, 2]}),
        "frame": pd.DataFrame({"id": [3, 4]}),
        "object": Squares(),
        "list": [{"id": 5}, {"id": 6}],
    }
    with local(given) as server:
        found = {name: Loader(Dataset(server.address, name), 9).batch_at(0) for name in given}
        odd = Dataset(server.address, "arrays", filters=[("label", "=", 1)])
        assert Loader(odd, 9).batch_at(0)["name"] == ["b", "d"]
        loader = Loader(Dataset(server.address, "object"), 2)
        next(iter(loader))
    assert [found[name]["id"].tolist() for name in ("table", "frame", "list")] == [
        [1, 2],
        [3, 4],
        [5, 6],
    ]
    assert found["arrays"]["grid"].tolist() == columns["grid"].tolist()
    assert found["arrays"]["half"].dtype == torch.half
    assert found["arrays"]["steps_mask"].sum((1, 2)).tolist() == [0, 2, 4, 6]
    assert found["arrays"]["boxes"].tolist() == [[0, 0], [0, 0], [1, 1], [1, 0]]
    assert found["arrays"]["sums"].tolist() == [0, 1, 2, 3]
    with local(Squares()) as server:
        again = Loader(Dataset(server.address), 2)
        again.load_state_dict(loader.state_dict())
        assert [y.tolist() for _, y in again] == [[12, 27], [48]]


def test_a_transform_may_give_arrays():
    def windows(batch, seeds):
        x = batch["x"].to_numpy_ndarray()
        wide = 2 + (batch["id"].to_numpy() == 50).any()
        third = np.full(len(x), 1 / 3, float if 71 in batch["id"].to_numpy() else np.float32)
        return {"last": x[:, -wide:], "lengths": [row[:1] for row in x], "third": third}

    x = np.arange(2400.0).reshape(100, 8, 3)
    with local({"id": np.arange(100), "x": x}, transform=windows) as server:
        loader = Loader(Dataset(server.address), 10, collate_fn=Arrays())
        batch = loader.batch_at(1)
        assert batch["last"].tolist() == x[10:20, -2:].tolist()
        assert batch["lengths"].tolist() == x[10:20, :1].tolist()
        with pytest.raises(BatchwireError, match=r"returned 'last' as .*\[3,3\].*\[2,3\]"):
            loader.batch_at(5)
        with pytest.raises(BatchwireError, match="'third' as double, but at first as float"):
            loader.batch_at(7)


# It has the name of an installed package, and draws from torch as it is imported.
SPLIT_ON_IMPORT = """
import torch
from torch.utils.data import random_split

train, _ = random_split(range(400), [0.5, 0.5])
"""


def test_all_workers_agree_on_what_a_module_draws_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "datasets.py").write_text(SPLIT_ON_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    with local("python:datasets:train") as server:
        rows = torch.cat(list(Loader(Dataset(server.address), 1))).tolist()
    generator = torch.Generator().manual_seed(0)
    assert rows == torch.utils.data.random_split(range(400), [0.5, 0.5], generator)[0].indices


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (iter([1]), "which a list_iterator is not"),
        ([sys.stdin, (row for row in [])], "as a pickle, which failed"),
        ({"a": [1, 2], "b": np.zeros(3)}, "'b' as 3 rows, where 'a' has 2"),
        ({"a": [1, "two"]}, "'a' as values that make no column"),
        ({"a": [np.zeros(2), "two"]}, "'a' as a str"),
        ({"a": np.zeros((2, 2), complex)}, "'a' is bfloat16 or complex"),
        ({"a": torch.zeros(2, dtype=torch.bfloat16)}, "'a' is bfloat16"),
    ],
)
def test_local_refuses_what_it_cannot_serve(given, message):
    with pytest.raises(BatchwireError, match=message), local(given):
        pass


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "`path` is required"),
        ({"source": "a:b", "path": "c"}, "`path` is for stored data"),
        ({"source": "a:b", "mode": "stream"}, "`mode` is for stored data"),
        ({"source": "a:b", "map": "a:c"}, "`map` is for stored data"),
        ({"path": "python:a/b.py"}, "'source'.*write module:function"),
        ({"path": "c", "source_args": [1]}, "no effect without `source`"),
        ({"path": "c", "row_schema": {}}, "no effect without `source` or `map`"),
        ({"source": "a:b", "row_schema": {"x": {"shape": [0]}}}, "'row_schema.x.shape'.*-1"),
        ({"source": "a:b", "row_schema": {"x": {"dtypes": "int8"}}}, "Unknown.*'dtype'"),
    ],
)
def test_settings_that_cannot_work(table, message):
    with pytest.raises(BatchwireError, match=message):
        loading.dataset_settings("data", table)


RANK = """
import hashlib, json, sys, batchwire
address, rank, ranks, state = sys.argv[1], *map(json.loads, sys.argv[2:])
dataset, collate = batchwire.Dataset(address), batchwire.Arrays()
loader = batchwire.Loader(
    dataset, 12 // ranks, shuffle=True, rank=rank, world_size=ranks, collate_fn=collate
)
if state:
    loader.load_state_dict(state)
for epoch in range(loader.epoch, 3):
    loader.set_epoch(epoch)
    for x, y in loader:
        rows = [hashlib.sha256(a.tobytes() + b.tobytes()).hexdigest() for a, b in zip(x, y)]
        print(json.dumps([rows, loader.state_dict()]), flush=True)
        input()
"""


@contextlib.contextmanager
def job(folder, ranks, state):
    """Gives a function that takes a step. The server and all ranks are killed at the end."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serve(folder, "train=python:windows:Windows", *FREE_PORTS))
        trainers, given = [], json.dumps(state)
        for rank in range(ranks):
            words = [sys.executable, "-c", RANK, server.address, str(rank), str(ranks)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            trainers.append(stack.enter_context(subprocess.Popen([*words, given], **pipes)))
            stack.callback(trainers[-1].kill)

        def step():
            lines = [json.loads(trainer.stdout.readline()) for trainer in trainers]
            for trainer in trainers:
                print(file=trainer.stdin, flush=True)
            return [row for rows, _ in lines for row in rows], lines[0][1]

        yield step


def test_a_killed_run_with_random_augmentation_resumes_on_other_ranks(tmp_path):
    (tmp_path / "windows.py").write_text(WINDOWS)
    np.save(tmp_path / "series.npy", np.arange(120 * 500.0).reshape(120, 500))
    with job(tmp_path, 2, None) as step:
        steps = [step() for _ in range(24)]
    with job(tmp_path, 3, steps[12][1]) as step:
        for rows, state in steps[13:]:
            found, later = step()
            # The history tells the runs apart, since it records the change of ranks.
            assert (found, detached(later)[0]) == (rows, detached(state)[0])
    assert len({row for rows, _ in steps for row in rows}) == 24 * 12
