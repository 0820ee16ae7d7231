"""A worker process. It answers one call at a time, until the server is gone."""

import contextlib
import fcntl
import io
import logging
import logging.handlers
import mmap
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from batchwire_proto import channel
from batchwire_proto.errors import BatchwireError
from batchwire_service.core import machine
from batchwire_service.stages.workers import messages
from batchwire_service.stages.workers.arena import SLOT_BYTES
from batchwire_service.stages.workers.messages import (
    Claim,
    Loaded,
    Pickled,
    Reply,
    Result,
    Told,
    WorkerCall,
)

# A smaller claim is part of what the worker itself is charged.
_CLAIMED_FROM = 8 * 2**20
# Measuring takes about 0.1 ms, and a leak may add a gigabyte a second.
_MEASURE_EVERY_SECONDS = 0.03
_ALIGNMENT = 64


class _ServerConnection:
    """The connection to the server. Stages use it as their `Budget`, and logging as its queue."""

    def __init__(self, connection: Connection) -> None:
        self.receive = connection.recv
        self._connection = connection
        # Users' code may log from threads of its own.
        self._sending, self._asking = threading.Lock(), threading.Lock()

    def send(self, reply: Reply) -> None:
        with self._sending:
            self._connection.send(reply)

    put_nowait = send

    def ask(self, question: Claim | Told, /) -> None:
        with self._asking:
            self.send(question)
            if refusal := self.receive():
                raise refusal

    @contextlib.contextmanager
    def claim(self, size: int, purpose: str, wait: float = 0) -> Iterator[None]:
        if size > _CLAIMED_FROM:
            self.ask(Claim(size, purpose, wait))
        try:
            yield
        finally:
            if size > _CLAIMED_FROM:
                self.send(Claim(-size))


class _Worker:
    """Keeps the functions that the server has sent, and calls them."""

    def __init__(self, server: _ServerConnection, arena: memoryview) -> None:
        self._server, self._arena = server, arena
        self._functions: dict[int, Callable[..., object]] = {}
        self._measured = 0.0

    def answer(self, call: WorkerCall) -> Result:
        for key in call.dropped:
            self._functions.pop(key, None)
        values: list[Pickled] = []
        failure: Exception | None = None
        try:
            if call.function:
                self._functions[call.key] = self._unpickle(call.function)
                self._server.send(Loaded())
                self._measured = 0
            function = self._functions[call.key]
            calls = zip(call.arguments, call.slots, strict=True)
            values = [self._pickle(function(*arguments), slot) for arguments, slot in calls]
        except BatchwireError as error:
            failure = error
        except Exception:
            failure = RuntimeError(f"A worker failed.\n{traceback.format_exc()}")
        return Result(values, failure, self._memory())

    def _unpickle(self, function: bytes) -> Any:
        server = self._server

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, _: object) -> object:
                return server

        return Unpickler(io.BytesIO(function)).load()

    def _pickle(self, value: object, slot: int | None) -> Pickled:
        """Pickles a result. Its buffers go into the arena's slot, as far as they fit."""
        spans: list[tuple[int, int]] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            raw, start = buffer.raw(), spans[-1][1] + -spans[-1][1] % _ALIGNMENT if spans else 0
            if slot is None or (end := start + len(raw)) > SLOT_BYTES:
                return True
            self._arena[slot + start : slot + end] = raw
            spans.append((start, end))
            return False

        return pickle.dumps(value, 5, buffer_callback=stays_inside), spans

    def _memory(self) -> int | None:
        if time.monotonic() - self._measured < _MEASURE_EVERY_SECONDS:
            return None
        self._measured = time.monotonic()
        return machine.private_bytes()


def _die_with(lifeline: int) -> None:
    """Has Linux kill this process's group when the server's end of the pipe closes.

    That ends even a call that hangs, and the processes that users' code has started.
    """
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # The server may have died while this process was starting, with a call already sent.
    if wait([lifeline], 0):
        sys.exit()


def main(descriptor: int, arena: int, lifeline: int) -> None:
    _die_with(lifeline)
    os.set_inheritable(descriptor, False)
    channel.keep_freed_memory()
    server = _ServerConnection(Connection(descriptor))
    messages.ask = server.ask
    worker = _Worker(server, memoryview(mmap.mmap(arena, 0)))
    os.close(arena)
    log = logging.getLogger("batchwire_service")
    log.propagate = False
    log.addHandler(logging.handlers.QueueHandler(server))  # type: ignore[arg-type]
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            server.send(worker.answer(server.receive()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
