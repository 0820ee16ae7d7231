"""The records of the socket and shared-memory transports, as in docs/reference/protocol.md.

The client opens with the server's key. From then on the server sends records, each a header and
perhaps a body. With shared memory, the client answers in four-byte words.
"""

import struct
from enum import IntEnum

from batchwire_proto.frames import LARGEST_BODY

KEY_BYTES = TICKET_BYTES = 16

# The kind, the rows, the size of the body, its offset in the ring, and the server's seconds.
HEADER = struct.Struct("<QQQQd")

# A word is the offset of a frame that the client has done with, or this: it wants the next record.
WORD = struct.Struct("<I")
NEXT = 2**32 - 1

# The most of a ring that a server uses, which is what it claims for any stream.
MAX_RING_BYTES = 3 * LARGEST_BODY


class Kind(IntEnum):
    """The kind of a record, which is the first field of its header."""

    # Its body is good for one Deliver call. It comes first, and after the last frame of each call.
    TICKET = 1
    # Its body is an Arrow IPC record batch message.
    FRAME = 2
    # The same, but the body lies in the ring.
    FRAME_IN_RING = 3
    # The server is still working on the next frame.
    HEARTBEAT = 4
