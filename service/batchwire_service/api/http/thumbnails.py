"""Values that are pictures, as small `data:` URLs.

The media type comes from a list of raster formats, never from the data, so no SVG or HTML is shown.
"""

import base64
import math
import re
import struct
import zlib

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import LimitError

# The longest side of a shrunk file, and of a tensor, whose pixels are only picked.
_FILE_SIDE, _TENSOR_SIDE = 128, 192
# The most frames in the strip of a clip, and the longest side of each.
_STRIP_FRAMES, _FRAME_SIDE = 6, 80
# A tensor with a shorter side is more likely a table of numbers.
_MIN_SIDE = 4
# A small file goes to the browser as it is, and so does a larger one that cannot be shrunk here.
_SMALL_FILE_BYTES, _MAX_FILE_BYTES = 32 * 2**10, 2**20
_BROWSER_FORMATS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    "image/bmp": rb"BM.{4}\x00{4}",
}
# PNG's colour type for each number of channels.
_PNG_COLOR_TYPES = {1: 0, 3: 2, 4: 6}
# Odd multipliers, whose products' high bytes give neighbouring ids unlike colours.
_COLOUR_STEPS = np.array([0xD1B54A33, 0x5BD1E995, 0x9E3779B1], np.uint32)


def of(one: pa.Array, budget: Budget) -> str | None:
    """A thumbnail of the only value of `one`, or None if that is no picture.

    The value may be a uint8 tensor, a mask, a file's bytes, or a struct with `bytes`.
    """
    if one.null_count:
        return None
    if pa.types.is_struct(one.type) and "bytes" in one.type.names:
        return of(one.field("bytes"), budget)
    if nesting.is_bytes(one.type):
        return _of_file(memoryview(one[0].as_buffer()).cast("B"), budget)
    pixels = _pixels(one)
    if pixels is None:
        return None
    side = _TENSOR_SIDE if len(pixels) == 1 else _FRAME_SIDE
    return _of_pixels(np.hstack([_picked(frame, side) for frame in pixels]))


def _pixels(one: pa.Array) -> Array | None:
    """A picture, or some frames of a clip, as [T, H, W, C]. None for any other value.

    A picture is uint8 [H, W, C], [C, H, W] or [H, W], and a clip is [T, H, W, C] or [T, C, H, W].
    An int32 tensor of shape [H, W] is taken for a mask, and each id gets a colour. 0 is black.
    """
    shape = list(one.type.shape) if isinstance(one.type, pa.FixedShapeTensorType) else None
    sizes, items = [], nesting.plain(one)
    while isinstance(items, pa.FixedSizeListArray) and not items.null_count:
        sizes.append(items.type.list_size)
        items = nesting.unnest(items)[1]
    if shape and len(shape) == 2 and items.type == pa.int32() and min(shape) >= _MIN_SIDE:
        ids = nesting.values(items, np.dtype(np.uint32)).reshape(shape)
        return (_picked(ids, _TENSOR_SIDE)[None, ..., None] * _COLOUR_STEPS >> 24).astype(np.uint8)
    shape = shape or sizes
    if items.type != pa.uint8() or len(shape) not in (2, 3, 4) or 0 in shape:
        return None
    pixels = np.atleast_3d(nesting.values(items, np.dtype(np.uint8)).reshape(shape))
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    if len(shape) > 2 and pixels.shape[1] in _PNG_COLOR_TYPES:
        pixels = pixels.transpose(0, 2, 3, 1)
    is_picture = pixels.shape[3] in _PNG_COLOR_TYPES and min(pixels.shape[1:3]) >= _MIN_SIDE
    return pixels[:: math.ceil(len(pixels) / _STRIP_FRAMES)] if is_picture else None


def _picked(pixels: Array, side: int) -> Array:
    """Shrinks a picture to at most `side` pixels a side, by leaving out rows and columns."""
    step = math.ceil(max(pixels.shape[:2]) / side)
    return pixels[::step, ::step]


def _of_pixels(pixels: Array) -> str:
    height, width, channels = pixels.shape
    # Each line of a PNG begins with its filter, and 0 is none.
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, _PNG_COLOR_TYPES[channels]),
        b"IDAT" + zlib.compress(lines.tobytes()),
        b"IEND",
    ):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return _url("image/png", png)


def _of_file(data: memoryview, budget: Budget) -> str | None:
    start = bytes(data[:16])
    kind = next((k for k, sign in _BROWSER_FORMATS.items() if re.match(sign, start, re.S)), None)
    if not kind or len(data) > _SMALL_FILE_BYTES:
        pixels = _shrunk(data, budget)
        if pixels is not None:
            return _of_pixels(pixels)
    return _url(kind, data) if kind and len(data) <= _MAX_FILE_BYTES else None


def _shrunk(data: memoryview, budget: Budget) -> Array | None:
    """The whole image made small, or None without the `images` extra, memory or a sound image."""
    try:
        from batchwire_service.media.errors import BadMediaError
        from batchwire_service.media.images.decoder import ImageDecoder
    except ImportError:
        return None
    plain = ImageDecoder(ImageSettings())
    try:
        needed = ImageDecoder(ImageSettings(resize=_FILE_SIDE)).working_bytes(data)
        with budget.claim(needed, "A thumbnail"):
            size, _ = plain.check(data)
            scale = min(1, _FILE_SIDE / max(size))
            height, width = (max(1, round(side * scale)) for side in size)
            planes = np.empty((plain.channels, height, width), np.uint8)
            ImageDecoder(ImageSettings(resize=(height, width))).decode_into(data, None, planes)
    except (BadMediaError, LimitError):
        return None
    return planes.transpose(1, 2, 0)


def _url(kind: str, data: bytes | memoryview) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
