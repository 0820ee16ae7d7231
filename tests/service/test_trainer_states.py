"""Which trainer is silent, idle, starved or finished: on the page, in `/memory` and in metrics."""

import contextlib
import signal
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from batchwire import Arrays, Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.serving.trainers import TrainerRegistry
from support.browser import chromium, visit
from support.processes import eventually, run
from support.rows import save
from support.servers import get, memory, serve_all

PRELUDE = """
import multiprocessing, sys, threading, batchwire

def load(rank, world_size, collate_fn=batchwire.Arrays()):
    dataset = batchwire.Dataset(sys.argv[1], "t")
    return batchwire.Loader(dataset, 2, rank=rank, world_size=world_size, collate_fn=collate_fn)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states")
    with serve_all(folder, {"t": save(folder / "t.arrow", {"id": np.arange(200)})}) as server:
        yield server


def job(site, world_size):
    return [each for each in memory(site)["trainers"] if each["world_size"] == world_size]


def states(site, world_size):
    return [each["state"] for each in job(site, world_size)]


@contextlib.contextmanager
def trainer(site, script):
    command = [sys.executable, "-c", f"{PRELUDE}\n{script}\ninput()", site.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_rank_of_a_hung_job_has_one_state_everywhere(site):
    others = """
mid_epoch, between_epochs = iter(load(1, 5)), load(2, 5)
next(mid_epoch), list(between_epochs)
list(load(3, 5))

class Hung(batchwire.Arrays):
    def __call__(self, batch):
        threading.Event().wait()

list(load(4, 5, Hung()))
"""
    expected = ["silent", "idle", "idle", "finished", "starved"]
    with (
        trainer(site, "batches = iter(load(0, 5)); next(batches)") as paused,
        trainer(site, others),
        chromium() as browser,
        visit(browser, site) as page,
    ):
        eventually(lambda: len(job(site, 5)) == 5)
        paused.send_signal(signal.SIGSTOP)
        expect(page).to_have_title("trainers: 1 silent · trainers: 1 starved, 2 idle · batchwire")
        rows = page.locator("#trainers tbody")
        expect(rows.locator(".badge")).to_have_text([expected[i] for i in (0, 4, 1, 2, 3)])
        expect(rows.first).to_contain_text("0 of 5")
        expect(rows.first.locator('[data-heading="Rows/s"]')).to_have_text("\N{EN DASH}")
        for row in (2, 3):
            expect(rows.nth(row)).to_contain_text("Has taken no batch for")

        assert states(site, 5) == expected
        families = text_string_to_metric_families(get(site, "/metrics").text)
        samples = {each.name.removeprefix("batchwire_"): each.samples for each in families}
        assert [s.labels["state"] for s in samples["trainer_state"] if s.value] == expected
        assert [s.labels["rank"] for s in samples["trainer_rows_per_second"]] == ["1", "2", "4"]
        assert samples["trainers"][0].value == 3

        paused.send_signal(signal.SIGCONT)
        eventually(lambda: states(site, 5)[0] == "idle")
        paused.communicate(b"\n")
        assert (paused.returncode, states(site, 5)[0]) == (0, "finished")


def test_an_exception_is_a_failure_and_a_childs_return_is_not(site):
    script = """
def child():
    global kept
    kept = iter(load(0, 2))
    next(kept)

process = multiprocessing.get_context("fork").Process(target=child)
process.start(), process.join()
for batch in load(1, 2):
    raise KeyError("private")
"""
    assert "KeyError" in run(sys.executable, "-c", PRELUDE + script, site.address).stderr
    assert states(site, 2) == ["finished", "failed"]
    assert job(site, 2)[1]["verdict"] == "Ended by KeyError. See its own log."


def test_a_loader_for_each_epoch_is_one_row_and_validation_another(site):
    def load(split, seed=0):
        dataset = Dataset(site.address, "t", split=split)
        return Loader(dataset, 9, seed=seed, rank=0, world_size=3, collate_fn=Arrays())

    validation, kept = load((0.9, 1)), [load((0, 0.9), seed) for seed in range(5)]
    for loader in (validation, *kept):
        list(loader)
    expected = [kept[-1]._id, validation._id]
    eventually(lambda: [t["id"] for t in job(site, 3)] == expected)
    assert [t["selection"] for t in job(site, 3)] == ["split 0 to 0.9", "split 0.9 to 1"]
    validation.close()
    eventually(lambda: states(site, 3)[1] == "finished")
    assert states(site, 3)[0] != "finished"
    list(validation)
    del kept, loader
    eventually(lambda: [state == "finished" for state in states(site, 3)] == [True, False])


class Reports:
    """A registry on a clock that the test moves."""

    def __init__(self):
        self.now = 0
        self.registry = TrainerRegistry(lambda: self.now)

    def add(self, name, rank=0, process=None, **fields):
        who = pb.Trainer(id=name, rank=rank, world_size=4, process_id=process or rank + 1)
        self.registry.add(pb.TrainerReport(trainer=who, **fields))

    def states(self, *streaming):
        return {each.id: each.state for each in self.registry.snapshot(streaming)}


def test_a_silent_trainer_stays_for_minutes():
    reports = Reports()
    reports.add("a", idle_seconds=0, rows_per_second=9, host_rss_bytes=7)
    reports.now = 599
    (silent,) = reports.registry.snapshot()
    assert (silent.state, silent.rows_per_second, silent.host_rss_bytes) == ("silent", None, 7)
    reports.now = 600
    assert not reports.states()


def test_a_resting_loader_is_idle_only_if_its_process_reads_no_other():
    reports = Reports()
    reports.add("validation", dataset="v", idle_seconds=99)
    reports.add("training", idle_seconds=0)
    assert reports.states() == {"validation": "standby", "training": "running"}
    reports.add("training", idle_seconds=9)
    assert reports.states() == {"validation": "idle", "training": "idle"}


def test_a_rank_is_slow_only_beside_those_of_its_own_job():
    reports = Reports()
    for rank, rate in enumerate((100, 40, 90)):
        reports.add(str(rank), rank, rows_per_second=rate, idle_seconds=0)
    assert reports.states() == {"0": "running", "1": "slow", "2": "running"}
    reports.add("another job", process=99, rows_per_second=100, idle_seconds=0)
    assert set(reports.states().values()) == {"running"}


def test_an_older_client_is_judged_by_what_it_does_send():
    reports = Reports()
    for reports.now in range(0, 10, 2):
        reports.add(f"epoch {reports.now}", 0, rows_per_second=5)
        reports.add("asleep", 1, rows_per_second=0)
        reports.add("waiting", 2, rows_per_second=0, wait_fraction=1)
    assert reports.states() == {"epoch 8": "running", "asleep": "idle", "waiting": "starved"}
    reports.now = 20
    assert reports.states("asleep") == {
        "epoch 8": "unknown",
        "asleep": "silent",
        "waiting": "unknown",
    }
    reports.now = 99
    assert reports.states("asleep") == {"asleep": "silent"}
