"""Keeping connections between the Reads of one pass, which may be many and short."""

import contextlib
from collections import defaultdict, deque

from batchwire._net.transports.connection import Connection


class IdleConnections:
    """The connections that have finished a Read, by where they lead. They close with the pass.

    It takes no lock, since a finalizer or a forked process may close it at any moment.
    """

    def __init__(self) -> None:
        self._idle = defaultdict[object, deque[Connection]](deque)
        self._closed = False

    def take(self, place: object) -> Connection | None:
        with contextlib.suppress(IndexError):
            return self._idle[place].pop()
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
