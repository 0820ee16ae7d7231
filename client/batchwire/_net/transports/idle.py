"""Keeping connections between the Reads of one pass, which may be many and short."""

import contextlib
from collections import defaultdict, deque

from batchwire._net.transports.connection import Connection


class IdleConnections:
    """Keeps connections that have finished a Read, by server and transport, until the pass ends.

    It takes no lock, since a finalizer or a forked process may close it at any moment.
    """

    def __init__(self) -> None:
        self._idle = defaultdict[object, deque[Connection]](deque)
        self._closed = False

    def take(self, place: object, window: int = 0) -> Connection | None:
        """Takes a connection with at least this window. Smaller ones close, with their rings."""
        with contextlib.suppress(IndexError):
            while (connection := self._idle[place].pop()).window < window:
                connection.close()
            return connection
        return None

    def keep(self, place: object, connection: Connection) -> None:
        self._idle[place].append(connection)
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        for place in list(self._idle):
            while connection := self.take(place):
                connection.close()
