"""Receiving the rows of tasks, each exactly once, from whichever servers have them.

A task is some picks of one route. Each server has a few *lanes*: threads that take the earliest
task which that server can answer. One thread reads the tasks' frames, so the result does not depend
on who sent what. A fast replica simply takes more tasks. One that fails, or holds up the reader,
loses its tasks from the exact row.

What has come is counted in bytes. Past the limit only the task that the reader waits for goes on.
Any other call ends if it has waited for long, so a busy trainer holds no stream.

With only one server, a lane just starts each call, and the reader then takes the frames from the
transport itself. That saves a change of thread for each frame, and the transport holds them back.
Such a call keeps its stream until it is read, so these calls get their streams in task order.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial

from batchwire._core.frames import ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._net.backoff import Backoff, FullServerWait, pauses
from batchwire._net.cancellation import Cancellation, CancelledError
from batchwire._net.endpoint import Endpoint, ServerFullError, UnavailableError
from batchwire._net.options import ReadOptions
from batchwire._net.route import Allowance, Route
from batchwire_proto.order.picks import Picks

_TICK_SECONDS = 0.05
# A task is late after this many times the usual duration, and at the least after this long.
_LATE_FACTOR, _LATE_SECONDS = 3, 0.1
# Until some task has finished there is no usual duration.
_LATE_AT_FIRST_SECONDS = 2
_FIRST_REST, _MAX_REST = 0.5, 30
_MAX_PAUSE = 0.25
# On a full server, the stream that a waiting call holds may be the one that another rank needs.
_HOLD_SECONDS = 1
_IDLE_LANE_SECONDS = 10

_turns = itertools.count()

# A frame, and its size as it was sent.
_Arrival = tuple[ReceivedFrame, int]
_Frames = Generator[ReceivedFrame, None, None]


@dataclass(eq=False)
class _Task:
    """Some picks of one route, on their way.

    Attributes:
        is_direct: The reader takes over its call, as `call`, for as long as it has one server.
        left: How many of the last picks' rows have not come.
        attempt: Cancels the call under way, which is to `holder`.
        full: The replicas that have had no room for the task since its last frame.
        failure: Why a replica was last lost.
    """

    route: Route
    picks: Picks
    left: int
    allowance: Allowance
    is_direct: bool
    call: _Frames | None = None
    frames: deque[_Arrival] = field(default_factory=deque)
    holder: Endpoint | None = None
    attempt: Cancellation | None = None
    began: float = 0.0
    takeovers: int = 0
    refusals: dict[Endpoint, Exception] = field(default_factory=dict)
    full: dict[Endpoint, ServerFullError] = field(default_factory=dict)
    failure: str = "no replica has every source"


class Scheduler:
    """Runs the calls of one fetch. One thread submits tasks and reads their frames.

    Args:
        decompress: Hold frames, and count them, at their full size.
    """

    def __init__(self, options: ReadOptions, meter: Meter, *, decompress: bool) -> None:
        self._options, self._meter, self._decompress = options, meter, decompress
        # The tasks with rows still to come, in order.
        self._tasks: list[_Task] = []
        self._awaited: _Task | None = None
        self._held, self._max_lanes = 0, 0
        self._lanes = Counter[Endpoint]()
        self._durations = defaultdict[Route, deque[float]](partial(deque, maxlen=15))
        self._closed = threading.Event()
        self._lock = lock = threading.RLock()
        # One for the reader, and one for each server's lanes, so that a frame wakes no crowd.
        self._arrived = threading.Condition(lock)
        self._wanted = defaultdict[Endpoint, threading.Condition](
            partial(threading.Condition, lock)
        )

    def close(self) -> None:
        """Ends the lanes. A call whose rows have all come may finish, and keep its connection."""
        self._closed.set()
        self._end_calls()

    def submit(
        self, route: Route, picks: Picks, allowance: Allowance, lanes: int, *, is_direct: bool
    ) -> Iterator[ReceivedFrame]:
        """Has up to `lanes` threads for each server receive these rows. Gives their frames."""
        task = _Task(route, picks, len(picks), allowance, is_direct)
        with self._lock:
            self._tasks.append(task)
            self._max_lanes = lanes
            self._offer(task)
        return self._frames(task)

    # On the reader's thread.

    def _frames(self, task: _Task) -> _Frames:
        """The task's frames, until all have come or none can."""
        route, options, meter = task.route, self._options, self._meter
        backoff, has_reconnected = Backoff(route.timeout, options.cancellation), False
        patient = not task.is_direct or route.segments > 1
        full = FullServerWait(str(route), route.timeout, options.admission, patient=patient)
        # The task may have been refused while this loader's last call still had its place.
        task.full.clear()
        began = time.perf_counter()
        while task.left or task.frames:
            options.cancellation.check()
            if task.call and not task.frames:
                yield from self._directly(task, task.call)
                began = time.perf_counter()
                continue
            route.refresh()
            if not (live := route.live) and not task.frames:
                if has_reconnected:
                    # The server may well answer, while its own source of data does not.
                    problem = f"Reading from {route} failed"
                    backoff.wait(problem, task.failure, "See the server's log.")
                route.connect(backoff)
                has_reconnected = True
                meter.server_seconds += time.perf_counter() - began
                began = time.perf_counter()
                continue
            if not self._arrive(task):
                self._raise_if_refused(task, live, full)
                continue
            frame, size = task.frames.popleft()
            meter.count_frame(frame.rows, size, frame.server_seconds, began)
            has_reconnected = False
            backoff.reset()
            full.admitted()
            yield frame
            del frame
            began = time.perf_counter()

    def _raise_if_refused(
        self, task: _Task, live: tuple[Endpoint, ...], full: FullServerWait
    ) -> None:
        """Raises if every replica refuses the task, or has long been too full for it."""
        with self._lock:
            if task.frames or task.holder or not task.left or not live:
                return
            refusals, crowded = dict(task.refusals), dict(task.full)
        if all(endpoint in refusals for endpoint in live):
            raise refusals[live[0]]
        if {*crowded, *refusals}.issuperset(live):
            full.refused(next(iter(crowded.values())), several=len(live) > 1)

    def _arrive(self, task: _Task) -> bool:
        """Waits up to a tick for a frame of the task. If there is one, it is no longer held."""
        with self._lock:
            if not task.frames:
                self._awaited = task
                self._take_over_if_late(task)
                if task.holder is None or self._is_over_limit():
                    self._offer(task)
                self._arrived.wait(_TICK_SECONDS)
            if not task.frames:
                return False
            self._awaited, was_over = None, self._is_over_limit()
            self._held -= task.frames[0][0].nbytes
            if was_over and not self._is_over_limit():
                self._wake_all()
            return True

    def _directly(self, task: _Task, call: _Frames) -> _Frames:
        """The frames of a call that a lane has left, until it ends or there is a second server."""
        route, began = task.route, time.perf_counter()
        with contextlib.closing(call):
            for frame in call:
                self._meter.count_frame(frame.rows, frame.nbytes, frame.server_seconds, began)
                task.left -= frame.rows
                if not task.left:
                    # A call that is read to its end keeps its connection.
                    next(call, None)
                yield frame
                del frame
                if route.finds_several():
                    task.is_direct = False
                    break
                began = time.perf_counter()
        if task.left:
            # The next task's call may have the stream that this task now needs.
            self._end_calls()
            return
        with self._lock:
            self._tasks.remove(task)
            self._release(task)

    def _end_calls(self) -> None:
        """Ends the call of every task that has rows still to come."""
        with self._lock:
            calls = [task.call for task in self._tasks if task.call]
            for task in self._tasks:
                task.call = None
                self._release(task)
            self._wake_all()
        for call in calls:
            call.close()

    def _take_over_if_late(self, task: _Task) -> None:
        """Rests a replica that holds up the reader, and frees its tasks for the others."""
        slow, now, rests = task.holder, time.monotonic(), self._options.rests
        if slow is None or set(task.route.live) <= {slow}:
            return
        late: float = _LATE_AT_FIRST_SECONDS
        if durations := self._durations[task.route]:
            late = max(_LATE_SECONDS, _LATE_FACTOR * statistics.median(durations))
        # Each takeover doubles the allowance, since the task itself may be the slow thing.
        if now - task.began > late * 2**task.takeovers:
            task.takeovers += 1
            until, rest = rests.get(slow, (0, _FIRST_REST))
            rest = _FIRST_REST if now - until > _MAX_REST else rest
            rests[slow] = now + rest, min(2 * rest, _MAX_REST)
            for each in self._tasks:
                if each.holder is slow and not each.call and not set(each.route.live) <= {slow}:
                    self._release(each)

    # On either.

    def _call(
        self, endpoint: Endpoint, task: _Task, picks: Picks, attempt: Cancellation
    ) -> _Frames:
        """The frames of one call. A failure ends them, and is noted in the task."""
        route = task.route
        try:
            yield from route.read(endpoint, picks, task.allowance, attempt, self._options.idle)
        except ServerFullError as error:
            task.full[endpoint] = error
        except UnavailableError as error:
            attempt.check()
            task.failure = str(error)
            route.lose(endpoint, error)
        except Exception as error:
            attempt.check()
            if not route.is_at_fault(endpoint, attempt):
                task.refusals[endpoint] = error

    def _offer(self, task: _Task) -> None:
        """Wakes the lanes that could take a task, and starts one more for each of its servers."""
        live = () if self._closed.is_set() else task.route.live
        # The first lane to start takes the first task, which in a short fetch is the only one.
        turn = next(_turns) % (len(live) or 1)
        for endpoint in live[turn:] + live[:turn]:
            self._wanted[endpoint].notify_all()
            if self._lanes[endpoint] < self._max_lanes:
                self._lanes[endpoint] += 1
                threading.Thread(
                    target=self._lane, args=(endpoint,), name="batchwire-lane", daemon=True
                ).start()

    def _release(self, task: _Task) -> None:
        """Ends the task's call, if it has one, so that any lane may take what is left."""
        attempt, task.attempt, task.holder = task.attempt, None, None
        if attempt is not None:
            attempt.cancel()
        if task.left:
            self._offer(task)

    def _wake_all(self) -> None:
        for wanted in self._wanted.values():
            wanted.notify_all()

    def _is_over_limit(self) -> bool:
        return self._held > self._options.buffers.ahead

    def _has_room(self, task: _Task) -> bool:
        return not self._is_over_limit() or (task is self._awaited and not task.frames)

    # On a lane's thread.

    def _lane(self, endpoint: Endpoint) -> None:
        waits = pauses(_MAX_PAUSE)
        while True:
            with self._lock:
                found = self._wanted[endpoint].wait_for(
                    lambda: self._closed.is_set() or self._free_task(endpoint), _IDLE_LANE_SECONDS
                )
                if not isinstance(task := found, _Task):
                    self._lanes[endpoint] -= 1
                    return
                attempt, picks = Cancellation(), task.picks[-task.left :]
                task.holder, task.attempt, task.began = endpoint, attempt, time.monotonic()
            self._options.cancellation.watch(attempt)
            try:
                self._run(endpoint, task, picks, attempt)
            except Exception as error:
                if task.attempt is attempt and not isinstance(error, CancelledError):
                    task.refusals[endpoint] = error
            with self._lock:
                if task.attempt is attempt and not task.call:
                    self._release(task)
                if task is self._awaited:
                    self._arrived.notify()
            if endpoint in task.full:
                self._closed.wait(next(waits))
            else:
                waits = pauses(_MAX_PAUSE)

    def _free_task(self, endpoint: Endpoint) -> _Task | None:
        """The earliest task that this server should take now."""

        def rest_end(each: Endpoint) -> float:
            return self._options.rests.get(each, (0, 0))[0]

        earlier_have_calls = True
        for task in self._tasks:
            is_due = earlier_have_calls or not task.is_direct
            if task.holder is None and is_due and self._has_room(task):
                able = [each for each in task.route.live if each not in task.refusals]
                # If all of them are resting, the one that is due first goes on.
                if endpoint in able and (
                    rest_end(endpoint) <= max(time.monotonic(), min(map(rest_end, able)))
                ):
                    return task
            earlier_have_calls &= task.call is not None
        return None

    def _run(self, endpoint: Endpoint, task: _Task, picks: Picks, attempt: Cancellation) -> None:
        """Makes one call for a task, and goes on with it for as long as its frames have room."""

        def is_decided() -> object:
            return task.attempt is not attempt or self._has_room(task) or self._free_task(endpoint)

        with contextlib.ExitStack() as owning:
            call = self._call(endpoint, task, picks, attempt)
            for frame in owning.enter_context(contextlib.closing(call)):
                arrival = frame.decompressed() if self._decompress else frame, frame.nbytes
                with self._lock:
                    if task.attempt is not attempt:
                        return
                    self._add(task, arrival)
                    del frame, arrival
                    if task.left and task.is_direct:
                        task.call = call
                        owning.pop_all()
                        return
                    if task.left and not self._has_room(task):
                        self._wanted[endpoint].wait_for(is_decided, _HOLD_SECONDS)
                        if task.attempt is not attempt or not self._has_room(task):
                            return
                        task.began = time.monotonic()

    def _add(self, task: _Task, arrival: _Arrival) -> None:
        task.frames.append(arrival)
        task.left -= arrival[0].rows
        task.full.clear()
        self._held += arrival[0].nbytes
        if not task.left:
            self._tasks.remove(task)
            if not task.is_direct:
                self._durations[task.route].append(time.monotonic() - task.began)
        if task is self._awaited:
            self._arrived.notify()
