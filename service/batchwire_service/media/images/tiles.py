"""JPEGs as the cache keeps them, of which any part can be decoded alone with the same pixels.

A *tile* is a few MCUs of one row, between two restart markers. A tiled file is a valid JPEG. Its
first segment has the `TileGrid`, and after its end come the offsets of its tiles.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from batchwire_proto.nesting import Array
from batchwire_service.media.images import jpeg, transcoding
from batchwire_service.media.images.geometry import Box, Size
from batchwire_service.media.images.orientation import Orientation

_FIELDS = struct.Struct(">HHHHH???")
_NAME = b"batchwire tiles\0"
_START = b"\xff\xd8\xff\xef" + (2 + len(_NAME) + _FIELDS.size).to_bytes(2) + _NAME
# Where libjpeg's own header begins.
_BODY = len(_START) + _FIELDS.size
_RESTART, _END = 0xD0, 0xD9

# Narrower tiles would waste less of a crop's edges, but each takes about seven more bytes.
_TILE_WIDTH, _MIN_TILE_BYTES = 32, 64
# A smaller image takes too little time to decode.
_MIN_SIDE = 96


class TileGrid(NamedTuple):
    """The size of a tiled JPEG and of its tiles.

    Attributes:
        size_at: Where libjpeg's header has the image's size.
    """

    size: Size
    tile: Size
    size_at: int
    orientation: Orientation


def tiled(file: memoryview) -> bytes | None:
    """A file in tiles. None unless it is a sound JPEG that gains by them and keeps its pixels."""
    header = jpeg.read_header(file)
    if not header or min(header.size) < _MIN_SIDE or len(file) >= 2**31:
        return None
    if (pixels := _pixels(file)) is None:
        return None
    rows, columns = (-(-side // unit) for side, unit in zip(header.size, header.mcu, strict=True))
    interval = _interval(columns, header.mcu[1], len(file) / (rows * columns))
    body = transcoding.with_restarts(bytes(file), interval)
    if not body or not (written := jpeg.read_header(memoryview(body))):
        return None
    # libjpeg smooths a progressive file whose scans leave some bits out, and it reads coefficients
    # that it cannot write.
    if (again := _pixels(body)) is None or not np.array_equal(pixels, again):
        return None
    scan = np.frombuffer(body, np.uint8, offset=written.scan_offset)
    marks = np.flatnonzero(scan[:-1] == 0xFF)
    starts = np.append(0, marks[scan[marks + 1] != 0] + 2) + written.scan_offset + _BODY - 2
    if len(starts) != rows * columns // interval + 1:
        return None
    tile = header.mcu[0], header.mcu[1] * interval
    fields = _FIELDS.pack(*header.size, *tile, written.height_offset, *header.orientation)
    return b"".join((_START, fields, body[2:], starts.astype("<u4").data))


def _pixels(file: memoryview | bytes) -> Array | None:
    """A JPEG's pixels, or None if libjpeg has any complaint."""
    try:
        pixels: Array = simplejpeg.decode_jpeg(file)
    except ValueError:
        return None
    return pixels


def _interval(columns: int, mcu_width: int, mcu_bytes: float) -> int:
    """The MCUs of a tile. They divide those of a row, since all tiles of a JPEG have as many."""
    fitting = (
        count
        for count in range(1, columns)
        if columns % count == 0 and count * mcu_bytes >= _MIN_TILE_BYTES
    )
    return min(fitting, key=lambda n: abs(math.log(n * mcu_width / _TILE_WIDTH)), default=columns)


def grid_of(data: memoryview) -> TileGrid | None:
    """The grid of a tiled file, or None for any other."""
    if data[: len(_START)] != _START:
        return None
    fields = _FIELDS.unpack_from(data, len(_START))
    return TileGrid(fields[:2], fields[2:4], fields[4], Orientation(*fields[5:]))


def cut(data: memoryview, grid: TileGrid, wanted: Box) -> tuple[bytearray, Box]:
    """A JPEG of just the tiles that a part of the image touches, and where that lies."""
    (height, width), (tile_height, tile_width) = grid.size, grid.tile
    rows, columns = -(-height // tile_height), -(-width // tile_width)
    top, left = max(0, int(wanted.top) // tile_height), max(0, int(wanted.left) // tile_width)
    bottom = min(rows, math.ceil(wanted.bottom / tile_height))
    right = min(columns, math.ceil(wanted.right / tile_width))
    offsets = np.frombuffer(data[-4 * (rows * columns + 1) :], "<u4")
    starts, ends = (
        each.reshape(rows, columns)[top:bottom, left:right] for each in (offsets[:-1], offsets[1:])
    )
    runs = map(slice, starts[:, 0].tolist(), ends[:, -1].tolist())
    head = data[_BODY : offsets[0]]
    file = bytearray().join((data[:2], head, *map(data.__getitem__, runs)))
    # Each tile ends with its marker, and those must count up from 0.
    markers = np.cumsum(ends - starts, dtype=np.intp) + (len(head) + 1)
    np.frombuffer(file, np.uint8)[markers] = _RESTART | np.arange(len(markers)) & 7
    file[-1] = _END
    found = Box(
        top * tile_height,
        left * tile_width,
        min(height, bottom * tile_height),
        min(width, right * tile_width),
    )
    struct.pack_into(">HH", file, grid.size_at, found.height, found.width)
    return file, found
