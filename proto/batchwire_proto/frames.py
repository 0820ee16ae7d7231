"""The `Frame` message, written and read without copying its body through protobuf.

Every field is written at a fixed width, which is valid protobuf and puts the body 32 bytes in.
Arrow buffers therefore stay aligned in the bytes that gRPC hands to the client.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchwire_proto import batchwire_pb2 as pb

# gRPC moves 4 KiB messages about 40 times slower than these, and 32 MiB ones 3 times slower.
FRAME_BYTES = 2**20
LARGEST_BODY = 2 * FRAME_BYTES
# A batch that needs several frames anyway moves a little faster in the largest that stay whole.
LARGE_FRAME_BYTES = LARGEST_BODY * 15 // 16
CODECS = ("lz4", "zstd")

_HEADER = struct.Struct("<BQBQBdB4s")
_TAGS = (0x09, 0x11, 0x19, 0x22)
HEADER_BYTES = _HEADER.size


class Frame(NamedTuple):
    """One decoded `Frame` message: a record batch, or a piece of one."""

    rows: int
    remaining_bytes: int
    server_seconds: float
    body: memoryview


def encode(message: Any, rows: int, server_seconds: float) -> Iterator[bytes]:
    """Yields the frames of an Arrow IPC message: one if the message fits, or else several."""
    whole, size = memoryview(message), len(message)
    step = LARGEST_BODY if size <= LARGEST_BODY else FRAME_BYTES
    for start in range(0, size, step):
        piece = whole[start : start + step]
        remaining, seconds = size - start - len(piece), 0 if start else server_seconds
        yield b"".join((_header(rows, remaining, seconds, len(piece)), piece))


def write_header(frame: memoryview, rows: int, server_seconds: float) -> None:
    """Writes the header of a frame whose body, a whole record batch, is already in place."""
    frame[:HEADER_BYTES] = _header(rows, 0, server_seconds, len(frame) - HEADER_BYTES)


def decode(data: bytes) -> Frame:
    """Parses a serialized `Frame`. The body is not copied if `encode` wrote the frame."""
    if len(data) >= _HEADER.size:
        fields = _HEADER.unpack_from(data)
        if fields[::2] == _TAGS and fields[7] == _varint(len(data) - _HEADER.size):
            return Frame(fields[1], fields[3], fields[5], memoryview(data)[_HEADER.size :])
    frame = pb.Frame.FromString(data)
    return Frame(frame.rows, frame.remaining_bytes, frame.server_seconds, memoryview(frame.body))


def _header(rows: int, remaining: int, seconds: float, size: int) -> bytes:
    a, b, c, d = _TAGS
    return _HEADER.pack(a, rows, b, remaining, c, seconds, d, _varint(size))


def _varint(size: int) -> bytes:
    """`size` as a protobuf varint padded to four bytes."""
    return bytes((size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21))
