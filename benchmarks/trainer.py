"""One contender in a process of its own, so that its CPU and memory are told apart. Linux only."""

import contextlib
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tensors
from contenders import CONTENDERS

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["contenders"])


def mib(pid, file, *keys):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(keys)) / 1024


def anonymous_mib(pid, workers=()):
    """Mapped files do not count, nor what a worker still shares with its parent."""
    own = mib(pid, "status", "RssAnon", "RssShmem") if pid else 0
    return own + sum(mib(worker, "smaps_rollup", "Private_Dirty") for worker in workers)


class _Trainer:
    def start(self, name, workload, folder, settings):
        """The seconds to the first batch."""
        self._idle, began = anonymous_mib("self"), time.perf_counter()
        self._stack, self._rows = contextlib.ExitStack(), workload.rows
        contender = CONTENDERS[name][0](workload, folder, **settings)
        self._loader, self._server = self._stack.enter_context(contender)
        next(iter(self._loader))
        return time.perf_counter() - began

    def run(self, seconds):
        """Epochs, for about so long: rows a second, and the CPU seconds for each row.

        Whoever reads only a part of an epoch pays only that part of the wait for its first batch.
        """
        own, rows, first = self._processes(), 0, None
        before, began = self._cpu(own), time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds:
            for batch in self._loader:
                rows += batch if type(batch) is float else next(iter(batch.values())).shape[0]
                spent = time.perf_counter() - began
                if first is None:
                    first = rows, spent
                elif spent > seconds:
                    break
        used = self._cpu(own) - before
        self._settle(own)
        # Among a few batches that would mislead, as workers deliver their first ones together.
        unread = max(0, 1 - rows / self._rows) if rows >= 10 * first[0] else 0
        return (rows - unread * first[0]) / (spent - unread * first[1]), used / rows

    def peaks(self, seconds):
        """MiB of the trainer and its workers, beyond an idle torch, and of the server."""
        workers, samples, done = [p.pid for p in self._processes()[1:]], [], threading.Event()

        def sample():
            while not done.wait(0.05):
                own = anonymous_mib("self", workers) - self._idle
                samples.append((own, anonymous_mib(self._server)))

        (sampler := threading.Thread(target=sample)).start()
        self.run(seconds)
        done.set()
        sampler.join()
        return np.max(samples, axis=0).tolist()

    def delivered(self, names, seconds):
        """The hashes of an epoch's rows, and whether it ended in time."""
        hashes, began = [], time.perf_counter()
        for batch in self._loader:
            tensors.check_form(batch)
            hashes.append(tensors.row_hashes(batch, names))
            if time.perf_counter() - began > seconds:
                return np.concatenate(hashes), False
        return np.concatenate(hashes), True

    def stop(self):
        self._loader = None
        self._stack.close()

    def _processes(self):
        me = psutil.Process()
        return [me, *(child for child in me.children() if child.pid != self._server)]

    def _cpu(self, processes):
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def _settle(self, processes):
        """Workers go on prefetching after a `break`, which must not slow the next contender."""
        before = None
        while before is None or self._cpu(processes) - before > 0.025:
            before = self._cpu(processes)
            time.sleep(0.1)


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
