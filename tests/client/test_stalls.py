"""What `stats()`, the reports and the log say while a trainer waits, and of the last seconds."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from batchwire._core import meter as meter_module
from batchwire._core.meter import Meter
from batchwire._core.verdict import verdict
from batchwire._loader import recent, report
from support.links import Link
from support.processes import eventually
from support.rows import ids, save
from support.servers import get, serve_all

NO_BATCH = "No batch has been delivered yet. "
GATE = """
import time
from pathlib import Path

def gated(batch, seeds):
    while Path("shut").exists():
        time.sleep(0.02)
    return batch
"""


@pytest.fixture(autouse=True)
def frequent_reports(monkeypatch):
    monkeypatch.setattr(report, "_EVERY_SECONDS", 0.2)
    monkeypatch.setattr(recent, "_WINDOW_SECONDS", 1.0)


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """A server whose transform hangs for as long as the file `shut` exists."""
    folder = tmp_path_factory.mktemp("gated")
    (folder / "gate.py").write_text(GATE)
    path = save(folder / "a.parquet", {"id": np.arange(5)})
    datasets = {"gated": {"path": path, "transform": "gate:gated"}}
    with serve_all(folder, datasets) as served:
        yield served


@contextlib.contextmanager
def hung(served, work):
    """Runs `work` on a thread while the transform hangs, and lets both end afterwards."""
    shut = served.log_path.with_name("shut")
    shut.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(work)
        finally:
            shut.unlink()


def reported(served, loader, condition):
    def look():
        trainers = get(served, "/memory").json()["trainers"]
        return next((t for t in trainers if t["id"] == loader._id and condition(t)), None)

    return eventually(look)


def stalled(loader, reason):
    return eventually(lambda: reason in (stats := loader.stats())["verdict"] and stats)


def test_a_hung_transform_shows_before_the_first_batch(gated):
    loader = Loader(Dataset(gated.address, "gated"), 5)
    with hung(gated, lambda: ids(loader)) as reading:
        stats = stalled(loader, "answers but sends no rows")
        assert stats["verdict"].startswith(f"{NO_BATCH}The bottleneck is server")
        assert stats["wait_fraction"] > 0.5
        assert max(stats["wait_seconds"], key=stats["wait_seconds"].get) == "server"
        seen = reported(gated, loader, lambda t: "answers but sends no rows" in t["verdict"])
        assert (seen["wait_fraction"] > 0.9, seen["rows_per_second"]) == (True, 0)
    assert reading.result() == [0, 1, 2, 3, 4]
    after = loader.stats()
    assert sum(stats["wait_seconds"].values()) <= sum(after["wait_seconds"].values())
    assert sum(after["wait_seconds"].values()) <= after["seconds"]


def test_a_server_that_freezes_in_a_pass_does_not_answer(server, wide):
    loader = Loader(wide, 16, prefetch_bytes=0)
    batches = iter(loader)
    next(batches)
    with ThreadPoolExecutor(1) as pool:
        server.process.send_signal(signal.SIGSTOP)
        try:
            pool.submit(lambda: sum(1 for _ in islice(batches, 50)))
            stats = stalled(loader, "the server does not answer")
        finally:
            server.process.send_signal(signal.SIGCONT)
    assert stats["verdict"].startswith("The bottleneck is network")
    loader.close()


def test_one_silent_server_of_a_mixture_is_not_hidden_by_another(server, counting):
    with contextlib.closing(Link(server.address)) as link, ThreadPoolExecutor(1) as pool:
        loader = Loader(Mixture([(counting[5], 1), (Dataset(link.address, "n5"), 1)]), 10)
        link.silence()
        try:
            pool.submit(list, loader)
            stalled(loader, "the server does not answer")
        finally:
            link.mend()


def test_a_block_of_many_sources_that_is_coming_is_not_called_a_hang(tmp_path):
    path = save(tmp_path / "t.arrow", {"id": np.arange(5)})
    with (
        serve_all(tmp_path, {"t": {"path": path, "transform": "user_transforms:slow"}}) as server,
        ThreadPoolExecutor(1) as pool,
        Loader(Mixture([(Dataset(server.address), 1)] * 500), 500, prefetch_bytes=0) as loader,
    ):
        pool.submit(list, loader)
        stats = stalled(loader, "its rows are slow to come")
        assert stats["wait_fraction"] > 0.5


def test_many_sources_are_told_what_their_calls_cost(get_dataset):
    """A source with a stage shares no call with another."""
    sources = [(get_dataset("noisy"), 1)] * 9
    loader = Loader(Mixture(sources, rows_per_epoch=9), 1, prefetch_bytes=0)
    ids(loader)
    loader._meter._waits["network"] = 1e6
    assert "raise prefetch_bytes" in loader.stats()["verdict"]


def test_a_hung_collate_fn_is_named_and_a_wait_that_is_cut_short_counts(server, counting):
    go_on = threading.Event()

    def collate(batch):
        if batch["id"][0].as_py() == 1:
            go_on.wait()
        return Arrays()(batch)

    loader = Loader(counting[5], 1, collate_fn=collate)
    with ThreadPoolExecutor(1) as pool:
        try:
            reading = pool.submit(list, loader)
            stats = stalled(loader, "collate_fn that is slow or hangs")
            reported(server, loader, lambda t: t["wait_fraction"] > 0.9)
            loader.close()
        finally:
            go_on.set()
    assert isinstance(reading.exception(), BatchwireError)
    assert stats["verdict"].startswith("The bottleneck is decode")
    assert loader.stats()["wait_seconds"]["decode"] >= 2
    assert loader.stats() == loader.stats()


@pytest.mark.parametrize("read", [ids, lambda loader: ids([loader.batch_at(0)])])
def test_each_stall_is_logged_once_and_outwaited(gated, caplog, read):
    loader = Loader(Dataset(gated.address, "gated", timeout=1), 5)

    def lines():
        return [r.getMessage() for r in caplog.records if "has had no batch" in r.getMessage()]

    for count in (1, 2):
        with hung(gated, lambda: read(loader)) as reading:
            eventually(lambda count=count: len(lines()) == count)
            if read is ids and count == 1:
                eventually(lambda: loader.stats()["seconds"] > 3)
        assert reading.result() == [0, 1, 2, 3, 4]
        assert len(lines()) == count
    assert f"'gated' at {gated.address}" in lines()[0]
    assert "answers but sends no rows" in lines()[0]


def test_a_hung_trainers_rate_falls_to_zero(server, counting):
    loader = Loader(counting[5], 1)
    batches = iter(loader)
    next(batches)
    seen = reported(
        server, loader, lambda t: t["rows_per_second"] == 0 and "trainer" in t["verdict"]
    )
    assert (seen["bytes_per_second"], seen["wait_fraction"]) == (0, 0)
    assert loader.stats()["rows_per_second"] > 0


class Run:
    """A loader's meters on a clock that the test moves, sampled every 2 seconds."""

    def __init__(self):
        self.now, self.due, self.reports, self.figures = 100.0, 101.0, [], None

    def begin_pass(self):
        self.meter = Meter()
        if self.figures is None:
            self.figures = recent.RecentFigures(self.meter)
        else:
            self.figures.follow(self.meter)

    def spend(self, seconds):
        end = self.now + seconds
        while self.due <= end:
            self.now = max(self.now, self.due)
            self.due = self.now + 2
            tally, wait, delivered = self.figures.sample()
            self.reports.append((tally, verdict(tally, wait, delivered=delivered)))
        self.now = end

    def step(self, seconds, *, network=0.0):
        meter = self.meter
        if network:
            meter.begin_chunk(), meter.begin_frame(), meter.begin_wait()
            self.spend(network)
            meter.network_seconds += network
            meter.end_frame()
            meter.end_wait(*meter.end_chunk())
        meter.batches += 1
        meter.rows += 31
        self.spend(seconds)

    def epochs(self, count, steps, opening):
        for _ in range(count):
            self.begin_pass()
            for step in range(steps):
                self.step(0.05, network=0 if step else opening)
            self.meter.stop()


@pytest.fixture
def run(monkeypatch):
    run = Run()
    monkeypatch.setattr(recent, "_WINDOW_SECONDS", 8.0)
    for module in (meter_module, recent):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: run.now))
    return run


@pytest.mark.parametrize(("steps", "opening"), [(1, 0.001), (7, 0.01), (81, 0.06), (700, 0.15)])
def test_a_steady_rate_reads_steady_across_epochs(run, steps, opening):
    run.epochs(2100 // steps, steps, opening)
    for tally, said in run.reports:
        assert tally.rows_per_second == pytest.approx(620, rel=0.07)
        assert said.startswith("The trainer is the bottleneck")


def test_short_epochs_are_no_reason_for_a_faster_link(run):
    run.epochs(300, 2, 0.03)
    for tally, said in run.reports:
        assert tally.wait_fraction == pytest.approx(0.23, abs=0.04)
        assert "first batch" in said
    assert "faster link" not in run.meter.stats()["verdict"]


def test_a_slow_link_is_still_named(run):
    run.begin_pass()
    for _ in range(20):
        run.meter.answer = run.now, True
        run.step(0.05, network=1.5)
    assert all("faster link" in said for _, said in run.reports[3:])


def test_a_long_pause_between_passes_leaves_the_window(run):
    run.epochs(1, 300, 0.05)
    run.now += 600
    run.reports.clear()
    run.epochs(1, 300, 0.05)
    assert all(tally.seconds <= 10.1 and "link" not in said for tally, said in run.reports)
    assert run.reports[-1][0].rows_per_second == pytest.approx(620, rel=0.02)


@pytest.mark.parametrize("cause", ["server", "transfer"])
def test_a_stall_is_named_however_long_the_pass_went_well(run, cause):
    run.begin_pass()
    run.step(3600)
    if cause == "server":
        run.meter.begin_chunk(), run.meter.begin_frame(), run.meter.begin_wait()
    else:
        run.meter.begin_transfer()
    run.spend(25)
    stats = run.meter.stats()
    assert stats["wait_seconds"][cause] == pytest.approx(25)
    assert stats["verdict"].startswith(f"The bottleneck is {cause}")
    assert "no batch for 25 s" in stats["verdict"]
    assert run.reports[-1][0].wait_fraction == pytest.approx(1)
