"""Preparing many parts at once: on threads at first, and in worker processes if that pays."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from batchwire_service.cache.files import Claim
from batchwire_service.core import machine
from batchwire_service.core.errors import StoppingError
from batchwire_service.ingest.parts.making import PartJob, PartMaker, Report
from batchwire_service.storage.threads import awaited

# Takes the share done, from 0 to 1. It may raise to stop the work.
Progress = Callable[[float], None]
# Turns a `PartMaker` into a function that runs it in a worker process.
Delegate = Callable[[PartMaker], Callable[[PartJob, Report], Any]]

# About the most that preparing one part holds. All parts together get half of the memory limit.
_LANE_BYTES = 192 * 2**20
# A worker takes about a second to start, so there must be more work left than that.
_WORTH_WORKERS_SECONDS, _SURELY_LONG_BYTES = 2.5, 2**31
# The time left is estimated only after this long, since the first files also load libraries.
_TELLING_SECONDS = 0.7
_WORKER_PATIENCE_SECONDS = 0.1
# With more lanes than this, the server's own process is kept free to append their parts.
_LANES_WITH_A_LOCAL_ONE = 4


@dataclass(frozen=True)
class Crew:
    """A server's means of preparing parts.

    Attributes:
        lanes: How many parts may be prepared at once.
        delegate: None if no worker process may be used.
    """

    lanes: int = 1
    delegate: Delegate | None = None

    @classmethod
    def within(cls, memory_limit: int, delegate: Delegate) -> "Crew":
        return cls(max(1, min(machine.cores(), memory_limit // 2 // _LANE_BYTES)), delegate)


class Shift:
    """Runs a list of jobs on a crew, and reports their progress.

    Attributes:
        done: The bytes of the files that have been read.
    """

    def __init__(
        self,
        jobs: Sequence[PartJob],
        maker: PartMaker,
        crew: Crew,
        claim: Claim,
        warn: Callable[..., None],
        progress: Progress,
    ) -> None:
        self._jobs, self._maker, self._lanes = jobs, maker, min(crew.lanes, len(jobs))
        self._in_worker = crew.delegate and self._lanes > 1 and crew.delegate(maker)
        self._claim, self._warn, self._progress = claim, warn, progress
        self.done, self._total = 0, sum(group.size for job in jobs for group in job.groups) or 1
        self._began, self._has_ended = time.monotonic(), False
        self._was_long = self._total > _SURELY_LONG_BYTES
        self._lock = threading.Lock()
        self._local = threading.Semaphore(1 if self._lanes <= _LANES_WITH_A_LOCAL_ONE else 0)

    def results(self) -> Generator[Any, None, None]:
        """Yields each job's result, in the jobs' order. Closing the generator stops the jobs."""
        if self._lanes < 2:
            yield from map(self._run, self._jobs)
            return
        with ThreadPoolExecutor(self._lanes, "batchwire-prepare") as pool:
            try:
                for future in [pool.submit(self._run, job) for job in self._jobs]:
                    yield awaited(future, lambda: self._report(0, 0, []))
            finally:
                self._has_ended = True
                pool.shutdown(cancel_futures=True)

    def _run(self, job: PartJob) -> Any:
        """Prepares one part: in this process if its lane is free or the work is short."""
        job = job._replace(threads=max(1, machine.cores() // self._lanes))
        if self._local.acquire(blocking=False):
            try:
                return self._maker(job, self._report)
            finally:
                self._local.release()
        if self._in_worker and self._is_long():
            return self._in_worker(job._replace(patience=_WORKER_PATIENCE_SECONDS), self._report)
        return self._maker(job, self._report)

    def _is_long(self) -> bool:
        """Whether enough work is left, by the speed so far, to be worth starting workers."""
        spent = time.monotonic() - self._began
        if self.done > 0 and spent > _TELLING_SECONDS:
            left = spent * (self._total - self.done) / self.done
            self._was_long |= left > _WORTH_WORKERS_SECONDS
        return self._was_long

    def _report(self, read: int, written: int, warnings: list[tuple[Any, ...]]) -> None:
        with self._lock:
            if self._has_ended:
                raise StoppingError
            for warning in warnings:
                self._warn(*warning)
            self.done += read
            self._claim(written)
            self._progress(min(1, self.done / self._total))
