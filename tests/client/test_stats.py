"""`memory_stats`, `Loader.stats` and the reports that reach `/memory`."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from batchwire import Dataset, Loader, Tensors, memory_stats
from batchwire._net.replicas import Replicas
from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.serving.trainers import TrainerRegistry
from support.links import Link
from support.processes import eventually, succeed
from support.rows import ids
from support.servers import get

FIGURES = [
    "allocated_bytes",
    "peak_allocated_bytes",
    "reserved_bytes",
    "total_bytes",
    "pinned_bytes",
]
KEYS = ["device", *FIGURES, "host_rss_bytes"]


def throw(*_):
    raise RuntimeError("the backend is broken")


@pytest.mark.parametrize(
    "device", [None, "cpu", "cuda", "cuda:3", "mps", "xpu", "meta", "?", 7, object()]
)
def test_memory_stats_has_one_shape_and_never_raises(device):
    stats = memory_stats(device)
    assert list(stats) == KEYS
    assert stats["host_rss_bytes"] > 2**20
    json.dumps(stats)


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda _: {"allocated_bytes.all.current": 1, "allocated_bytes.all.peak": 2}, [1, 2, None]),
        (lambda _: {}, [None] * 3),
        (lambda _: None, [None] * 3),
        (throw, [None] * 3),
    ],
)
def test_whatever_the_backend_answers(monkeypatch, kind, answer, expected):
    module = getattr(torch, kind)
    monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(module, "memory_stats", answer)
    monkeypatch.setattr(module, "get_device_properties", lambda _: SimpleNamespace(total_memory=9))
    stats = memory_stats(f"{kind}:0")
    assert [stats[key] for key in FIGURES[:4]] == [*expected, 9]


def test_mps(monkeypatch):
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 5)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", throw)
    stats = memory_stats("mps")
    assert (stats["allocated_bytes"], stats["reserved_bytes"]) == (5, None)


def test_reading_starts_nothing(monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: started.append(True))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert (memory_stats()["device"], memory_stats("cuda")["total_bytes"], started) == (
        "cpu",
        None,
        [],
    )
    script = "import sys, batchwire; batchwire.memory_stats('cuda'); print('torch' in sys.modules)"
    assert succeed(sys.executable, "-c", script) == "False\n"


def test_a_torch_that_is_being_imported_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("import batchwire; device = print; batchwire.memory_stats()")
    script = "import torch, batchwire; print('imported'); batchwire.memory_stats()"
    assert succeed(sys.executable, "-c", script, cwd=tmp_path) == "imported\ncpu\n"


def test_stats_count_what_was_handed_over(wide):
    loader = Loader(wide, 16, prefetch_bytes=2**24)
    assert loader.stats()["rows"] == 0
    batches = iter(loader)
    list(islice(batches, 3))
    eventually(lambda: loader.stats()["buffered_bytes"] > 2**22)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["batches"], stats["rows"], stats["pinned_bytes"]) == (3, 48, 0)
    assert stats["bytes"] == pytest.approx(48 * 2**16, rel=0.01)
    assert stats["rows_per_second"] == pytest.approx(48 / stats["seconds"])
    assert stats["buffered_bytes"] <= 2**24
    assert list(stats["wait_seconds"]) == ["server", "network", "decode", "transfer"]
    loader.close()
    assert loader.stats() == loader.stats()
    assert loader.stats()["buffered_bytes"] == 0


def test_the_verdict_names_a_slow_collate_fn(counting):
    def slow(batch):
        """Takes as long as all that came before it."""
        before = loader.stats()["seconds"]
        eventually(lambda: loader.stats()["seconds"] > 2 * before)
        return Tensors()(batch)

    loader = Loader(counting[5], 1, collate_fn=slow)
    list(loader)
    assert loader.stats()["verdict"].startswith("The bottleneck is decode")


def test_the_verdict_names_the_trainer(counting):
    loader = Loader(counting[5], 1)
    batches = iter(loader)
    next(batches)
    eventually(lambda: loader.stats()["verdict"].startswith("The trainer is the bottleneck"))


def test_the_verdict_names_a_link_that_stalls(server):
    with contextlib.closing(Link(server.address)) as link, ThreadPoolExecutor() as pool:
        loader = Loader(Dataset(link.address, "n5"), 5)
        link.silence()
        reading = pool.submit(list, loader)
        eventually(link.is_holding_data)
        asked = loader.stats()["seconds"]
        eventually(lambda: loader.stats()["seconds"] > 2 * asked + 1)
        link.mend()
        reading.result()
    assert loader.stats()["verdict"].startswith("The bottleneck is network")


def test_memory_lists_each_rank(server, wide):
    def mine():
        trainers = get(server, "/memory").json()["trainers"]
        return [trainer for trainer in trainers if trainer["world_size"] == 77]

    passes = [iter(Loader(wide, 1, rank=rank, world_size=77)) for rank in (0, 1)]
    for batches in passes:
        next(batches)
    eventually(lambda: len(mine()) == 2)
    for rank, trainer in enumerate(mine()):
        assert (trainer["rank"], trainer["dataset"], trainer["device"]) == (rank, "wide", "cpu")
        assert trainer["host_rss_bytes"] > 2**20
        assert (trainer["pinned_bytes"], trainer["device_allocated_bytes"]) == (0, None)


def test_a_failed_report_does_not_disturb_training(counting, monkeypatch):
    tried = []
    monkeypatch.setattr(Replicas, "report", lambda *_: tried.append(True) or throw())
    batches = iter(Loader(counting[5], 1))
    next(batches)
    eventually(lambda: tried)
    assert ids(batches) == [1, 2, 3, 4]


def test_reports_replace_each_other_and_expire():
    now = 0
    trainers = TrainerRegistry(lambda: now)
    for now, name in ((0, "a"), (1, "b"), (599, "a")):
        report = pb.TrainerReport(trainer=pb.Trainer(id=name), epoch=now, verdict="x" * 9999)
        report.wait_fraction = float("nan")
        trainers.add(report)
    now = 602
    (left,) = trainers.snapshot()
    assert (left.id, left.epoch, left.age_seconds, left.wait_fraction) == ("a", 599, 3, None)
    assert len(left.verdict) < 1000
