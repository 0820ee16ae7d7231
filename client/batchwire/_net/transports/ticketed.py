"""What the socket and shared-memory transports share: a Read against a ticket.

The client connects first, and is given a ticket. It presents that in a Deliver call, and the server
sends the Read's frames to the connection. The call stays open meanwhile, so refusals, errors,
cancellation and the pings that find a frozen server are all gRPC's.
"""

import contextlib
import os
from abc import abstractmethod
from collections.abc import Generator
from typing import Any

import grpc

from batchwire._core.frames import ReceivedFrame
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, StaleTicketError, UnavailableError
from batchwire._net.transports.base import NoRouteError, Read, SilenceError, Transport
from batchwire._net.transports.connection import Connection
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel
from batchwire_proto.records import Kind

# A connection's end and the call's status travel apart, and either may come first.
_STATUS_SECONDS = 1


class TicketedTransport(Transport):
    """The base of transports with a connection of their own. A subclass says how to connect."""

    @abstractmethod
    def connect(self, endpoint: Endpoint, offer: pb.Transports, window_bytes: int) -> Connection:
        """Connects, and sends the key. Raises `NoRouteError` or `OSError`."""

    @abstractmethod
    def no_route(self, endpoint: Endpoint, offer: pb.Transports, cause: object) -> NoRouteError:
        """The error for a server that offers this transport, but cannot be reached over it."""

    def window_for(self, read: Read) -> int:
        """The window to connect with. A kept connection is reused if its window is no smaller."""
        return read.window_bytes

    def check(self, endpoint: Endpoint) -> None:
        self._open(endpoint, 1, Cancellation()).close()

    def read(self, endpoint: Endpoint, read: Read) -> Generator[ReceivedFrame, None, None]:
        place, window = (endpoint, self.name), self.window_for(read)
        if kept := read.idle.take(place, window):
            # The server may have dropped it, or have been replaced.
            with contextlib.suppress(StaleTicketError):
                yield from self._deliver(endpoint, read, kept)
                return read.idle.keep(place, kept)
        connection = self._open(endpoint, window, read.cancellation)
        try:
            yield from self._deliver(endpoint, read, connection)
        except StaleTicketError:
            cause = "its gRPC calls reach another process, as through a load balancer"
            raise self.no_route(endpoint, endpoint.offer(read.cancellation), cause) from None
        return read.idle.keep(place, connection)

    def _open(self, endpoint: Endpoint, window: int, cancellation: Cancellation) -> Connection:
        """Connects. A failure is retried with a new offer, as the server may have restarted."""
        offer = endpoint.offer(cancellation)
        with contextlib.suppress(OSError, NoRouteError):
            return self._greet(endpoint, offer, window, cancellation)
        offer = endpoint.offer(cancellation, again=True)
        try:
            return self._greet(endpoint, offer, window, cancellation)
        except OSError as error:
            raise self.no_route(endpoint, offer, error.strerror or error) from error

    def _greet(
        self, endpoint: Endpoint, offer: pb.Transports, window: int, cancellation: Cancellation
    ) -> Connection:
        def waiting(seconds: float) -> None:
            cancellation.check()
            if seconds > min(2, channel.ping_seconds(endpoint.timeout)):
                raise TimeoutError("no answer")

        with contextlib.ExitStack() as on_failure:
            connection = self.connect(endpoint, offer, window)
            on_failure.callback(connection.close)
            connection.ticket = bytes(connection.next_record(waiting).body)
            connection.window = window
            on_failure.pop_all()
        return connection

    def _deliver(
        self, endpoint: Endpoint, read: Read, connection: Connection
    ) -> Generator[ReceivedFrame, None, None]:
        """Yields one Read's frames. Leaves the connection with its next ticket, or else closed."""

        def waiting(seconds: float) -> None:
            if call.done() and (call.cancelled() or call.exception()):
                raise ConnectionError("the call has ended")
            if self.is_dead(endpoint, seconds):
                raise TimeoutError(f"nothing came for {seconds:.0f} s")

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            request = pb.DeliverRequest(read=read.request, ticket=connection.ticket)
            call, answer = endpoint.start("Deliver", request, None, read.cancellation)
            on_failure.callback(_cancel, call, os.getpid())
            try:
                while (record := connection.next_record(waiting)).kind != Kind.TICKET:
                    read.cancellation.check()
                    if record.kind != Kind.HEARTBEAT:
                        rows, seconds, body = record.rows, record.seconds, record.body
                        borrowed = record.kind == Kind.FRAME_IN_RING
                        yield ReceivedFrame(rows, body, read.schema, seconds, self.name, borrowed)
            except OSError as error:
                with contextlib.suppress(grpc.FutureTimeoutError):
                    answer(_STATUS_SECONDS + endpoint.known_round_trip)
                kind = SilenceError if isinstance(error, TimeoutError) else UnavailableError
                raise kind(f"{self.name}: {error.strerror or error}") from error
            connection.ticket = bytes(record.body)
            on_failure.pop_all()

    def is_dead(self, endpoint: Endpoint, silent_seconds: float) -> bool:
        """Whether silence on the connection shows that it is lost, though gRPC's is not."""
        return False


def _cancel(call: Any, process: int) -> None:
    if os.getpid() == process:
        call.cancel()
