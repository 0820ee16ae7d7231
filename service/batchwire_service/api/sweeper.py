"""Closing the gRPC connections of callers without a token, when there are too many.

gRPC accepts connections itself, and can only refuse the newest, which would let idle ones lock
trainers out. So they are found among the process's descriptors, and shut down. gRPC sees that as a
peer that has left, and closes them. Without `/proc`, nothing is found.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from batchwire_service.api.connections import surplus

_DESCRIPTORS = Path("/proc/self/fd")
_SWEEP_SECONDS = 0.2
# While there is no crowd, looking takes at most this share of a core.
_SHARE = 0.01

Peer = tuple[str, int]


class Sweeper:
    """Keeps the gRPC port to `limit` connections that have not shown the token."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._proven: set[Peer] = set()
        # The host of each unproven connection, oldest first.
        self._unproven: dict[Peer, str] = {}

    def keep(self, peer: str) -> None:
        """Spares a connection that has shown the token. `peer` is gRPC's name for it."""
        host, _, port = unquote(peer).partition(":")[2].rpartition(":")
        if port.isdecimal():
            self._proven.add(_peer(host.strip("[]"), int(port)))

    def run(self, port: int, stopping: threading.Event) -> None:
        pause = _SWEEP_SECONDS
        while not stopping.wait(pause):
            began = time.thread_time()
            with contextlib.suppress(OSError):
                self._sweep(port)
            is_crowded = len(self._unproven) > self._limit
            pause = max(_SWEEP_SECONDS, 0 if is_crowded else (time.thread_time() - began) / _SHARE)

    def _sweep(self, port: int) -> None:
        """Finds the connections to `port`, and shuts down the unproven ones past the limit."""
        names = os.listdir(_DESCRIPTORS)  # noqa: PTH208 (it runs five times a second)
        if max(len(names), len(self._proven)) <= self._limit:
            self._unproven = {}
            return
        # Copied first, since a connection that is proven during the search may be missed by it.
        gone = self._proven.copy()
        found = {peer: name for name in names for peer, _ in _connection(name, port)}
        self._proven -= gone - found.keys()
        # Those that are new have until the next sweep to make a call.
        old = self._unproven
        peers = [peer for peer in {**old, **found} if peer in found and peer not in self._proven]
        self._unproven = {peer: peer[0] for peer in peers}
        for dropped in surplus(self._unproven, self._limit):
            # Opened again, in case the descriptor has gone to another connection.
            for peer, connection in _connection(found[dropped], port):
                if peer == dropped and peer in old and peer not in self._proven:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)


def _connection(name: str, port: int) -> Iterator[tuple[Peer, socket.socket]]:
    """Yields the peer and a copy of the descriptor `name`, if that is a connection to `port`."""
    with contextlib.suppress(OSError):
        if not str((_DESCRIPTORS / name).readlink()).startswith("socket:"):
            return
        copy = socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM)
        with copy:
            local = copy.getsockname()
            if isinstance(local, tuple) and local[1] == port:
                yield _peer(*copy.getpeername()[:2]), copy


def _peer(host: str, port: int) -> Peer:
    return host.removeprefix("::ffff:").partition("%")[0], port
