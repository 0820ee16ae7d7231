"""The one pool of worker processes."""

import contextlib
import importlib
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import LimitError
from batchwire_service.stages.workers import process
from batchwire_service.stages.workers.pool import WorkerPool
from support import corpus, faulty_code
from support.faulty_code import BAD_ROW, Loading, hang_once, keep, pid_after
from support.processes import eventually, has_ended, pid_holding, pid_once_exists
from support.rows import ids, read_table, save
from support.servers import USER_CODE, get, memory, serve_all

MIB, ROWS = 2**20, 400


def children(server):
    return psutil.Process(server.process.pid).children()


def transformed(folder, function, **more):
    path = save(folder / "t.arrow", {"id": np.arange(ROWS)})
    return {"path": path, "transform": f"user_transforms:{function}", **more}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    columns = {"id": range(ROWS), "image": list(map(corpus.png, range(ROWS)))}
    path = save(tmp_path_factory.mktemp("images") / "i.arrow", columns)
    return {"path": path, "image": {"random_resized_crop": 128, "flip": True}}


def epoch(server, name=None):
    return read_table(Dataset(server.address, name, augment=True), 20, shuffle=True)


def test_workers_start_only_when_rows_need_them(tmp_path, images):
    datasets = {"images": images, "threads": transformed(tmp_path, "pid")}
    with serve_all(tmp_path, datasets) as server:
        assert set(epoch(server, "threads")["pid"].to_pylist()) == {server.process.pid}
        assert len(read_table(Dataset(server.address, "images", columns=["id"]))) == ROWS
        assert children(server) == memory(server)["workers"] == []
        epoch(server, "images")
        seen = memory(server)
        assert {w["pid"] for w in seen["workers"]} == {child.pid for child in children(server)}
        assert 1 <= len(seen["workers"]) <= machine.cores()
        held = sum(worker["private_bytes"] for worker in seen["workers"])
        assert 10 * MIB < held <= seen["budget"]["workers_bytes"]


def test_datasets_share_the_pool_and_a_transform_on_threads_stays_there(tmp_path, images):
    own = transformed(tmp_path, "pid", transform_processes=True)
    datasets = {"a": own, "b": own, "images": images | {"transform": "user_transforms:pid"}}
    with serve_all(tmp_path, datasets) as server:
        with ThreadPoolExecutor() as pool:
            a, b, after_images = pool.map(epoch, [server] * 3, datasets)
        assert set(after_images["pid"].to_pylist()) == {server.process.pid}
        workers = {child.pid for child in children(server)}
        assert {*a["pid"].to_pylist(), *b["pid"].to_pylist()} <= workers
        assert len(workers) <= machine.cores()


def test_pixels_are_the_same_on_threads_after_a_kill_and_without_the_cache_files(tmp_path, images):
    with serve_all(tmp_path, {"i": images}, "--memory-limit", "128MiB") as server:
        expected = epoch(server)
        assert not children(server)
    with serve_all(tmp_path, {"i": images}) as server:
        assert epoch(server) == expected
        workers = children(server)
        for worker in workers:
            worker.kill()
        shutil.rmtree(tmp_path / ".cache")
        assert epoch(server) == expected
        crashes = f"batchwire_worker_crashes_total {len(workers)}.0"
        assert crashes in get(server, "/metrics").text


def test_every_frame_before_a_failing_one_is_served(tmp_path):
    """Each row fills a frame, and several frames go to a worker in one call."""
    rows = range(250, 330)
    columns = {"id": rows, "x": [bytes(MIB)] * len(rows)}
    failing = transformed(tmp_path, "fails_at_300", transform_processes=True)
    failing["path"] = save(tmp_path / "wide.arrow", columns)
    with serve_all(tmp_path, {"t": failing}) as server:
        seen = []
        with pytest.raises(BatchwireError, match=r"row.* 50.* raised ValueError"):
            seen.extend(b["id"].item() for b in Loader(Dataset(server.address, augment=True), 1))
        assert seen == list(range(250, 300))
        eventually(lambda: memory(server)["budget"]["used_bytes"] == 0)


def test_workers_stay_within_half_of_the_memory_limit(tmp_path):
    heavy = transformed(tmp_path, "heavy", transform_processes=True, transform_workers=8)
    with serve_all(tmp_path, {"t": heavy}, "--memory-limit", "500MiB") as server:
        for _ in range(3):
            assert ids(Loader(Dataset(server.address), 2)) == list(range(ROWS))
        seen = memory(server)
        held = sum(child.memory_full_info().uss for child in children(server))
        assert 60 * MIB < held <= 250 * MIB
        assert 60 * MIB < seen["budget"]["workers_bytes"] <= 250 * MIB
        assert "Raise it to use more cores" in server.log


def test_the_default_limit_has_room_for_users_code(monkeypatch):
    monkeypatch.setattr(machine, "cgroup_limit", lambda: None)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**50))
    stored, code = DatasetSettings(path="a"), DatasetSettings(source="a:b")
    assert Settings().memory_for([stored, code]) == 2**49 > Settings().memory_for([stored])
    assert Settings(memory_limit="1GiB").memory_for([code]) == 2**30


def test_a_worker_that_outgrows_the_share_is_not_started_again_and_again(tmp_path):
    with ThreadPoolExecutor() as threads, contextlib.closing(WorkerPool(Budget(2**29))) as pool:
        pool.size = 2
        threads.submit(pool.run, pid_once_exists, [(tmp_path / "go",)])
        eventually(pool.snapshot)
        (first,) = (worker.pid for worker in pool.snapshot())
        assert pool.run(pid_holding, [(200 * MIB,)]) != [first]
        touch = (tmp_path / "go").touch
        assert pool.run(pid_once_exists, [(tmp_path,)], check=touch) == [first]


def test_a_worker_stands_in_only_while_a_call_is_overdue(tmp_path, monkeypatch):
    pool, go = WorkerPool(Budget(2**30)), tmp_path / "go"
    pool.size = 1
    with ThreadPoolExecutor() as threads, contextlib.closing(pool):
        with monkeypatch.context() as patch:
            patch.setattr(process, "_OVERDUE_SECONDS", 0.1)
            overdue = threads.submit(pool.run, pid_once_exists, [(go,)])
            eventually(pool.snapshot)
            stand_in = pool.run(pid_once_exists, [(tmp_path,)])
            go.touch()
            assert overdue.result() != stand_in
        calls = [threads.submit(pool.run, pid_once_exists, [(go,)]) for _ in range(50)]
        assert {call.result()[0] for call in calls} == set(overdue.result())


def test_a_worker_that_is_still_importing_is_not_overdue(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_OVERDUE_SECONDS", 1)
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(2)\ndef call(): return 7")
    monkeypatch.syspath_prepend(tmp_path)
    call = importlib.import_module("slow_import").call
    with ThreadPoolExecutor() as threads, contextlib.closing(WorkerPool(Budget(2**30))) as pool:
        pool.size = 1
        assert list(threads.map(pool.run, [call] * 2, [[()]] * 2)) == [[7], [7]]
        assert len(pool.snapshot()) == 1


def test_a_free_worker_goes_to_the_function_that_has_the_fewest(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_OVERDUE_SECONDS", 60)
    first, rest, queued = tmp_path / "first", tmp_path / "rest", set()

    def waiting(function, *arguments):
        """Only a call that is in the queue is checked."""
        call = threads.submit(pool.run, function, [arguments], lambda: queued.add(function))
        eventually(lambda: function in queued)
        return call

    with ThreadPoolExecutor() as threads, contextlib.closing(WorkerPool(Budget(2**30))) as pool:
        pool.size = 2
        for path in (first, rest):
            threads.submit(pool.run, pid_once_exists, [(path,)])
        eventually(lambda: len(pool.snapshot()) == 2)
        waiting(pid_once_exists, rest)
        quick = waiting(machine.cores)
        first.touch()
        assert quick.result(20) == [machine.cores()]


def test_calls_that_hang_or_wait_end_with_their_streams(tmp_path):
    stuck = transformed(tmp_path, "stuck", transform_processes=True)
    datasets = {"stuck": stuck, "next": transformed(tmp_path, "same", transform_processes=True)}
    # It holds one worker, so none can stand in.
    with serve_all(tmp_path, datasets, "--memory-limit", "200MiB") as server:
        (hung,) = children(server)
        hanging, waiting = (Loader(Dataset(server.address, n, augment=True), 9) for n in datasets)
        with ThreadPoolExecutor() as threads, contextlib.closing(hanging):
            threads.submit(list, hanging)
            eventually(lambda: memory(server)["workers"][0]["busy"])
            used = memory(server)["budget"]["used_bytes"]
            with contextlib.closing(waiting):
                threads.submit(list, waiting)
                eventually(lambda: any(s["dataset"] == "next" for s in memory(server)["streams"]))
            eventually(lambda: memory(server)["budget"]["used_bytes"] <= used)
        eventually(lambda: has_ended(hung) and not memory(server)["budget"]["used_bytes"])
        assert ids(Loader(Dataset(server.address, "next"), 9)) == list(range(ROWS))
        assert "crashed" not in server.log


def test_a_claim_that_waits_evicts_a_worker_once_it_has_rested():
    rested = threading.Event()

    def evict():
        evicted, budget.workers = budget.workers * rested.is_set(), 50 * (not rested.is_set())
        looked.set()
        return bool(evicted)

    budget, looked = Budget(100, evict), threading.Event()
    budget.workers = 50
    with ThreadPoolExecutor() as threads:
        claim = threads.submit(budget.take, 80, "An image", 30)
        looked.wait()
        rested.set()
        claim.result(10)
    assert (budget.used, budget.workers) == (80, 0)


def test_an_image_that_does_not_fit_beside_the_workers_is_decoded_on_threads(tmp_path):
    Image.new("RGB", (5500, 5500), "white").save(file := io.BytesIO(), "JPEG")
    path = save(tmp_path / "large.parquet", {"image": [file.getvalue()]})
    large = {"path": path, "image": {"resize": [8, 8]}}
    with serve_all(tmp_path, {"large": large}, "--memory-limit", "400MiB") as server:
        (batch,) = Loader(Dataset(server.address, "large"), 1)
        assert batch["image"].min() == 255
        assert not children(server)


def test_a_claim_that_cannot_fit_beside_its_own_worker_does_not_wait():
    with pytest.raises(LimitError):
        Budget(100).take(80, "An image", 30, held=30)


@pytest.fixture
def lone_pool(monkeypatch):
    """Has memory for one worker, which hangs after a second."""
    monkeypatch.setattr("batchwire_service.stages.workers.pool.PATIENCE_SECONDS", 1)
    monkeypatch.setattr("batchwire_service.stages.workers.pool._WATCH_SECONDS", 0.1)
    with contextlib.closing(WorkerPool(Budget(200 * MIB))) as pool:
        yield pool


def test_a_call_that_hangs_is_made_again_in_another_worker(tmp_path, lone_pool):
    pids = lone_pool.run(pid_after, [(0,)])
    pids += lone_pool.run(hang_once, [(tmp_path / "calling",)])
    pids += lone_pool.run_apart(Loading(hang_once, tmp_path / "loading"), [()], lambda: None)
    os.kill(pids[-1], signal.SIGSTOP)
    # More than the socket holds, so that sending it blocks.
    pids += lone_pool.run(pid_after, [(0, bytes(8 * MIB))])
    assert len(set(pids)) == 4
    assert [worker.pid for worker in lone_pool.snapshot()] == pids[-1:]
    assert lone_pool.crashes == 0


def test_code_that_is_always_slow_finishes_and_is_interrupted_only_once(lone_pool):
    assert lone_pool.run(pid_after, [(1.5,)]) == lone_pool.run(pid_after, [(1.5,)])


def test_a_source_that_is_being_read_is_not_interrupted(tmp_path, lone_pool):
    lone_pool.run(Loading(faulty_code.read_slowly, tmp_path / "starts"), [()])
    assert (tmp_path / "starts").read_text() == "x"


def test_the_only_worker_is_replaced_if_it_leaks_and_kept_if_it_is_large():
    budget, sizes = Budget(400 * MIB), []
    with contextlib.closing(WorkerPool(budget)) as pool:
        for _ in range(16):
            pool.run(keep, [(20 * MIB,)])
            sizes.append(budget.workers)
        assert 250 * MIB < max(sizes) < budget.limit
    with contextlib.closing(WorkerPool(budget)) as pool:
        pids = [pool.run(keep, [(size,)])[0] for size in (0, 450 * MIB, *[MIB] * 5)]
        assert len(set(pids)) == 1
        assert budget.workers > 450 * MIB
        assert budget.free == 200 * MIB


def test_a_segfault_names_its_row(tmp_path):
    path = save(tmp_path / "t.parquet", {"id": np.arange(3000)})
    transform = {"transform": "faulty_code:segfaulting_transform", "transform_processes": True}
    datasets = {
        "source": {"source": "faulty_code:Segfaulting"},
        "transform": {"path": path, "mode": "stream", **transform},
    }
    with serve_all(tmp_path, datasets, "--memory-limit", "200MiB") as server:
        for name in datasets:
            row = f"Row {BAD_ROW}" + rf" \(t\.parquet, row {BAD_ROW}\)" * (name == "transform")
            with pytest.raises(BatchwireError, match=f"{row}: the {name} .* crashed"):
                Loader(Dataset(server.address, name), 100).batch_at(BAD_ROW // 100)


def test_what_a_worker_started_ends_with_it():
    with contextlib.closing(WorkerPool(Budget(2**30))) as pool:
        child = psutil.Process(*pool.run(faulty_code.start_stubborn_process, [()]))
        shared = Path("/dev/shm", *pool.run(faulty_code.share_memory, [()]))
        assert shared.exists()
        os.kill(pool.snapshot()[0].pid, signal.SIGKILL)
        eventually(lambda: not pool.snapshot() and has_ended(child) and not shared.exists())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_whose_source_is_stuck_ends_and_leaves_no_process(tmp_path, number):
    stuck = {"source": "faulty_code:stuck_source", "source_args": ["stuck"]}
    with serve_all(tmp_path, {"s": stuck}, "--memory-limit", "200MiB", ready=False) as server:
        eventually((tmp_path / "stuck").exists)
        started = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(number)
        assert server.process.wait(20) == (0 if number == signal.SIGTERM else -number)
        assert "Preparing did not stop" not in server.log
    assert len(started) == 2
    eventually(lambda: all(map(has_ended, started)))


KILLED_PARENT = """
import os, pathlib, time, batchwire_service, faulty_code

def wait():
    pathlib.Path("waiting").touch()
    time.sleep(600)

class SlowToSave(faulty_code.Segfaulting):
    def __reduce__(self):
        wait()

with batchwire_service.local({"table": {"id": [1]}, "other": %s}):
    # As a DataLoader's worker would, the fork holds all of the parent's pipes open.
    if not os.fork():
        os.read(0, 1)
        os._exit(0)
    wait()
"""


@pytest.mark.parametrize("other", ["{'id': [2]}", "SlowToSave()"], ids=["serving", "saving"])
def test_a_killed_parent_of_local_leaves_no_process_and_no_file(tmp_path, other):
    (temporary := tmp_path / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(USER_CODE)}
    env.pop("BATCHWIRE_CACHE_DIR", None)
    command = [sys.executable, "-c", KILLED_PARENT % other]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdin=subprocess.PIPE) as parent:
        eventually((tmp_path / "waiting").exists, 60)
        started = psutil.Process(parent.pid).children()
        parent.kill()
        (server,) = (each for each in started if "-m" in each.cmdline())
        eventually(lambda: has_ended(server))
    assert not list(temporary.iterdir())


def test_a_worker_that_hangs_dies_with_a_killed_server(tmp_path):
    busy = transformed(tmp_path, "busy", transform_processes=True)
    with ThreadPoolExecutor() as pool:
        with serve_all(tmp_path, {"t": busy}) as server:
            reading = pool.submit(list, Loader(Dataset(server.address, augment=True, timeout=1), 9))
            eventually((tmp_path / "busy").exists)
            workers = children(server)
        assert isinstance(reading.exception(), BatchwireError)
    assert workers
    eventually(lambda: all(map(has_ended, workers)))
