"""The connections that wait for a Read, each under a ticket that is good once."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator

from batchwire_proto import records
from batchwire_service.core.errors import DisconnectedError, TicketError
from batchwire_service.serving.senders.socket import SocketSender


class Tickets:
    """Keeps up to `limit` idle connections. Past that, the oldest must connect again."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: dict[bytes, SocketSender] = {}
        self._lock = threading.Lock()

    def issue(self, sender: SocketSender) -> None:
        """Sends the connection its next ticket, which works as soon as the client can have it."""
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
        """Lends a connection to one call. It is closed unless the call ends well.

        Args:
            on_cancel: Takes what to call, on any thread, when the call is cancelled or over.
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
