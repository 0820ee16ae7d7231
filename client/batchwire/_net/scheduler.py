"""Reading one stream of rows from several replicas at once.

The rows are cut into consecutive tasks. Each replica has two lanes, so that it never idles between
calls, and a lane takes the earliest task that is free. Frames are passed on in task order, so the
result does not depend on who sent what. A fast replica simply takes more tasks. One that holds up
the rest loses its task, from the exact row, and is rested.

Tasks are sized by a guess at their rows' size, but what they hold is counted in bytes. At the
limit, every call but that of the earliest task ends, and goes on when there is room again.

Each task is a stream of its own, so a busy replica may be full at any point of a pass. Its lanes
then back off, and only `timeout` seconds without room anywhere are an error.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from batchwire._core.frames import ReceivedFrame
from batchwire._net.backoff import FullServerWait, pauses
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, FullError, UnavailableError
from batchwire._net.replicas import Replicas
from batchwire_proto import steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.steps import Runs

LANES = 2

_TICK_SECONDS = 0.05
# A task is late after this many times the usual duration, and at the least after this long.
_LATE_FACTOR, _LATE_SECONDS = 3, 0.1
# Until some task has finished there is no usual duration.
_LATE_AT_FIRST_SECONDS = 2
_FIRST_REST, _MAX_REST = 0.5, 30
_MAX_PAUSE = 0.25
# A task that nearly fits stays whole. Arrow's header alone would cost every task a batch.
_NEARLY = 7 / 8


# When each slow replica may work again, and how long its next rest is.
Rests = dict[Endpoint, tuple[float, float]]
Read = Callable[[Endpoint, list[Runs], Cancellation], Generator[ReceivedFrame, None, None]]


_turns = itertools.count()


class TaskSizes(NamedTuple):
    """How the rows of a Read are cut into tasks.

    Attributes:
        rows: Of a task, if they are no larger than the dataset's mean.
        task_bytes: Of a task, if they are.
        held_bytes: Of all frames that have not been passed on.
    """

    rows: int
    task_bytes: int
    held_bytes: int
    tasks: int

    def rows_like(self, frame: ReceivedFrame) -> int:
        """The rows of a task, if they are as large as those of `frame`."""
        fitting = self.task_bytes * frame.rows // len(frame.body)
        return self.rows if fitting >= _NEARLY * self.rows else max(1, fitting)


@dataclass(eq=False)
class _Task:
    left: list[Runs]
    frames: deque[ReceivedFrame] = field(default_factory=deque)
    held: int = 0
    holder: Endpoint | None = None
    attempt: Cancellation | None = None
    began: float = 0.0
    takeovers: int = 0
    refusals: dict[Endpoint, Exception] = field(default_factory=dict)
    # The replicas that had no room for it since its last frame.
    full: dict[Endpoint, FullError] = field(default_factory=dict)


class ReplicaScheduler:
    """Hands the tasks of some runs to the live replicas, and gives their frames in order."""

    def __init__(
        self, replicas: Replicas, read: Read, runs: list[Runs], sizes: TaskSizes, rests: Rests
    ) -> None:
        self._replicas = replicas
        self._read = read
        self._uncut = runs
        self._sizes = sizes
        self._task_rows = sizes.rows
        self._held = 0
        self._tasks: deque[_Task] = deque()
        self._lanes: Counter[Endpoint] = Counter()
        self._durations: deque[float] = deque(maxlen=15)
        self._rests = rests
        self._closed = False
        self._changed = threading.Condition()

    def frames(
        self, cancellation: Cancellation, full: FullServerWait
    ) -> Generator[ReceivedFrame, None, None]:
        """Ends with the rows, or early if no replica is live."""
        try:
            while (frame := self._next(cancellation, full)) is not None:
                yield frame
        finally:
            with self._changed:
                self._closed = True
                for task in self._tasks:
                    self._release(task)
                self._changed.notify_all()

    def _next(self, cancellation: Cancellation, full: FullServerWait) -> ReceivedFrame | None:
        with self._changed:
            while True:
                cancellation.check()
                self._replicas.refresh()
                while self._tasks and not self._tasks[0].left and not self._tasks[0].frames:
                    self._tasks.popleft()
                live = self._replicas.live
                self._supply(live)
                if self._tasks and self._tasks[0].frames:
                    return self._pop(self._tasks[0])
                if not self._tasks or not live:
                    return None
                head = self._tasks[0]
                if all(endpoint in head.refusals for endpoint in live):
                    raise head.refusals[live[0]]
                if head.holder is None and {*head.full, *head.refusals}.issuperset(live):
                    full.refused(next(iter(head.full.values())), several=True)
                self._changed.wait(_TICK_SECONDS)

    def _pop(self, task: _Task) -> ReceivedFrame:
        if self._held >= self._sizes.held_bytes:
            self._changed.notify_all()
        frame = task.frames.popleft()
        task.held -= len(frame.body)
        self._held -= len(frame.body)
        return frame

    def _has_room(self, task: _Task) -> bool:
        """The earliest task may always hold its own share, or later ones could starve it."""
        if self._held < self._sizes.held_bytes:
            return True
        earliest = next((each for each in self._tasks if each.left or each.frames), None)
        return task is earliest and task.held < self._sizes.task_bytes

    def _supply(self, live: tuple[Endpoint, ...]) -> None:
        while self._uncut and len(self._tasks) < min(self._sizes.tasks, 2 * LANES * len(live) + 1):
            first = steps.first(self._uncut, self._task_rows)
            self._uncut = steps.skip(self._uncut, steps.total(first))
            self._tasks.append(_Task(first))
            self._changed.notify_all()
        # The first lane to start takes the first task, which in a short Read is the only one.
        turn = next(_turns) % (len(live) or 1) if not self._lanes else 0
        for endpoint in live[turn:] + live[:turn]:
            while self._lanes[endpoint] < LANES:
                self._lanes[endpoint] += 1
                threading.Thread(
                    target=self._lane, args=(endpoint,), name="batchwire-lane", daemon=True
                ).start()

    def _lane(self, endpoint: Endpoint) -> None:
        waits = pauses(_MAX_PAUSE)
        while work := self._take(endpoint):
            task, attempt, runs = work
            try:
                self._fetch(endpoint, task, attempt, runs)
                waits = pauses(_MAX_PAUSE)
            except FullError as error:
                with self._changed:
                    if task.attempt is attempt:
                        task.full[endpoint] = error
                        self._release(task)
                    self._changed.wait_for(lambda: self._closed, next(waits))
            except UnavailableError as error:
                if task.attempt is attempt:
                    self._replicas.lose(endpoint, error)
            except Exception as error:
                with contextlib.suppress(BatchwireError):
                    is_refusal = not self._replicas.is_at_fault(endpoint, attempt)
                    # An attempt that another replica took over was cancelled, and not refused.
                    if is_refusal and task.attempt is attempt:
                        task.refusals[endpoint] = error
            with self._changed:
                if task.attempt is attempt:
                    self._release(task)

    def _fetch(
        self, endpoint: Endpoint, task: _Task, attempt: Cancellation, runs: list[Runs]
    ) -> None:
        with contextlib.closing(self._read(endpoint, runs, attempt)) as frames:
            for frame in frames:
                with self._changed:
                    if task.attempt is not attempt:
                        return
                    task.frames.append(frame)
                    task.held += len(frame.body)
                    self._held += len(frame.body)
                    self._task_rows = self._sizes.rows_like(frame)
                    task.full.clear()
                    task.left = steps.skip(task.left, frame.rows)
                    if not task.left:
                        self._durations.append(time.monotonic() - task.began)
                    self._changed.notify_all()
                    if task.left and not self._has_room(task):
                        return

    def _take(self, endpoint: Endpoint) -> tuple[_Task, Cancellation, list[Runs]] | None:
        with self._changed:
            while not self._closed and endpoint in self._replicas.live:
                if task := self._choose(endpoint):
                    self._split(task)
                    task.holder, task.began = endpoint, time.monotonic()
                    task.attempt = Cancellation()
                    return task, task.attempt, task.left
                # With nothing under way there is nothing to time, however long the trainer pauses.
                under_way = any(task.left and self._has_room(task) for task in self._tasks)
                self._changed.wait(_TICK_SECONDS if under_way else None)
            self._lanes[endpoint] -= 1
        return None

    def _split(self, task: _Task) -> None:
        """If rows have turned out far larger than when it was cut, its end becomes another task."""
        if steps.total(task.left) > 2 * self._task_rows:
            first = steps.first(task.left, self._task_rows)
            rest, task.left = steps.skip(task.left, steps.total(first)), first
            self._tasks.insert(self._tasks.index(task) + 1, _Task(rest))
            self._changed.notify_all()

    def _choose(self, endpoint: Endpoint) -> _Task | None:
        now = time.monotonic()
        resting = {each for each, (until, _) in self._rests.copy().items() if until > now}
        open_tasks = [task for task in self._tasks if task.left and endpoint not in task.refusals]
        open_tasks = list(filter(self._has_room, open_tasks))
        if endpoint in resting and not resting.issuperset(self._replicas.live):
            open_tasks = [task for task in open_tasks if task.refusals]
        if free := next((task for task in open_tasks if task.holder is None), None):
            return free
        late: float = _LATE_AT_FIRST_SECONDS
        if self._durations:
            late = max(_LATE_SECONDS, _LATE_FACTOR * statistics.median(self._durations))
        for task in open_tasks:
            # Each takeover doubles the allowance, since the task itself may be the slow thing.
            allowed = late * 2**task.takeovers
            if task.holder not in (None, endpoint) and task.holder and now - task.began > allowed:
                if task.holder not in resting:
                    until, rest = self._rests.get(task.holder, (0, _FIRST_REST))
                    rest = _FIRST_REST if now - until > _MAX_REST else rest
                    self._rests[task.holder] = now + rest, min(2 * rest, _MAX_REST)
                task.takeovers += 1
                self._release(task)
                return task
        return None

    def _release(self, task: _Task) -> None:
        attempt, task.attempt, task.holder = task.attempt, None, None
        if attempt is not None:
            attempt.cancel()
        self._changed.notify_all()
