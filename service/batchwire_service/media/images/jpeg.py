"""The fast path: gray and colour JPEG through libjpeg-turbo, decoding no more than a crop needs.

Whatever this module declines is left to Pillow.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from batchwire_service.media.errors import CUT_SHORT, DAMAGED, BadMediaError
from batchwire_service.media.images.geometry import Box, Crop, Size
from batchwire_service.media.images.orientation import UPRIGHT, Orientation, read_orientation

_START, _END, _EXIF = b"\xff\xd8", b"\xff\xd9", b"Exif\0\0"
_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _APP1 = 0xC0, 0xC1, 0xC2, 0xDA, 0xE1

# Scaled decoding is sharper than the bilinear filter. Leaving the filter this much to shrink
# keeps the result close to that of a full decode.
_LEFT_TO_FILTER = 1.5
# simplejpeg infers the scale from a size, which is ambiguous for a small image.
_MIN_SCALED_SIDE = 64


class JpegHeader(NamedTuple):
    """What a JPEG says of itself before its pixels.

    Attributes:
        mcu: The size of the units in which it is coded.
        scan_offset: Where the first scan's data begins.
    """

    size: Size
    orientation: Orientation
    progressive: bool
    height_offset: int
    mcu: Size
    scan_offset: int


def read_header(data: memoryview) -> JpegHeader | None:
    """The header of a well-formed 8-bit JPEG with one or three components, or else None."""
    if data[:2] != _START:
        return None
    position, frame, progressive, exif = 2, 0, False, b""
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, position)
            body = position + 4
            if lead != 0xFF or marker == 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE) and not frame:
                frame, progressive = body, marker == _PROGRESSIVE
            elif marker == _APP1 and not exif and data[body : body + 6] == _EXIF:
                exif = bytes(data[body : body + length - 2])
            position += 2 + length
        bits, height, width, components = struct.unpack_from(">BHHB", data, frame)
    except struct.error:
        return None
    if not (frame and height and width and bits == 8 and components in (1, 3)):
        return None
    orientation = read_orientation(exif) if exif else UPRIGHT
    # A single component is coded in blocks, whatever its sampling factors say.
    factors = bytes(data[frame + 7 : frame + 15 : 3]) if components > 1 else b""
    rows, columns = (max([1, *(each >> shift & 15 for each in factors)]) for shift in (0, 4))
    mcu, scan = (8 * rows, 8 * columns), position + 2 + length
    return JpegHeader((height, width), orientation, progressive, frame + 1, mcu, scan)


def is_sound(data: memoryview) -> bool:
    """Whether libjpeg decodes the whole file with no complaint. Raises if pixels are lost.

    Any other complaint may be harmless. For speed, only a gray image of an eighth the size is made.
    """
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, min_factor=8)
    except ValueError as error:
        complaint = str(error).lower()
        if "premature end of jpeg" in complaint:
            raise BadMediaError(CUT_SHORT) from error
        if "corrupt" in complaint and "extraneous" not in complaint:
            raise BadMediaError(DAMAGED) from error
        return False
    return True


def reach(image: Size, crop: Crop) -> tuple[Box, int]:
    """What must be decoded for a crop, which may pass the image's edges, and by what reduction."""
    shrink, (top, left, bottom, right) = _shrink(image, crop), crop.window
    # Chroma is interpolated, so the pixels at an edge need those beyond it.
    margin, least = 3 * shrink - 1, _MIN_SCALED_SIDE * (shrink > 1)
    top, left = min(top - margin, image[0] - least), min(left - margin, image[1] - least)
    bottom = max(bottom + margin, max(0, top) + least)
    return Box(top, left, bottom, max(right + margin, max(0, left) + least)), shrink


def decode(
    data: memoryview, header: JpegHeader, crop: Crop, *, gray: bool, checked: bool
) -> tuple[NDArray[np.uint8], int] | None:
    """Decodes the rows down to the crop's end, at a reduced scale if the crop allows.

    Returns [H, W, 1 or 4] pixels and the factor of reduction, or None if libjpeg complains.
    """
    (height, width), (wanted, shrink) = header.size, reach(header.size, crop)
    # Told that the image ends sooner, libjpeg skips the rest with a warning. Ignoring warnings
    # would also hide damage, so this is only for files that were checked and end properly.
    shortened = checked and wanted.bottom < height and data[-2:] == _END
    if shortened:
        height, at = math.ceil(wanted.bottom), header.height_offset
        data = memoryview(b"".join((data[:at], height.to_bytes(2), data[at + 2 :])))
    try:
        return pixels_of(data, (height, width), shrink, gray=gray, strict=not shortened), shrink
    except ValueError:
        return None


def pixels_of(
    data: memoryview | bytearray,
    size: tuple[float, float],
    shrink: int,
    *,
    gray: bool,
    strict: bool,
) -> NDArray[np.uint8]:
    """Decodes a JPEG of this size, reduced by a factor. Raises `ValueError` if it cannot."""
    height, width = (math.ceil(side / shrink) * (shrink > 1) for side in size)
    colours = "GRAY" if gray else "RGBA"
    pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
        data, colours, min_height=height, min_width=width, strict=strict
    )
    return pixels


def _shrink(image: Size, crop: Crop) -> int:
    """The factor by which libjpeg may reduce the image while decoding it for this crop."""
    if min(image) < _MIN_SCALED_SIDE:
        return 1
    spare = min(crop.box.height / crop.size[0], crop.box.width / crop.size[1]) / _LEFT_TO_FILTER
    return next((factor for factor in (8, 4, 2) if factor <= spare), 1)
