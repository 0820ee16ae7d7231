"""The server's end of one worker process."""

import contextlib
import io
import itertools
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pipe
from typing import Any, TypeVar

import psutil

from batchwire_proto.errors import BatchwireError
from batchwire_service.core.budget import Budget
from batchwire_service.stages.workers import messages
from batchwire_service.stages.workers.arena import Arena
from batchwire_service.stages.workers.messages import Loaded, Result, Told, WorkerCall
from batchwire_service.tables.base import Check

T = TypeVar("T")

_LOOK_MILLISECONDS = 1000
# A call that has taken this long may hang. Starting and importing may well take longer.
_OVERDUE_SECONDS, _OVERDUE_LOADING_SECONDS = 3, 30
# A worker that is loading shows progress by reading, writing or allocating this much.
_PROGRESS_BYTES = 2**20
# How long a worker's own processes get to end in good order, and the kernel to end the worker.
_GRACE_SECONDS = 1

# Users' code may number its classes in the order of a set, which all workers must agree on.
_SAME_EVERYWHERE = {"PYTHONHASHSEED": "0"}

_keys = itertools.count()


class CrashError(Exception):
    """A worker died during a call. The message is shown if the retries die too.

    Attributes:
        killed: It was ended from outside, and did not crash by itself.
    """

    def __init__(self, *, killed: bool) -> None:
        super().__init__(
            "had its process killed again and again, perhaps for lack of memory"
            if killed
            else "crashed its process twice"
        )
        self.killed = killed


class WorkerProcess:
    """A spawned worker. One thread at a time may call it, and any may watch or stop it.

    Attributes:
        memory: The worker's private bytes, as last measured.
        since: When the worker began its call, or ended its last.
        is_loading: It is starting, importing a function's modules or making a source.
        is_new_function: Its latest call was its first of that function.
        is_abandoned: The server gave up its call and stopped it, which is no crash.
    """

    def __init__(self, arena: Arena, budget: Budget, memory: int) -> None:
        self.memory = memory
        self.born = self.since = self._progressed = time.monotonic()
        self._bytes_seen = 0
        self._arena, self._budget = arena, budget
        self._functions: dict[weakref.ref[Any], int] = {}
        self.is_loading, self.is_new_function, self.is_abandoned = True, True, False
        self._stopped = threading.Lock()
        self._connection, theirs = Pipe()
        lifeline, held = Pipe(duplex=False)
        with theirs, lifeline:
            descriptors = theirs.fileno(), arena.descriptor, lifeline.fileno()
            module = "batchwire_service.stages.workers.main"
            # In a session of its own, it is spared the Ctrl-C that stops the server in good order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _SAME_EVERYWHERE | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self._lifeline = held
        self._readable = select.poll()
        self._readable.register(self._connection, select.POLLIN)
        self.pid = self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_overdue(self) -> bool:
        allowed = _OVERDUE_LOADING_SECONDS if self.is_loading else _OVERDUE_SECONDS
        return time.monotonic() - self.since >= allowed

    def watch(self) -> float:
        """Measures a worker that is in a call. Gives the seconds since it last showed progress.

        Making a source may take minutes and write files, so it is not interrupted while it works.
        """
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self.pid)
            if self.is_overdue():
                held = own.memory_info()
                self.memory = max(self.memory, held.rss - getattr(held, "shared", 0))
            if self.is_loading:
                seen = sum(map(_bytes_handled, [own, *own.children(recursive=True)]))
                if abs(seen - self._bytes_seen) >= _PROGRESS_BYTES:
                    self._bytes_seen, self._progressed = seen, time.monotonic()
        return time.monotonic() - max(self.since, self._progressed)

    def call(
        self,
        function: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        check: Check,
        hear: Callable[..., None],
    ) -> list[T]:
        """Has the worker call `function` with each tuple, and waits for the results.

        Their buffers are views of the arena. `check` may give up an overdue call by raising.
        """
        leases = (self._arena.lease() or (None, None) for _ in arguments)
        offsets, slots = zip(*leases, strict=True)
        dropped = [self._functions.pop(ref) for ref in list(self._functions) if ref() is None]
        known = self._functions.get(reference := weakref.ref(function))
        key, pickled = (next(_keys), _pickled(function)) if known is None else (known, None)
        self.is_loading = self.is_new_function = known is None
        try:
            self._connection.send(WorkerCall(key, pickled, dropped, arguments, offsets))
            result = self._wait(check, hear)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            killed = self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)
            self.stop()
            raise CrashError(killed=killed) from None
        self.memory = result.memory or self.memory
        if not self.is_loading:
            self._functions[reference] = key
        if result.error:
            raise result.error
        return [
            pickle.loads(value, buffers=[slot[start:end] for start, end in spans])
            for (value, spans), slot in zip(result.values, slots, strict=True)
        ]

    def abandon(self) -> None:
        self.is_abandoned = True
        self.stop()

    def stop(self) -> None:
        """Kills the worker, and ends the processes that users' code started in it.

        Those get SIGTERM first, so that multiprocessing's tracker frees their shared memory.
        """
        self._process.kill()
        # A dead file system may keep it from exiting, but it runs no more code.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        if not self._stopped.acquire(blocking=False):
            return
        try:
            os.killpg(self.pid, signal.SIGTERM)
        except OSError:
            self._lifeline.close()
        else:
            later = threading.Timer(_GRACE_SECONDS, self._kill_group)
            # The server must not exit before it.
            later.daemon = False
            later.start()

    def close(self) -> None:
        self.stop()
        self._connection.close()

    def _kill_group(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self._lifeline.close()

    def _wait(self, check: Check, hear: Callable[..., None]) -> Result:
        """Handles the worker's other messages until the call's result comes."""
        with contextlib.ExitStack() as claims:
            while not isinstance(reply := self._receive(check), Result):
                if isinstance(reply, logging.LogRecord):
                    logging.getLogger(reply.name).handle(reply)
                elif isinstance(reply, Loaded):
                    self.since = time.monotonic()
                    self.is_loading = False
                elif isinstance(reply, Told):
                    self._answer(partial(hear, *reply.values))
                elif reply.size < 0:
                    claims.close()
                else:
                    # Waiting for memory is no hang.
                    self._progressed = time.monotonic() + reply.wait
                    held = min(self.memory, self._budget.workers_charge)
                    self._answer(partial(claims.enter_context, self._budget.claim(*reply, held)))
        return reply

    def _receive(self, check: Check) -> messages.Reply:
        while not self._readable.poll(_LOOK_MILLISECONDS):
            # A child of users' code may hold the socket open after the worker has died.
            if self._stopped.locked() or not self.is_alive():
                raise EOFError
            try:
                if self.is_overdue():
                    check()
            except BatchwireError:
                # Ended here, before its slots of the arena can go to another worker.
                self.abandon()
                raise
        reply: messages.Reply = self._connection.recv()
        return reply

    def _answer(self, grant: Callable[[], object]) -> None:
        """Does what the worker has asked for, and sends it None or the error to raise."""
        try:
            grant()
        except BatchwireError as error:
            self._connection.send(error)
        else:
            self._connection.send(None)
        self._progressed = time.monotonic()


def _pickled(function: object) -> bytes:
    """Pickles a function without the server's `Budget`, for which the worker has a stand-in."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return "budget" if isinstance(value, Budget) else None

    Pickler(pickled := io.BytesIO(), 5).dump(function)
    return pickled.getvalue()


def _bytes_handled(process: psutil.Process) -> int:
    """The memory that a process holds, plus all that it has read and written if Linux says."""
    held: int = process.memory_info().rss
    with contextlib.suppress(AttributeError, psutil.Error, OSError):
        counters = process.io_counters()
        held += counters.read_chars + counters.write_chars
    return held
