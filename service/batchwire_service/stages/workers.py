"""Calling the user's own function, on the calling thread or in spawned processes."""

import functools
import importlib
import inspect
import logging
import multiprocessing
import operator
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.stages.base import Seeds

log = logging.getLogger(__name__)

# What went wrong, in a line and in full.
Failure = tuple[str, str]


class UserFunction:
    """A `module:function`, and the processes that run it. With none, it runs on the caller."""

    def __init__(self, name: str, processes: int) -> None:
        self.name = name
        _load(name)
        self._workers = [_Worker() for _ in range(processes)]
        # The last to be used is used next, so that a worker starts only when it is needed.
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch | Failure:
        if not self._workers:
            return _run(self.name, batch, seeds.values, seeds.augment)
        worker = self._idle.get()
        try:
            return worker.run(self.name, batch, seeds.values, seeds.augment)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()


class _Worker:
    """One process to itself, so that its crash costs no other call its work."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run(
        self, name: str, batch: pa.RecordBatch, seeds: Array, augment: bool
    ) -> pa.RecordBatch | Failure:
        for _ in range(2):
            spawn = multiprocessing.get_context("spawn")
            self._pool = self._pool or ProcessPoolExecutor(1, spawn, _start_worker)
            try:
                return self._pool.submit(_run, name, batch, seeds, augment).result()
            except BrokenProcessPool:
                log.warning("A worker of the transform %s crashed, and is being replaced.", name)
                self.stop()
        return "crashed its process twice", ""

    def stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(wait=False, cancel_futures=True)


def _start_worker() -> None:
    def exit_with_server() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_server, daemon=True).start()


def _run(name: str, batch: pa.RecordBatch, seeds: Array, augment: bool) -> pa.RecordBatch | Failure:
    """Failures are returned as text, since the user's exception may not pickle."""
    function, takes_augment = _load(name)
    try:
        result = function(batch, seeds, **({"augment": augment} if takes_augment else {}))
    except BaseException as error:
        return f"raised {type(error).__name__}: {error}", traceback.format_exc()
    if not isinstance(result, pa.RecordBatch):
        return f"returned a {type(result).__name__}, not a pyarrow.RecordBatch", ""
    return result


@functools.cache
def _load(name: str) -> tuple[Callable[..., object], bool]:
    module, _, path = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function: Callable[..., object] = operator.attrgetter(path)(importlib.import_module(module))
        return function, "augment" in inspect.signature(function).parameters
    except (Exception, SystemExit) as error:
        raise DataError(
            f"Cannot load the transform {name}: {type(error).__name__}: {error}. Its module must "
            "be installed, or lie in the working folder or beside batchwire.toml."
        ) from error
