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
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from typing import Any, TypeVar

from batchwire_proto.errors import BatchwireError
from batchwire_service.core.budget import Budget
from batchwire_service.stages.workers import messages
from batchwire_service.stages.workers.arena import Arena
from batchwire_service.stages.workers.messages import Call, Claim, Loaded, Result
from batchwire_service.tables.base import Check

T = TypeVar("T")

_LOOK_MILLISECONDS = 1000
# A call that has taken this long may hang. Starting and importing may well take longer.
_OVERDUE_SECONDS, _OVERDUE_LOADING_SECONDS = 3, 30

# Users' code may number its classes in the order of a set, which all workers must agree on.
_SAME_EVERYWHERE = {"PYTHONHASHSEED": "0"}

_keys = itertools.count()


class CrashError(Exception):
    """A worker ended in the middle of a call. The text is for when it keeps doing so."""

    def __init__(self, *, killed: bool) -> None:
        super().__init__(
            "had its process killed again and again, perhaps for lack of memory"
            if killed
            else "crashed its process twice"
        )
        self.killed = killed


class WorkerProcess:
    """A spawned process. One thread at a time may call it, and any may stop it.

    Attributes:
        memory: The bytes that it holds of its own, as it last said.
        since: When it began its call, or ended its last.
        is_abandoned: Its call was overdue and no longer wanted, so it can only be closed.
    """

    def __init__(self, arena: Arena, budget: Budget, memory: int) -> None:
        self.memory = memory
        self.born = self.since = time.monotonic()
        self._arena, self._budget = arena, budget
        self._functions: dict[weakref.ref[Any], int] = {}
        self._is_loading, self.is_abandoned = True, False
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
        allowed = _OVERDUE_LOADING_SECONDS if self._is_loading else _OVERDUE_SECONDS
        return time.monotonic() - self.since >= allowed

    def call(
        self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]], check: Check
    ) -> list[T]:
        """Buffers in the results are views of the arena. `check` may give up an overdue call."""
        leases = (self._arena.lease() or (None, None) for _ in arguments)
        offsets, slots = zip(*leases, strict=True)
        dropped = [self._functions.pop(ref) for ref in list(self._functions) if ref() is None]
        known = self._functions.get(reference := weakref.ref(function))
        key, pickled = (next(_keys), self._pickle(function)) if known is None else (known, None)
        self._is_loading = known is None
        try:
            self._connection.send(Call(key, pickled, dropped, arguments, offsets))
            result = self._wait(check)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            killed = self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)
            self.stop()
            raise CrashError(killed=killed) from None
        self.memory = result.memory or self.memory
        if not self._is_loading:
            self._functions[reference] = key
        if result.error:
            raise result.error
        return [
            pickle.loads(value, buffers=[slot[start:end] for start, end in spans])
            for (value, spans), slot in zip(result.values, slots, strict=True)
        ]

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        self._connection.close()
        self._lifeline.close()

    def _wait(self, check: Check) -> Result:
        with contextlib.ExitStack() as claims:
            while not isinstance(reply := self._receive(check), Result):
                if isinstance(reply, logging.LogRecord):
                    logging.getLogger(reply.name).handle(reply)
                elif isinstance(reply, Loaded):
                    self.since = time.monotonic()
                    self._is_loading = False
                elif reply.size < 0:
                    claims.close()
                else:
                    self._connection.send(self._claim(reply, claims))
        return reply

    def _receive(self, check: Check) -> messages.Reply:
        """A child of users' code may hold the socket open after the worker has died."""
        while not self._readable.poll(_LOOK_MILLISECONDS):
            if not self.is_alive():
                raise EOFError
            try:
                if self.is_overdue():
                    check()
            except BatchwireError:
                # Ended here, before its slots of the arena can go to another worker.
                self.is_abandoned = True
                self.stop()
                raise
        reply: messages.Reply = self._connection.recv()
        return reply

    def _claim(self, claim: Claim, claims: contextlib.ExitStack) -> BatchwireError | None:
        try:
            held = min(self.memory, self._budget.workers)
            claims.enter_context(self._budget.claim(*claim, held))
        except BatchwireError as error:
            return error
        return None

    def _pickle(self, function: object) -> bytes:
        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return messages.BUDGET if isinstance(value, Budget) else None

        Pickler(pickled := io.BytesIO(), 5).dump(function)
        return pickled.getvalue()
