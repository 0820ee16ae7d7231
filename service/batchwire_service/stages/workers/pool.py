"""`WorkerPool`: the spawned processes that all datasets share for decoding and for users' code.

    results = pool.run(function, [arguments, ...])

One worker calls the function with each tuple of arguments. The function is pickled once for each
worker, which keeps it for as long as it lives here. The results' buffers come back through shared
memory. The calling thread only waits, without the GIL.

A worker starts when a call finds none idle, up to one for each core and as far as memory allows:
the workers together are charged to the budget, for up to half of it. A worker that crashes, hangs
or leaks is replaced.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import StoppingError
from batchwire_service.core.sizes import human
from batchwire_service.stages.workers import messages
from batchwire_service.stages.workers.arena import SLOT_BYTES, Arena
from batchwire_service.stages.workers.process import CrashError, WorkerProcess
from batchwire_service.tables.base import Check

log = logging.getLogger(__name__)

T = TypeVar("T")

# The most results of one call. Each worker is charged for as many slots, which are kept warm.
MAX_RESULTS = 6
# A worker's size until it has measured: Python, NumPy, Arrow, the decoders and a frame or two.
_FIRST_GUESS = 88 * 2**20
# Threads that decode keep about so many cores busy, before the GIL holds them back.
_CORES_FOR_THREADS = 4
# How often a caller in the queue looks for an overdue worker, for room, and whether it may leave.
_LOOK_SECONDS = 0.3
# A worker that has rested this long gives way to a stream or a large row.
_EVICTABLE_SECONDS = 1
# A call is given up after so many crashes, or more if the worker was killed from outside.
_CRASHES, _KILLS = 2, 8
# A call that shows no progress for this long is made again in another worker. The code may only be
# slow, so each attempt gets several times as long, and any call twice as long as one that answered.
PATIENCE_SECONDS, _PATIENCE_GROWTH = 40.0, 4
_WATCH_SECONDS = 0.5
# How long `run_apart` waits for a second worker.
_APART_SECONDS = 0.5
# A worker that outgrew the budget is not tried again for so many of its lifetimes, or seconds.
_HELD_OFF_LIFETIMES, _HELD_OFF_SECONDS = 100, 3600


@dataclass(frozen=True)
class WorkerInfo:
    """One worker process, as `/memory` shows it."""

    pid: int
    busy: bool
    private_bytes: int


class _Turn(NamedTuple):
    """A caller's place in the queue. `function` is the id of what it wants called."""

    function: int
    may_go: threading.Condition


@dataclass
class _Attempt:
    """One worker's try at a call.

    Attributes:
        hangs: How many earlier tries were ended as hung.
        watched: The seconds for which it has been watched, without any that the server was paused.
        silences: For each `_activity`, the longest time without progress.
    """

    function: Callable[..., Any]
    hangs: int
    watched: float = 0
    silences: dict[object, float] = field(default_factory=dict)


class WorkerPool:
    """A server's workers. It has none until `run` is called.

    Attributes:
        size: The most workers that run at once, memory allowing.
        crashes: How many workers have crashed or been killed from outside.
    """

    def __init__(self, budget: Budget) -> None:
        self.size, self.crashes = machine.cores(), 0
        self._budget = budget
        self._share = budget.workers_share
        self._arena: Arena | None = None
        self._busy: dict[WorkerProcess, _Attempt] = {}
        # The idle workers, with the latest used last. That one is used next.
        self._idle: list[WorkerProcess] = []
        self._queue: list[_Turn] = []
        self._closed, self._warned = threading.Event(), False
        # The longest silence after which a call still answered, by `_activity`.
        self._slowest = weakref.WeakKeyDictionary[object, float]()
        # What each worker that passed the share alone seems to need. Growth beyond that is a leak.
        self._needs = weakref.WeakKeyDictionary[WorkerProcess, int]()
        # The size of the last worker that was ended as too large, and until when new workers are
        # expected to be as large.
        self._outgrown, self._outgrown_until = 0, 0.0
        # Never held while the budget's own is taken, since the budget calls `evict` under that.
        self._lock = threading.Lock()

    def is_affordable(self, working_bytes: float) -> bool:
        """Whether the budget holds enough workers to beat threads, and `working_bytes` besides."""
        each = _charged(_FIRST_GUESS)
        room = self._budget.limit * 3 // 4 - min(self._share, self.size * each)
        return self._share >= min(self.size, _CORES_FOR_THREADS) * each and working_bytes <= room

    def allow(self, size: int | None) -> None:
        """Raises the number of workers to `size`, for code that waits more than it computes."""
        self.size = max(self.size, size or 0)

    def run(
        self,
        function: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        check: Check = lambda: None,
        taken: Callable[[], None] = lambda: None,
        *,
        retry: bool = True,
        hear: Callable[..., None] = lambda *_: None,
    ) -> list[T]:
        """Calls `function` with each tuple of `arguments` in one worker, and gives the results.

        A `BatchwireError` of the function is raised here. If the worker dies or hangs, the call is
        made again, and `CrashError` is raised once too many have died.

        Args:
            check: Once it raises, a call that is waiting is dropped, and an overdue one is ended.
            taken: Called when a worker has been set aside for the call.
            retry: Whether the call is made again after a crash.
            hear: Gets what the function passes to `messages.tell`, and may raise into it.
        """
        crashes = kills = hangs = 0
        while True:
            worker = self._take(attempt := _Attempt(function, hangs), check)
            before = worker.memory
            try:
                taken()
                results = worker.call(function, arguments, check, hear)
            except CrashError as error:
                if self._closed.is_set():
                    raise StoppingError from None
                if worker.is_abandoned:
                    hangs += 1
                    continue
                crashes, kills = crashes + (not error.killed), kills + error.killed
                if not retry or crashes == _CRASHES or kills == _KILLS:
                    raise
            else:
                if attempt.silences:
                    self._learn_patience(attempt)
                return results
            finally:
                self._give(worker, worker.memory - before)

    def find_crash(self, function: Callable[[int], object], count: int, check: Check) -> int | None:
        """The first number below `count` for which `function` ends its worker, if there is one."""
        begun: list[int] = []
        traced = partial(messages.trace, function)
        try:
            self.run(traced, [(count,)], check, retry=False, hear=begun.append)
        except CrashError:
            return begun[-1] if begun else None
        return None

    def run_apart(
        self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]], check: Check
    ) -> list[T]:
        """Like `run`, but each tuple goes to another worker, if so many are to be had soon."""
        all_taken = threading.Barrier(len(arguments), timeout=_APART_SECONDS * (self.size > 1))

        def taken() -> None:
            with contextlib.suppress(threading.BrokenBarrierError):
                all_taken.wait()

        with ThreadPoolExecutor(len(arguments), "batchwire-sample") as threads:
            calls = [threads.submit(self.run, function, [each], check, taken) for each in arguments]
            return [call.result()[0] for call in calls]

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

    def retire(self) -> None:
        """Ends the idle workers, once there is nothing left for them to do."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()
            self._charge()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for worker in self._busy:
                worker.stop()
            self._wake()
        self.retire()

    def _watch(self) -> None:
        """Ends the workers that hang. A caller cannot, since it may be stuck in sending to one."""
        while not self._closed.wait(_WATCH_SECONDS):
            with self._lock:
                busy = list(self._busy.items())
            while busy:
                self._end_if_hung(*busy.pop())

    def _end_if_hung(self, worker: WorkerProcess, attempt: _Attempt) -> None:
        attempt.watched += _WATCH_SECONDS
        activity, silence = _activity(worker, attempt), min(worker.watch(), attempt.watched)
        with self._lock:
            if self._busy.get(worker) is not attempt or worker.is_abandoned:
                return
            attempt.silences[activity] = max(silence, attempt.silences.get(activity, 0))
            patience = max(PATIENCE_SECONDS, 2 * self._slowest.get(activity, 0))
            if silence >= patience * _PATIENCE_GROWTH**attempt.hangs:
                log.warning(
                    "The worker %d has not answered for %.0f s, and will be replaced. Its call is "
                    "made again, with %d times as long.",
                    *(worker.pid, silence, _PATIENCE_GROWTH),
                )
                worker.abandon()
                # Workers that have done nothing since may be stuck for the same reason.
                while self._idle and self._idle[0].since < worker.since:
                    self._idle.pop(0).close()
            self._charge()

    def _learn_patience(self, answered: _Attempt) -> None:
        with self._lock:
            for activity, silence in answered.silences.items():
                self._slowest[activity] = max(silence, self._slowest.get(activity, 0))

    def _take(self, attempt: _Attempt, check: Check) -> WorkerProcess:
        """Waits for this caller's turn and for a worker, which is busy until `_give`."""
        with self._lock:
            self._queue.append(turn := _Turn(id(attempt.function), threading.Condition(self._lock)))
            try:
                while not (worker := self._next() is turn and self._available()):
                    turn.may_go.wait(_LOOK_SECONDS)
                    check()
                worker.since, self._busy[worker] = time.monotonic(), attempt
                self._charge()
            finally:
                self._queue.remove(turn)
                self._wake()
        return worker

    def _next(self) -> _Turn:
        """The turn whose function has the fewest workers, so slow calls cannot take them all."""
        running = Counter(id(attempt.function) for attempt in self._busy.values())
        return min(self._queue, key=lambda turn: running[turn.function])

    def _available(self) -> WorkerProcess | None:
        """An idle worker, or a new one if the cores and the memory allow."""
        if self._closed.is_set():
            raise StoppingError
        self._drop_dead()
        # Another may stand in for an overdue worker, and is left idle once that one has answered.
        if sum(not worker.is_overdue() for worker in self._busy) >= self.size:
            return None
        if self._idle:
            return self._idle.pop()
        memory = max((worker.memory for worker in self._busy), default=_FIRST_GUESS)
        # The first starts whatever it costs, or nothing would be served.
        outgrown = self._outgrown * (time.monotonic() < self._outgrown_until)
        if self._busy and not self._has_room(max(memory, outgrown)):
            return None
        if self._arena is None:
            slots = min(self._budget.limit // SLOT_BYTES, 2**14) + 1
            self._arena = Arena(slots, MAX_RESULTS * self.size)
            threading.Thread(target=self._watch, name="batchwire-watch", daemon=True).start()
        return WorkerProcess(self._arena, self._budget, memory)

    def _has_room(self, memory: int) -> bool:
        wanted = self._held() + _charged(memory)
        if wanted > self._share and len(self._busy) < self.size and not self._warned:
            self._warned = True
            log.warning(
                "Only %d of %d workers run, since each takes %s and together they get half of "
                "--memory-limit. Raise it to use more cores.",
                *(len(self._busy), self.size, human(memory)),
            )
        return wanted <= min(self._share, self._budget.limit * 7 // 8 - self._budget.used)

    def _give(self, worker: WorkerProcess, growth: int) -> None:
        """Takes a worker back after a call that added `growth` bytes. It rests, or is ended."""
        with self._lock:
            room = min(self._share, self._budget.limit * 15 // 16 - self._budget.used)
            is_surplus = self._held() > room and len(self._busy) + len(self._idle) > 1
            del self._busy[worker]
            worker.since = time.monotonic()
            if is_surplus and self._held() + _charged(worker.memory) > self._share:
                pause = min(_HELD_OFF_LIFETIMES * (worker.since - worker.born), _HELD_OFF_SECONDS)
                self._outgrown, self._outgrown_until = worker.memory, worker.since + pause
            is_unwanted = is_surplus or self._leaks(worker, growth)
            if self._closed.is_set() or worker.is_abandoned or (is_unwanted and worker.is_alive()):
                worker.close()
            else:
                self._idle.append(worker)
            self._drop_dead()
            self._wake()

    def _leaks(self, worker: WorkerProcess, growth: int) -> bool:
        """Whether a worker that has passed the share goes on growing.

        The step that takes it past the share, and what a function's first call adds, may be a model
        or an index, which a new worker would only load again.
        """
        if _charged(worker.memory) <= self._share:
            return False
        needs = self._needs.get(worker)
        needs = worker.memory if needs is None else needs + max(0, growth) * worker.is_new_function
        self._needs[worker] = needs
        if worker.memory - needs <= max(self._share // 2, needs // 4):
            return False
        log.warning(
            "The worker %d has grown from %s to %s, and will be replaced. Look for a leak in your "
            "code, or raise --memory-limit if it needs that much.",
            *(worker.pid, human(needs), human(worker.memory)),
        )
        return True

    def _drop_dead(self) -> None:
        for worker in [each for each in self._idle if not each.is_alive()]:
            log.warning("The worker %d crashed or was killed, and will be replaced.", worker.pid)
            self.crashes += 1
            self._idle.remove(worker)
            worker.close()
        self._charge()

    def _wake(self) -> None:
        if self._queue:
            self._next().may_go.notify()

    def _all(self) -> list[WorkerProcess]:
        return [*self._busy, *self._idle]

    def _held(self) -> int:
        return sum(_charged(worker.memory) for worker in self._all())

    def _charge(self) -> None:
        self._budget.workers = self._held()


def _activity(worker: WorkerProcess, attempt: _Attempt) -> object:
    """The key of what patience is learned for. All loading has one, as any may make a source."""
    return WorkerProcess if worker.is_loading else attempt.function


def _charged(memory: int) -> int:
    return memory + MAX_RESULTS * SLOT_BYTES
