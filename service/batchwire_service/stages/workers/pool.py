"""`WorkerPool`: the spawned processes that all datasets share for decoding and for users' code.

    results = pool.run(function, [arguments, ...])

One worker calls the function with each tuple of arguments. The function is pickled once for each
worker, which keeps it for as long as it lives here. The results' buffers come back through shared
memory. The calling thread only waits, without the GIL.

A worker starts when a call finds none idle, up to one for each core and as far as memory allows:
the workers together are charged to the budget, for up to half of it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import StoppingError
from batchwire_service.core.sizes import human
from batchwire_service.stages.workers.arena import SLOT_BYTES, Arena
from batchwire_service.stages.workers.process import CrashError, WorkerProcess

log = logging.getLogger(__name__)

T = TypeVar("T")

# The most results of one call. Each worker is charged for as many slots, which are kept warm.
MAX_RESULTS = 6
# Python, NumPy, Arrow and the decoders, with a frame or two. It stands until a worker has measured.
_FIRST_GUESS = 88 * 2**20
# Threads that decode keep about so many cores busy, before the GIL holds them back.
_CORES_FOR_THREADS = 4
# How often the first caller in the queue looks for an overdue worker, or for room.
_LOOK_SECONDS = 0.3
# A worker that has rested this long gives way to a stream or a large row.
_EVICTABLE_SECONDS = 1
# A call is given up after so many crashes, or more if the worker was killed from outside.
_CRASHES, _KILLS = 2, 8


@dataclass(frozen=True)
class WorkerInfo:
    """One worker process, as `/memory` shows it."""

    pid: int
    busy: bool
    private_bytes: int


class WorkerPool:
    """A server's workers. It has none until `run` is called.

    Attributes:
        size: The most that run at once, memory allowing.
        is_affordable: Whether the budget holds enough of them to beat threads.
        crashes: How many have died by themselves.
    """

    def __init__(self, budget: Budget) -> None:
        self.size, self.crashes = machine.cores(), 0
        self._budget = budget
        self._share = budget.limit // 2
        self.is_affordable = self._share >= min(self.size, _CORES_FOR_THREADS) * _charged(
            _FIRST_GUESS
        )
        self._arena: Arena | None = None
        self._busy: set[WorkerProcess] = set()
        # The last to be used is used next.
        self._idle: list[WorkerProcess] = []
        self._queue = deque[threading.Condition]()
        self._closed = self._warned = False
        # Never held while the budget's own is taken, since the budget calls `evict` under that.
        self._lock = threading.Lock()

    def run(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Raises what `function` does if that is a `BatchwireError`, or else `CrashError`."""
        crashes = kills = 0
        while True:
            worker = self._take()
            try:
                return worker.call(function, arguments)
            except CrashError as error:
                if self._closed:
                    raise StoppingError from None
                crashes, kills = crashes + (not error.killed), kills + error.killed
                if crashes == _CRASHES or kills == _KILLS:
                    raise
            finally:
                self._give(worker)

    def snapshot(self) -> list[WorkerInfo]:
        with self._lock:
            self._drop_dead()
            return [WorkerInfo(w.pid, w in self._busy, w.memory) for w in self._all()]

    def evict(self) -> bool:
        """Ends the worker that has rested longest, if there is one."""
        with self._lock:
            if not self._idle or time.monotonic() - self._idle[0].since < _EVICTABLE_SECONDS:
                return False
            self._idle.pop(0).close()
            self._charge()
        return True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.stop()
            while self._idle:
                self._idle.pop().close()
            self._wake()

    def _take(self) -> WorkerProcess:
        """Callers are served in turn, so that a busy dataset cannot starve another."""
        with self._lock:
            self._queue.append(turn := threading.Condition(self._lock))
            try:
                while not (worker := self._queue[0] is turn and self._available()):
                    turn.wait(_LOOK_SECONDS if self._queue[0] is turn else None)
            finally:
                self._queue.remove(turn)
                self._wake()
            worker.since = time.monotonic()
            self._busy.add(worker)
            self._charge()
        return worker

    def _available(self) -> WorkerProcess | None:
        if self._closed:
            raise StoppingError
        self._drop_dead()
        # Another may stand in for an overdue worker, and is left idle once that one has answered.
        if sum(not worker.is_overdue() for worker in self._busy) >= self.size:
            return None
        if self._idle:
            return self._idle.pop()
        memory = max((worker.memory for worker in self._busy), default=_FIRST_GUESS)
        # The first starts whatever it costs, or nothing would be served.
        if self._busy and not self._has_room(memory):
            return None
        if self._arena is None:
            slots = min(self._budget.limit // SLOT_BYTES, 2**14) + 1
            self._arena = Arena(slots, MAX_RESULTS * self.size)
        return WorkerProcess(self._arena, self._budget, memory)

    def _has_room(self, memory: int) -> bool:
        wanted = self._held() + _charged(memory)
        if wanted > self._share and not self._warned:
            self._warned = True
            log.warning(
                "Only %d of %d workers run, since each takes %s and together they get half of "
                "--memory-limit. Raise it to use more cores.",
                *(len(self._busy), self.size, human(memory)),
            )
        return wanted <= min(self._share, self._budget.limit * 7 // 8 - self._budget.used)

    def _give(self, worker: WorkerProcess) -> None:
        with self._lock:
            room = min(self._share, self._budget.limit * 15 // 16 - self._budget.used)
            is_surplus = self._held() > room and len(self._busy) + len(self._idle) > 1
            self._busy.remove(worker)
            worker.since = time.monotonic()
            if self._closed or (is_surplus and worker.is_alive()):
                worker.close()
            else:
                self._idle.append(worker)
            self._drop_dead()
            self._wake()

    def _drop_dead(self) -> None:
        for worker in [each for each in self._idle if not each.is_alive()]:
            log.warning("The worker %d crashed or was killed, and will be replaced.", worker.pid)
            self.crashes += 1
            self._idle.remove(worker)
            worker.close()
        self._charge()

    def _wake(self) -> None:
        if self._queue:
            self._queue[0].notify()

    def _all(self) -> list[WorkerProcess]:
        return [*self._busy, *self._idle]

    def _held(self) -> int:
        return sum(_charged(worker.memory) for worker in self._all())

    def _charge(self) -> None:
        self._budget.workers = min(self._held(), self._share)


def _charged(memory: int) -> int:
    return memory + MAX_RESULTS * SLOT_BYTES
