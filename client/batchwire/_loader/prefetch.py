"""The background thread that keeps batches ready, bounded in bytes.

In flight are the transport's window, the frame being decoded, the queued chunks and the chunk that
the trainer is taking from. The thread makes another chunk only if one like the last would fit, or
if the queue is empty, so that a batch larger than the budget still gets through.
"""

import atexit
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from batchwire._convert.assemble import Chunk, Deferred
from batchwire._core.meter import Meter
from batchwire._net.cancellation import CancelledError
from batchwire._net.options import ReadOptions
from batchwire_proto import channel

# A `collate_fn` cannot be interrupted. If it takes longer, its thread ends once it returns.
_JOIN_SECONDS = 1
# A signal that comes just before a wait, or to another thread, does not end the wait. The trainer
# waits in turns of this length, so that Ctrl-C always works.
_TURN_SECONDS = 0.5
# A deeper queue of small chunks covers little more delay. It only takes longer to level off, and
# burdens the garbage collector. A budget above the default deepens it in proportion.
_MAX_CHUNKS, _BYTES_FOR_A_CHUNK = 16, 16 * 2**20

_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Stall(NamedTuple):
    """A function to call once, when a wait for a batch has lasted `seconds`."""

    seconds: float
    notify: Callable[[], None]


class Prefetcher:
    """Makes chunks of batches on a thread of its own, and hands the batches out one by one."""

    def __init__(
        self, chunks: Generator[Chunk, None, None], options: ReadOptions, meter: Meter, stall: Stall
    ) -> None:
        self._cancel, self._limit = options.cancellation.cancel, options.buffers.batches
        self._max_chunks = max(_MAX_CHUNKS, self._limit // _BYTES_FOR_A_CHUNK)
        self._meter, self._stall = meter, stall
        # Each chunk comes with the shares of its making that the server and the network took.
        self._queue: deque[tuple[Chunk, float, float]] = deque()
        # The chunk that the trainer is taking from: its size, and its batches in reverse.
        self._taken, self._batches = 0, list[Any]()
        self._error: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._fill, args=(chunks,), name="batchwire-prefetch", daemon=True
        )
        _running.add(self)
        channel.keep_freed_memory()
        self._thread.start()

    def ready(self) -> bool:
        return bool(self._batches or self._queue)

    def next(self) -> Any:
        """Hands over the next batch, and keeps no reference to it."""
        if not self._batches:
            self._batches = self._take()
            self._batches.reverse()
        batch = self._batches.pop()
        return batch() if type(batch) is Deferred else batch

    def _take(self) -> list[Any]:
        """Waits for the next chunk's batches. An error is raised after the batches before it."""
        if waits := not self._queue:
            self._meter.begin_wait()
        with self._changed:
            if not self._queue and not self._wait(self._stall.seconds):
                self._outwait_stall()
            if not self._queue:
                raise self._error or CancelledError("The loader was closed.")
            chunk, server, network = self._queue.popleft()
            self._meter.buffered_bytes -= self._taken
            self._taken = chunk.size
            self._changed.notify_all()
        if waits:
            self._meter.end_wait(server, network)
        return chunk.batches

    def _wait(self, seconds: float) -> bool:
        """Waits for a chunk, an error or the end. False if none comes within `seconds`."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._changed.wait_for(self._can_take, min(left, _TURN_SECONDS)):
                return True
        return False

    def _can_take(self) -> bool:
        return bool(self._queue or self._error or self._closed)

    def _outwait_stall(self) -> None:
        """Reports a stall and waits on. The lock is let go while `notify` calls the servers."""
        self._changed.release()
        try:
            self._stall.notify()
        finally:
            self._changed.acquire()
        self._wait(math.inf)

    def close(self) -> None:
        self._batches.clear()
        if self._process != os.getpid():
            return
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._meter.buffered_bytes = 0
            self._changed.notify_all()
        self._cancel()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _fill(self, chunks: Generator[Chunk, None, None]) -> None:
        meter = self._meter
        try:
            while True:
                meter.begin_chunk()
                chunk = next(chunks, None)
                if chunk is None or not self._put(chunk, *meter.end_chunk()):
                    return
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            chunks.close()

    def _put(self, chunk: Chunk, server: float, network: float) -> bool:
        with self._changed:
            if not self._closed:
                self._queue.append((chunk, server, network))
                self._meter.buffered_bytes += chunk.size
                self._changed.notify_all()
            while self._queue and (
                self._meter.buffered_bytes + chunk.size > self._limit
                or len(self._queue) >= self._max_chunks
            ):
                self._changed.wait()
            return not self._closed


@atexit.register
def _close_all() -> None:
    """Stops every prefetcher, since a thread inside gRPC or Arrow can abort Python's exit."""
    for prefetcher in list(_running):
        prefetcher.close()
