"""Accepting the connections of the socket and shared-memory transports.

A connection must open with this process's key, which only gRPC gives out. That keeps strangers
away, and tells a client behind a load balancer that it has reached the same process on both ports.
It then gets a ticket, and nothing more until a gRPC call presents that.
"""

import contextlib
import hmac
import logging
import os
import secrets
import selectors
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import cast

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import records
from batchwire_service.api.connections import ConnectionLimits, surplus
from batchwire_service.api.tickets import Tickets
from batchwire_service.core.errors import DisconnectedError
from batchwire_service.serving.senders.shared_memory import SharedMemorySender
from batchwire_service.serving.senders.socket import SocketSender

log = logging.getLogger(__name__)

_TICK_SECONDS, _KEY_SECONDS = 0.2, 5


@dataclass
class _Newcomer:
    """A connection that has not shown the key yet, and what it has sent."""

    host: str
    deadline: float
    key: bytes = b""
    rings: list[int] = field(default_factory=list)


class FrameListener:
    """Accepts the connections that carry frames, checks their key, and gives each a ticket.

    It listens on `tcp`, if that is given, and on a Unix socket where the platform has `memfd`.

    Attributes:
        offer: What a client needs to connect.
    """

    def __init__(self, tcp: socket.socket | None, limits: ConnectionLimits) -> None:
        self.offer = pb.Transports(key=secrets.token_bytes(records.KEY_BYTES))
        self.tickets = Tickets(limits.idle)
        self._limit = max(1, limits.unproven // 2)
        self._newcomers: dict[socket.socket, _Newcomer] = {}
        self._listening = [each for each in (tcp, self._unix_socket()) if each]
        self._selector = selectors.DefaultSelector()
        if tcp:
            self.offer.socket_port = tcp.getsockname()[1]
        for listening in self._listening:
            listening.setblocking(False)
            self._selector.register(listening, selectors.EVENT_READ)

    def run(self, stopped: threading.Event) -> None:
        next_sweep = 0.0
        while not stopped.is_set():
            for event, _ in self._selector.select(_TICK_SECONDS):
                ready = cast(socket.socket, event.fileobj)
                if ready in self._newcomers:
                    self._hear(ready)
                elif ready in self._listening:
                    self._accept(ready)
            if (now := time.monotonic()) >= next_sweep:
                next_sweep = now + _TICK_SECONDS
                self.tickets.sweep()
                for late in [each for each, new in self._newcomers.items() if new.deadline < now]:
                    self._forget(late).close()
        for each in [*self._listening, *self._newcomers]:
            each.close()
        self._selector.close()
        self.tickets.close()

    def _unix_socket(self) -> socket.socket | None:
        """Opens the Unix socket of the shared-memory transport, or gives None if it cannot.

        The socket is abstract, with no file. So a whole pod reaches it, and nothing is left behind.
        """
        if not hasattr(os, "memfd_create"):
            return None
        name = f"batchwire-{secrets.token_hex(16)}"
        try:
            listening = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
        except OSError as error:
            log.warning("Shared memory is not offered: no Unix socket could be made (%s).", error)
            return None
        self.offer.unix_socket = name
        return listening

    def _accept(self, listening: socket.socket) -> None:
        try:
            connection, address = listening.accept()
        except OSError:
            # Without a free descriptor, the listening socket stays ready.
            time.sleep(0.01)
            return
        connection.setblocking(False)
        host = address[0] if isinstance(address, tuple) else ""
        self._newcomers[connection] = _Newcomer(host, time.monotonic() + _KEY_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ)
        if len(self._newcomers) > self._limit:
            hosts = {each: new.host for each, new in self._newcomers.items()}
            for dropped in surplus(hosts, self._limit):
                self._forget(dropped).close()

    def _hear(self, connection: socket.socket) -> None:
        """Reads more of a new connection's key. A right key gets a ticket, and any other closes."""
        new, received = self._newcomers[connection], b""
        with contextlib.suppress(OSError):
            received, rings, *_ = socket.recv_fds(connection, records.KEY_BYTES - len(new.key), 1)
            new.key += received
            new.rings += rings
        if received and len(new.key) < records.KEY_BYTES and not new.rings:
            return
        sender = None
        if hmac.compare_digest(new.key, self.offer.key):
            with contextlib.suppress(OSError):
                sender = _sender(connection, new.rings)
        self._forget(connection)
        with contextlib.suppress(DisconnectedError):
            if sender:
                self.tickets.issue(sender)
                return
        connection.close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        for ring in self._newcomers.pop(connection).rings:
            os.close(ring)
        return connection


def _sender(connection: socket.socket, rings: list[int]) -> SocketSender:
    connection.setblocking(True)
    if connection.family == socket.AF_UNIX:
        if not rings:
            raise OSError("No ring came with the key.")
        return SharedMemorySender(connection, rings[0])
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # An idle connection has no gRPC call to tell that its client has vanished.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return SocketSender(connection)
