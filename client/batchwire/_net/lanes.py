"""Calling all shards at once, each for just its rows of a block of positions.

Calls are short, so a shard holds no stream for a trainer that is busy, and thousands of ranks can
share it. Each shard has a few lanes, which take its calls in order. Blocks are sized by a guess at
their rows' size, but what has come is counted in bytes: past the limit, lanes wait. A call that has
waited for long ends, and goes on from the exact row when there is room.
"""

import bisect
import contextlib
import itertools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial

from batchwire._core.frames import ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._net.cancellation import Cancellation

# Gives a call's frames after so many of its rows.
Receive = Callable[[int], Generator[ReceivedFrame, None, None]]

# On a full shard, the stream that a waiting call holds may be the one that the awaited call needs.
_HOLD_SECONDS = 1


@dataclass(eq=False)
class _Call:
    number: int
    receive: Receive
    rows: int
    wire: Meter
    received: int = 0
    reserved: int = 0
    frames: deque[ReceivedFrame] = field(default_factory=deque)
    error: Exception | None = None
    is_awaited: bool = False


class Lanes:
    """Runs calls on `count` threads for each shard, which start when there is work for them.

    Attributes:
        cancellation: For the calls. Leaving a `with` block by an error or a close cancels it.
        taken_rows: Of the frames that have been read.
        taken_bytes: Likewise.
    """

    def __init__(self, count: int, limit: int, meter: Meter) -> None:
        self.cancellation = Cancellation()
        self._lanes, self._limit, self._meter = count, limit, meter
        self._waiting = defaultdict[int, deque[_Call]](deque)
        self._started, self._numbers = Counter[int](), itertools.count()
        self.taken_rows = self.taken_bytes = 0
        self._held, self._closed = 0, False
        self._lock = lock = threading.RLock()
        # One for the reader, and one for each shard's lanes, so that a frame wakes no crowd.
        self._arrived = threading.Condition(self._lock)
        self._wanted = defaultdict[int, threading.Condition](partial(threading.Condition, lock))

    def __enter__(self) -> "Lanes":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        # A call whose rows have all come is left to end, so that its connection is kept.
        if error:
            self.cancellation.cancel()
        with self._lock:
            self._closed = True
            self._wake_all()

    def submit(
        self, shard: int, receive: Receive, rows: int, wire: Meter
    ) -> Iterator[ReceivedFrame]:
        """The call's frames as they come, with no end. One thread reads all calls, in order.

        Args:
            wire: Where `receive` counts its frames as they were sent, which may be compressed.
        """
        call = _Call(next(self._numbers), receive, rows, wire)
        with self._lock:
            self._waiting[shard].append(call)
            self._wanted[shard].notify_all()
        if self._started[shard] < self._lanes:
            self._started[shard] += 1
            threading.Thread(
                target=self._lane, args=(shard,), name="batchwire-shard", daemon=True
            ).start()
        return iter(lambda: self._next(shard, call), None)

    def _next(self, shard: int, call: _Call) -> ReceivedFrame:
        began, meter = time.perf_counter(), self._meter
        with self._lock:
            if not call.frames:
                call.is_awaited = True
                if self._held > self._limit:
                    self._wanted[shard].notify_all()
                self._arrived.wait_for(lambda: call.frames or call.error)
                call.is_awaited = False
            if not call.frames and call.error:
                raise call.error
            frame = call.frames.popleft()
            self._count(-frame.nbytes)
        seconds = time.perf_counter() - began
        meter.receiving.server += min(seconds, frame.server_seconds)
        meter.receiving.network += max(0, seconds - frame.server_seconds)
        meter.received_bytes += frame.rows * call.wire.received_bytes // call.wire.received_rows
        meter.received_rows += frame.rows
        self.taken_rows += frame.rows
        self.taken_bytes += frame.nbytes
        return frame

    def _wake_all(self) -> None:
        for wanted in self._wanted.values():
            wanted.notify_all()

    def _may_go_on(self, call: _Call) -> bool:
        is_needed = call.is_awaited and not call.frames
        return self._closed or is_needed or self._held <= self._limit

    def _lane(self, shard: int) -> None:
        waiting = self._waiting[shard]
        while True:
            with self._lock:
                self._wanted[shard].wait_for(
                    lambda: self._closed or (waiting and self._may_go_on(waiting[0]))
                )
                if self._closed:
                    return
                call = waiting.popleft()
            try:
                self._run(shard, call)
            except Exception as error:
                with self._lock:
                    call.error = error
                    self._arrived.notify()
            del call

    def _add(self, call: _Call, frame: ReceivedFrame) -> None:
        call.frames.append(frame)
        call.received += frame.rows
        # A row that fills a frame may be far past the call's share. Room is then kept for the
        # next, and for this one, which the transport holds until then.
        is_large = frame.rows == 1 and call.received < call.rows
        reserved = 2 * frame.nbytes * is_large
        self._count(frame.nbytes + reserved - call.reserved)
        call.reserved = reserved

    def _count(self, change: int) -> None:
        was_full = self._held > self._limit
        self._held += change
        if was_full and self._held <= self._limit:
            self._wake_all()

    def _run(self, shard: int, call: _Call) -> None:
        wanted = self._wanted[shard]
        with contextlib.closing(call.receive(call.received)) as frames:
            for frame in frames:
                with self._lock:
                    self._add(call, frame)
                    del frame
                    if call.is_awaited:
                        self._arrived.notify()
                    if call.received < call.rows and not wanted.wait_for(
                        lambda: self._may_go_on(call), _HOLD_SECONDS
                    ):
                        bisect.insort(self._waiting[shard], call, key=lambda each: each.number)
                        return
