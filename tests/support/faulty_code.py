"""Users' code that hangs, leaks, segfaults or starts processes. Workers call it."""

import ctypes
import os
import resource
import subprocess
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

MIB, BAD_ROW = 2**20, 1234
_KEPT = []


def hang_once(marker):
    if not marker.exists():
        marker.touch()
        time.sleep(600)
    return os.getpid()


def pid_after(seconds, *_):
    time.sleep(seconds)
    return os.getpid()


class Loading:
    """A function that a worker loads by calling `setup(*arguments)`, as it makes a source."""

    def __init__(self, setup, *arguments):
        self.state = setup, arguments

    def __setstate__(self, state):
        setup, arguments = state["state"]
        self.result = setup(*arguments)

    def __call__(self):
        return self.result


def read_slowly(starts):
    with starts.open("a") as file:
        file.write("x")
    for _ in range(25):
        with Path("/dev/zero").open("rb") as zeros:
            zeros.read(MIB)
        time.sleep(0.1)


def keep(size):
    _KEPT.append(b"x" * size)
    return pid_after(0.04)


def segfault_at(rows):
    if BAD_ROW in rows:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)


class Segfaulting:
    def __len__(self):
        return 3000

    def __getitem__(self, index):
        segfault_at([index])
        return {"id": index}


def segfaulting_transform(batch, seeds):
    segfault_at(batch["id"].to_pylist())
    return batch


def start_stubborn_process():
    """Gives the id of a process that ignores SIGTERM."""
    command = ["sh", "-c", "trap '' TERM IO; echo; exec sleep 600"]
    _KEPT.append(child := subprocess.Popen(command, stdout=subprocess.PIPE))
    child.stdout.readline()
    return child.pid


def share_memory():
    _KEPT.append(shared := SharedMemory(create=True, size=1))
    return shared.name


def stuck_source(marker):
    """Starts a process, says so, and never returns."""
    start_stubborn_process()
    Path(marker).touch()
    time.sleep(600)
