"""One contender in a process of its own, so that its CPU and memory are told apart. Linux only."""

import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import tensors
from contenders import CONTENDERS
from harness import cpu_seconds, peaks, proc_mib, rows_in

SETTLE_SECONDS, MAX_SETTLE_SECONDS = 0.05, 10

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "cv2", "pyarrow.parquet", "pyarrow.flight"])


def trainer_mib(workers=()):
    """Mapped files do not count, nor what a worker still shares with its parent."""
    own = proc_mib("self", "status", "RssAnon") + proc_mib("self", "smaps_rollup", "Pss_Shmem")
    return own + sum(proc_mib(worker, "smaps_rollup", "Private_Dirty") for worker in workers)


def server_mib(pids):
    """Mapped files do not count, and a shared page is divided among those who map it."""
    return sum(proc_mib(pid, "smaps_rollup", "Pss_Anon", "Pss_Shmem") for pid in pids)


def family(pid):
    """A process and all its descendants."""
    return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}


def cpu_by_process(pids):
    seconds = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            seconds[pid] = cpu_seconds(pid)
    return seconds


def cpu_since(before, pids):
    return sum(seconds - before.get(pid, 0) for pid, seconds in cpu_by_process(pids).items())


class _Trainer:
    def start(self, name, workload, folder, settings):
        """The seconds to the first batch."""
        self._idle, began = trainer_mib(), time.perf_counter()
        self._stack, self._rows = contextlib.ExitStack(), workload.rows
        contender = CONTENDERS[name].start(workload, folder, **settings)
        self._loader, self._server = self._stack.enter_context(contender)
        next(iter(self._loader))
        seconds = time.perf_counter() - began
        self._settle()
        return seconds

    def run(self, seconds):
        """Epochs, for about so long: rows a second, and the CPU seconds for each row.

        Whoever reads only a part of an epoch pays only that part of the wait for its first batch.
        """
        rows, first = 0, None
        before, began = cpu_by_process(self._own()), time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds:
            for batch in self._loader:
                rows += batch if type(batch) is float else rows_in(batch)
                spent = time.perf_counter() - began
                if first is None:
                    first = rows, spent
                elif spent > seconds:
                    break
        used = cpu_since(before, self._own())
        self._settle()
        # Among a few batches that would mislead, as workers deliver their first ones together.
        unread = max(0, 1 - rows / self._rows) if rows >= 10 * first[0] else 0
        return (rows - unread * first[0]) / (spent - unread * first[1]), used / rows

    def peaks(self, seconds):
        """MiB of the trainer, beyond an idle torch, and of the server. Both include workers."""
        workers, servers = self._own() - {os.getpid()}, self._servers()
        probes = lambda: trainer_mib(workers) - self._idle, lambda: server_mib(servers)
        with peaks(*probes, every=0.05) as most:
            self.run(seconds)
        return most

    def delivered(self, names, seconds):
        """The hashes of an epoch's rows, and whether it ended in time."""
        hashes, whole, began = [], True, time.perf_counter()
        for batch in self._loader:
            tensors.check_form(batch)
            hashes.append(tensors.row_hashes(batch, names))
            if time.perf_counter() - began > seconds:
                whole = False
                break
        self._settle()
        return np.concatenate(hashes), whole

    def stop(self):
        self._loader = None
        self._stack.close()

    def _servers(self):
        return family(self._server) if self._server else set()

    def _own(self):
        return family(os.getpid()) - self._servers()

    def _settle(self):
        """Prefetching goes on after a `break`, which must not slow the next contender."""
        pids, busy = family(os.getpid()), True
        deadline = time.monotonic() + MAX_SETTLE_SECONDS
        while busy and time.monotonic() < deadline:
            before = cpu_by_process(pids)
            time.sleep(SETTLE_SECONDS)
            busy = cpu_since(before, pids) > SETTLE_SECONDS / 4


_trainer = _Trainer()


def _call(method, *arguments):
    return getattr(_trainer, method)(*arguments)


@contextlib.contextmanager
def started(name, workload, folder, settings):
    """Gives a function that calls the trainer's methods, and the seconds to its first batch."""
    with ProcessPoolExecutor(1, _context) as process:

        def call(*arguments):
            return process.submit(_call, *arguments).result()

        first = call("start", name, workload, folder, settings)
        try:
            yield call, first
        finally:
            call("stop")
