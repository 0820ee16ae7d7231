"""`Transport`: what carries the frames of one Read from a server to this process.

gRPC is the protocol: a server is found, described and asked through its `Endpoint`. A transport
only decides how the answer's Arrow IPC messages travel. All else is built on top, once for every
kind: counting rows, asking again from the exact row, and spreading a pass over replicas.

    for frame in transport.read(endpoint, request, cancellation):
        batch = frame.batch()
"""

from collections.abc import Generator
from typing import Protocol

from batchwire._core.frames import ReceivedFrame
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint
from batchwire_proto import batchwire_pb2 as pb


class Transport(Protocol):
    """Carries the frames of one Read, with back-pressure and cancellation.

    One is made for each pass, with the frames' schema and the size of its window.
    """

    def read(
        self, endpoint: Endpoint, request: pb.ReadRequest, cancellation: Cancellation
    ) -> Generator[ReceivedFrame, None, None]:
        """Whole record batches, in order. Several threads may each have a Read under way.

        It holds only a window of bytes that have not been asked for, and the server then waits.
        Closing the generator ends the Read on the server, and so does `cancellation`, from any
        thread. It raises `UnavailableError` if asking again may work, `FullError` if the server has
        no room, and otherwise a `BatchwireError`.
        """
