"""Reading a server's records from a socket, and from a ring of shared memory beside it."""

import contextlib
import os
import select
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchwire_proto import records
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Array
from batchwire_proto.records import Kind

# Called after each tick in which too little came, with the seconds of silence. Raises to give up.
Waiting = Callable[[float], None]

_TICK_MILLISECONDS = 50


class Record(NamedTuple):
    """One record from a server. Its body is read-only."""

    kind: int
    rows: int
    seconds: float
    body: memoryview


class Connection:
    """Reads records from a socket. Any failure is an `OSError`, after which only `close` works.

    Attributes:
        ticket: The ticket to present in the next Deliver call.
        window: The bytes of the window that the connection was opened with.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.ticket, self.window = b"", 0
        self._socket = connected
        self._process = os.getpid()
        self._header = memoryview(bytearray(records.HEADER.size))
        connected.setblocking(True)
        self._readable = select.poll()
        self._readable.register(connected, select.POLLIN)

    def next_record(self, waiting: Waiting) -> Record:
        self._fill(self._header, waiting)
        kind, rows, size, offset, seconds = records.HEADER.unpack(self._header)
        if not Kind.TICKET <= kind <= Kind.HEARTBEAT:
            raise ConnectionError("what answers there is no batchwire server")
        return Record(kind, rows, seconds, self._body(kind, size, offset, waiting).toreadonly())

    def close(self) -> None:
        # A forked process may hold the socket too, and must neither keep it open nor end it.
        if self._process == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _body(self, kind: int, size: int, offset: int, waiting: Waiting) -> memoryview:
        body = np.empty(size, np.uint8).data
        self._fill(body, waiting)
        return body

    def _fill(self, target: memoryview, waiting: Waiting) -> None:
        heard = time.monotonic()
        while target:
            with contextlib.suppress(BlockingIOError):
                if not (received := self._socket.recv_into(target, 0, socket.MSG_DONTWAIT)):
                    raise ConnectionError("the server closed the connection")
                target, heard = target[received:], time.monotonic()
            if target and not self._await(min(len(target), FRAME_BYTES)):
                waiting(time.monotonic() - heard)

    def _await(self, size: int) -> bool:
        """Waits up to a tick for `size` bytes. Waking for each packet would cost both ends CPU."""
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
        return bool(self._readable.poll(_TICK_MILLISECONDS))


class RingConnection(Connection):
    """Reads records from a Unix socket. Most frames' bodies lie in the shared memory `ring`.

    A frame's room is given back once its last view is freed, so no view ever sees it overwritten.
    """

    def __init__(self, connected: socket.socket, ring: Array) -> None:
        super().__init__(connected)
        self._ring = ring
        # Views are freed on any thread, so the server is told with the next request.
        self._freed: deque[int] = deque()

    def next_record(self, waiting: Waiting) -> Record:
        words = [*(self._freed.popleft() for _ in range(len(self._freed))), records.NEXT]
        # A server that has hung up may have left frames to read.
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(b"".join(map(records.WORD.pack, words)), socket.MSG_NOSIGNAL)
        return super().next_record(waiting)

    def _body(self, kind: int, size: int, offset: int, waiting: Waiting) -> memoryview:
        if kind != Kind.FRAME_IN_RING:
            return super()._body(kind, size, offset, waiting)
        lease = self._ring[offset : offset + size]
        weakref.finalize(lease, self._freed.append, offset).atexit = False
        return lease.data
