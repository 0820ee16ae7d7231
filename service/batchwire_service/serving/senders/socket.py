"""Frames as records on a socket. The kernel's buffers are the back-pressure."""

import contextlib
import select
import socket
import time
from collections.abc import Iterable

import numpy as np

from batchwire_proto import records
from batchwire_proto.nesting import Array
from batchwire_proto.records import Kind
from batchwire_service.core.errors import DisconnectedError
from batchwire_service.serving.encoding import Message
from batchwire_service.serving.senders.base import Sender

# A client gives up on a connection after two seconds of silence at the soonest.
_HEARTBEAT_SECONDS = 0.25
_EMPTY = np.empty(0, np.uint8)


class SocketSender(Sender):
    """Sends frames over one client's connection, which serves one Read after another."""

    name = "socket"

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._record: tuple[bytes, Array] = b"", _EMPTY
        self._last_sent = time.monotonic()

    def load(self, message: Message) -> None:
        if (body := message.data) is None:
            message.write(body := np.empty(message.size, np.uint8))
        header = records.HEADER.pack(Kind.FRAME, message.rows, message.size, 0, message.seconds)
        self._record = header, body

    def send(self) -> Iterable[bytes]:
        record, self._record = self._record, (b"", _EMPTY)
        self._write(*record)
        return ()

    def keep_alive(self) -> None:
        if time.monotonic() - self._last_sent > _HEARTBEAT_SECONDS:
            self._write(records.HEADER.pack(Kind.HEARTBEAT, 0, 0, 0, 0))

    def wait_until_writable(self) -> None:
        waiting = select.poll()
        waiting.register(self._connection, select.POLLOUT)
        waiting.poll()

    def send_ticket(self, ticket: bytes) -> None:
        """Sends a ticket without waiting, so the connection must be new or known to be writable."""
        record = records.HEADER.pack(Kind.TICKET, 0, len(ticket), 0, 0) + ticket
        with contextlib.suppress(OSError):
            if self._connection.send(record, socket.MSG_DONTWAIT) == len(record):
                return
        raise DisconnectedError

    def poll(self) -> None:
        """Raises if the client has gone, or has sent bytes, which a plain socket forbids."""
        if self._receive(socket.MSG_DONTWAIT):
            raise DisconnectedError

    def interrupt(self) -> None:
        """Ends the connection. Any thread may call it, to wake the one that is sending."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _write(self, header: bytes, body: Array = _EMPTY) -> None:
        try:
            sent = self._connection.sendmsg([header, body.data])
            # Only a signal cuts a blocking call short.
            if sent < len(header) + len(body):
                self._connection.sendall(header[sent:])
                self._connection.sendall(body[max(0, sent - len(header)) :].data)
        except OSError:
            raise DisconnectedError from None
        self._last_sent = time.monotonic()

    def _receive(self, flags: int) -> bytes:
        try:
            if received := self._connection.recv(4096, flags):
                return received
        except BlockingIOError:
            return b""
        except OSError:
            pass
        raise DisconnectedError
