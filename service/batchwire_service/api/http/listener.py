"""The HTTP port's listening socket, which bounds the connections of callers without a token."""

import contextlib
import socket
from typing import Any

from batchwire_service.api.connections import surplus


class Listener(socket.socket):
    """A listening socket that keeps at most `limit` connections that have not shown the token.

    Past that it drops old ones, since refusing the newest would let idle ones lock everyone out.
    It counts from `accept`, since uvicorn does not see a connection until its TLS handshake has
    ended. Only the event loop's thread may use it.
    """

    def __init__(self, listening: socket.socket, limit: int) -> None:
        super().__init__(fileno=listening.detach())
        self._limit = limit
        self._unproven: dict[int, tuple[socket.socket, str]] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._unproven) >= self._limit:
            self._unproven = {
                n: each for n, each in self._unproven.items() if each[0].fileno() >= 0
            }
        if len(self._unproven) > self._limit:
            self._drop_surplus()
            # The loop would accept thousands before it closed one, or read a request.
            raise BlockingIOError
        connection, address = super().accept()
        self._unproven.pop(connection.fileno(), None)
        self._unproven[connection.fileno()] = connection, address[0]
        return connection, address

    def keep(self, descriptor: int) -> None:
        """Spares the connection with this descriptor, which has shown the token."""
        self._unproven.pop(descriptor, None)

    def _drop_surplus(self) -> None:
        hosts = {number: host for number, (_, host) in self._unproven.items()}
        for number in surplus(hosts, self._limit):
            connection, _ = self._unproven.pop(number)
            # The loop owns the descriptor, and closes it when it sees the connection end.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
