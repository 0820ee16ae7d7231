"""Frames through shared memory, when the server is on the same host or in the same pod.

The ring is a `memfd` that goes to the server over a Unix socket. It has no name in any file system,
so it needs no `/dev/shm`, and is gone with the two processes however they end.
"""

import contextlib
import mmap
import os
import socket

import numpy as np

from batchwire._net.endpoint import Endpoint
from batchwire._net.transports.base import NoRouteError, Read
from batchwire._net.transports.connection import Connection, RingConnection
from batchwire._net.transports.ticketed import TicketedTransport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.frames import FRAME_BYTES, LARGEST_BODY
from batchwire_proto.nesting import Array
from batchwire_proto.records import MAX_RING_BYTES

_CONNECT_SECONDS = 1


class SharedMemoryTransport(TicketedTransport):
    """Receives frames in shared memory. The client's only copy is from a frame to a batch."""

    name = "shared_memory"

    def window_for(self, read: Read) -> int:
        """The ring's size: the window and the frame being decoded, or less for a short Read."""
        wanted = min(read.window_bytes + LARGEST_BODY, 2 * read.expected_bytes + FRAME_BYTES)
        size = max(wanted // LARGEST_BODY * LARGEST_BODY, FRAME_BYTES)
        return min(size, MAX_RING_BYTES, read.connection_bytes)

    def connect(self, endpoint: Endpoint, offer: pb.Transports, window_bytes: int) -> Connection:
        if not hasattr(os, "memfd_create"):
            raise NoRouteError("Shared memory needs memfd_create, which this Python lacks.")
        if not offer.unix_socket:
            raise NoRouteError(
                f"The server at {endpoint} offers no shared memory, since it does not run on Linux."
            )
        with contextlib.ExitStack() as on_failure:
            connected = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connected.settimeout(_CONNECT_SECONDS)
            connected.connect(f"\0{offer.unix_socket}")
            connection = RingConnection(connected, _share_ring(connected, offer.key, window_bytes))
            on_failure.pop_all()
        return connection

    def no_route(self, endpoint: Endpoint, offer: pb.Transports, cause: object) -> NoRouteError:
        return NoRouteError(
            f"Cannot share memory with the server at {endpoint} ({cause}). It must be on this "
            "host and in this network namespace, as the containers of one pod are."
        )


def _share_ring(connected: socket.socket, key: bytes, size: int) -> Array:
    import fcntl

    ring = os.memfd_create("batchwire-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        # Its pages are taken now, so that they count as this container's and not the server's.
        os.posix_fallocate(ring, 0, size)
        fcntl.fcntl(ring, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        socket.send_fds(connected, [key], [ring])
        return np.frombuffer(mmap.mmap(ring, size, prot=mmap.PROT_READ), np.uint8)
    finally:
        os.close(ring)
