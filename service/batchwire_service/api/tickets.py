"""Tickets, which tie a socket or shared-memory connection to a gRPC call.

An idle connection is given a random ticket. The client presents that, once, in a `Deliver` call,
whose frames then go to the connection.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator

from batchwire_proto import records
from batchwire_service.core.errors import DisconnectedError, TicketError
from batchwire_service.serving.senders.socket import SocketSender


class Tickets:
    """Keeps up to `limit` idle connections by their tickets. Past that, the oldest is closed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: dict[bytes, SocketSender] = {}
        self._lock = threading.Lock()

    def issue(self, sender: SocketSender) -> None:
        """Sends a connection its next ticket, and keeps the connection until that is redeemed."""
        ticket = secrets.token_bytes(records.TICKET_BYTES)
        with self._lock:
            sender.send_ticket(ticket)
            self._idle[ticket] = sender
            if len(self._idle) > self._limit:
                self._idle.pop(next(iter(self._idle))).close()

    @contextlib.contextmanager
    def redeem(
        self, ticket: bytes, on_cancel: Callable[[Callable[[], None]], object]
    ) -> Iterator[SocketSender]:
        """Lends the ticket's connection to one call, and closes the connection if the call fails.

        Args:
            on_cancel: Registers a function that runs, on any thread, when the call ends.
        """
        with self._lock:
            sender = self._idle.pop(ticket, None)
        if sender is None:
            raise TicketError("The ticket has been used, or is from another server.")
        lent = [sender]

        def interrupt() -> None:
            with self._lock:
                for each in lent:
                    each.interrupt()

        try:
            on_cancel(interrupt)
            yield sender
            sender.wait_until_writable()
            with self._lock:
                lent.clear()
            self.issue(sender)
        except BaseException:
            with self._lock:
                lent.clear()
            sender.close()
            raise

    def sweep(self) -> None:
        """Closes the connections whose clients have gone."""
        with self._lock:
            for ticket, sender in list(self._idle.items()):
                try:
                    sender.poll()
                except DisconnectedError:
                    self._idle.pop(ticket).close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.popitem()[1].close()
