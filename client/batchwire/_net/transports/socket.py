"""Frames over a plain TCP connection, which the operator allows with `--socket-port`."""

import contextlib
import socket

from batchwire._net.endpoint import Endpoint
from batchwire._net.transports.base import NoRouteError
from batchwire._net.transports.connection import Connection
from batchwire._net.transports.ticketed import TicketedTransport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel
from batchwire_proto.frames import FRAME_BYTES

# A firewall may drop the attempt without a word, and gRPC is there to be used meanwhile.
_CONNECT_SECONDS, _CONNECT_ROUND_TRIPS = 0.15, 2


class SocketTransport(TicketedTransport):
    """Receives each frame from the kernel straight into the memory that it is decoded in."""

    name = "socket"

    def connect(self, endpoint: Endpoint, offer: pb.Transports, window_bytes: int) -> Connection:
        if endpoint.security.credentials:
            raise NoRouteError(
                "The socket transport would send rows in the clear, so it is not used with TLS."
            )
        if not offer.socket_port:
            raise NoRouteError(
                f"The server at {endpoint} offers no socket. Start it with --socket-port."
            )
        seconds = _CONNECT_SECONDS + _CONNECT_ROUND_TRIPS * endpoint.known_round_trip
        with contextlib.ExitStack() as on_failure:
            connected = socket.create_connection((endpoint.host, offer.socket_port), seconds)
            on_failure.enter_context(connected)
            _limit_buffer(connected, max(window_bytes, FRAME_BYTES))
            connected.sendall(offer.key)
            connection = Connection(connected)
            on_failure.pop_all()
        return connection

    def no_route(self, endpoint: Endpoint, offer: pb.Transports, cause: object) -> NoRouteError:
        return NoRouteError(
            f"Cannot reach the socket of {endpoint}, on port {offer.socket_port} ({cause}). "
            "Let that port through to the same server, under the same number.",
            surprising=True,
        )

    def is_dead(self, endpoint: Endpoint, silent_seconds: float) -> bool:
        """Whether the silence is too long for a slow server, which would send heartbeats."""
        return silent_seconds > 2 * channel.ping_seconds(endpoint.timeout)


def _limit_buffer(connected: socket.socket, size: int) -> None:
    """Sets the receive buffer, unless the kernel caps the size: its own tuning is then better."""
    with socket.socket(connected.family) as trial, contextlib.suppress(OSError):
        # Linux doubles it, for its bookkeeping.
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size // 2)
        if trial.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= size - 1:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size // 2)
