"""`Transport`: what carries the frames of one Read from a server to this process.

gRPC is the protocol: a server is found, described and asked through its `Endpoint`. A transport
only decides how the answer's Arrow IPC messages travel. All else is built on top, once for every
kind: counting rows, asking again from the exact row, and spreading a pass over replicas.

    for frame in transport.read(endpoint, Read(request, schema, ...)):
        batch = frame.batch()
"""

import sys
from collections.abc import Generator
from typing import NamedTuple, Protocol

import pyarrow as pa

from batchwire._core.frames import ReceivedFrame
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, UnavailableError
from batchwire._net.transports.idle import IdleConnections
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError


class Read(NamedTuple):
    """One request, and what a transport needs to carry its frames.

    Attributes:
        window_bytes: The most that the transport may receive ahead. The server then waits.
        expected_bytes: An estimate of the size of all the Read's frames.
        idle: The connections that are kept between the Reads of a pass.
        connection_bytes: The most memory for one connection, if a pass has a great many.
    """

    request: pb.ReadRequest
    schema: pa.Schema
    window_bytes: int
    expected_bytes: int
    cancellation: Cancellation
    idle: IdleConnections
    connection_bytes: int = sys.maxsize


class NoRouteError(BatchwireError):
    """A transport cannot be used with a server that is up. No frame has been received.

    Attributes:
        surprising: The server offers this transport, so something is in the way.
    """

    def __init__(self, message: str, *, surprising: bool = False) -> None:
        super().__init__(message)
        self.surprising = surprising


class SilenceError(UnavailableError):
    """A transport's own connection has fallen silent, though gRPC's has not failed."""


class Transport(Protocol):
    """Carries the frames of one Read, with back-pressure and cancellation. It holds no state.

    Attributes:
        name: As in `Dataset(transport=...)`.
    """

    name: str

    def check(self, endpoint: Endpoint) -> None:
        """Raises `NoRouteError` if this transport cannot be used with the server."""
        return

    def read(self, endpoint: Endpoint, read: Read) -> Generator[ReceivedFrame, None, None]:
        """Yields a Read's record batches in order. Several threads may each have a Read open.

        Closing the generator ends the Read on the server, and so does `read.cancellation`, from
        any thread. It raises `UnavailableError` if asking again may work, `ServerFullError` if the
        server has no room, and otherwise a `BatchwireError`.
        """
