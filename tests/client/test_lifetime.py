"""Streams, threads and memory end when they should."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader, Tensors
from support.processes import eventually, run
from support.rows import ids, save
from support.servers import FREE_PORTS, free_port, get, serve

MIB = 2**20


def streams(server):
    return get(server, "/memory").json()["streams"]


def assert_freed(server):
    eventually(lambda: not streams(server))
    assert get(server, "/memory").json()["budget"]["used_bytes"] == 0
    assert not is_prefetching()


def is_prefetching():
    return "batchwire-prefetch" in [thread.name for thread in threading.enumerate()]


@pytest.fixture(scope="module", autouse=True)
def no_other_loader():
    """One of an earlier module may still be waiting for the answer of a server that is gone."""
    eventually(lambda: gc.collect() >= 0 and not is_prefetching(), 60)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("leave", ["break", "raise", "close", "with"])
def test_leaving_the_loop_frees_the_stream(server, wide, leave, no_collector):
    loader = Loader(wide, 4, prefetch_bytes=4 * MIB)
    if leave in ("close", "with"):
        batches = iter(loader)
        next(batches)
        assert [stream["dataset"] for stream in streams(server)] == ["wide"]
        loader.close() if leave == "close" else loader.__exit__(None, None, None)
    else:
        try:
            for _ in loader:
                assert len(streams(server)) == 1
                if leave == "break":
                    break
                raise KeyError
        except KeyError:
            pass
    assert_freed(server)


def test_an_error_in_collate_fn_arrives_in_its_turn(server, wide):
    def collate(batch):
        if batch["id"][0].as_py() == 8:
            raise ZeroDivisionError("mine")
        return batch["id"].to_pylist()

    loader, seen = Loader(wide, 4, collate_fn=collate), []
    with pytest.raises(ZeroDivisionError, match="mine"):
        seen.extend(loader)
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert loader.state_dict()["position"] == 8
    assert_freed(server)


TRAINER = """
import signal, sys, threading, traceback, batchwire
# A shell starts background jobs, such as these tests may be, with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
dataset = batchwire.Dataset(sys.argv[1], sys.argv[2])
loader = batchwire.Loader(dataset, 4, prefetch_bytes=2**22, collate_fn=batchwire.Arrays())
batches = iter(loader)
next(batches)
print("iterating", flush=True)

def say_when_waiting(main):
    while "wait_for" not in [call.name for call in traceback.extract_stack(frames()[main])]:
        pass
    print("waiting", flush=True)
    if sys.stdin.readline():
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

if line := sys.stdin.readline():
    frames = sys._current_frames
    threading.Thread(target=say_when_waiting, args=[threading.get_ident()], daemon=True).start()
    list(batches if line == "go on\\n" else loader)
"""


def trainer(address, name):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", TRAINER, address, name], text=True, **pipes)
    assert process.stdout.readline() == "iterating\n"
    return process


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_the_end_of_the_script_frees_the_stream(server, ending):
    with trainer(server.address, "wide") as process:
        assert len(streams(server)) == 1
        if ending:
            process.send_signal(ending)
            process.wait(30)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == (-ending if ending else 0)
    assert ending or not errors
    assert_freed(server)


@pytest.fixture
def big(tmp_path):
    return save(tmp_path / "big.arrow", {"id": np.arange(6_000_000)})


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert_freed(server)


def test_the_trainer_exits_although_the_server_is_dead(tmp_path, big):
    with serve(tmp_path, big, *FREE_PORTS) as server, trainer(server.address, "big") as process:
        server.process.kill()
        process.communicate(timeout=15)
        assert process.returncode == 0


def test_the_trainer_exits_although_the_server_is_frozen(server):
    with trainer(server.address, "wide") as process, frozen(server):
        process.communicate(timeout=15)
        assert process.returncode == 0


@pytest.mark.parametrize(
    ("order", "thread"), [("go on", "main"), ("begin again", "main"), ("begin again", "other")]
)
def test_ctrl_c_ends_the_wait_for_a_frozen_server(server, order, thread):
    with trainer(server.address, "wide") as process, frozen(server):
        print(order, file=process.stdin, flush=True)
        assert process.stdout.readline() == "waiting\n"
        assert process.poll() is None
        if thread == "main":
            process.send_signal(signal.SIGINT)
        else:
            print("interrupt", file=process.stdin, flush=True)
        assert "KeyboardInterrupt" in process.communicate(timeout=15)[1]


def test_a_restart_loses_no_row_and_other_data_is_refused(tmp_path, big):
    ports = ["--port", free_port(), "--http-port", 0]
    with serve(tmp_path, big, *ports) as server:
        loader = Loader(Dataset(server.address), 300_000, prefetch_bytes=0, collate_fn=Arrays())
        batches = iter(loader)
        seen = [next(batches)["id"]]
    with serve(tmp_path, big, *ports):
        seen += [batch["id"] for batch in islice(batches, 9)]
    assert np.array_equal(np.concatenate(seen), np.arange(3_000_000))
    save(big, {"id": np.arange(6_000_000) + 1})
    with serve(tmp_path, big, *ports), pytest.raises(BatchwireError, match="different data"):
        list(batches)


def test_a_lost_server_gives_an_error_after_the_timeout(tmp_path, big):
    with serve(tmp_path, big, *FREE_PORTS) as server:
        batches = iter(Loader(Dataset(server.address, timeout=1), 1000, prefetch_bytes=0))
        next(batches)
    with pytest.raises(BatchwireError, match=f"Cannot reach .* {server.address}.*after 1 s"):
        list(batches)


@pytest.mark.parametrize("collate_fn", [None, lambda batch: Tensors()(batch)])
def test_a_slow_trainer_holds_the_server_back(server, wide, collate_fn):
    def sent():
        return streams(server)[0]["bytes_sent"]

    batches = iter(Loader(wide, 16, prefetch_bytes=16 * MIB, collate_fn=collate_fn))
    next(batches)
    eventually(lambda: sent() > 8 * MIB)
    # In the time that the server takes to send all rows to another, it could have sent them here.
    assert ids(Loader(wide, 16)) == list(range(3200))
    assert sent() < 23 * MIB
    assert ids(batches) == list(range(16, 3200))


@pytest.mark.parametrize("batch_size", [2, 100])
def test_holding_one_tensor_keeps_nothing_else_alive(server, batch_size):
    """tracemalloc sees both gRPC's messages and NumPy's arrays, which back every tensor."""
    wide = Dataset(server.address, "wide", transport="grpc")
    tracemalloc.start()
    try:
        with Loader(wide, batch_size) as loader:
            kept = [batch["id"] for batch in loader]
        alive, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak > MIB
    assert alive < 1000 * len(kept) + 100_000
    assert all(tensor.untyped_storage().nbytes() == 8 * batch_size for tensor in kept)


@pytest.mark.parametrize("batch_size", [3, 100])
def test_changing_one_tensor_changes_no_other(wide, batch_size):
    loader = Loader(wide, batch_size)
    # Only a view of each is kept, so that a pool which reused memory too early would show.
    kept = [(batch["id"], batch["image"][:, :2]) for batch in islice(loader, 24)]
    for row_ids, image in kept[::2]:
        row_ids.fill_(-1)
        image.fill_(-1)
    for step, (row_ids, image) in enumerate(kept):
        expected = (
            range(step * batch_size, (step + 1) * batch_size) if step % 2 else [-1] * batch_size
        )
        assert row_ids.tolist() == image[:, 1].tolist() == list(expected)
        assert image.untyped_storage().nbytes() == batch_size * 2**16


def test_use_after_a_fork_says_what_to_do(server):
    script = f"""
import os, batchwire
dataset = batchwire.Dataset({server.address!r}, "n5")
loader = batchwire.Loader(dataset, 2, collate_fn=batchwire.Arrays())
if not os.fork():
    try:
        list(loader)
    except batchwire.BatchwireError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(len(list(loader)))
"""
    child, parent = run(sys.executable, "-c", script).stdout.splitlines()
    assert "'spawn'" in child
    assert parent == "3"
