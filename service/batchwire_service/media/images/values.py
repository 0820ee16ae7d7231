"""The rule by which an image's values become 8 bits, or the image is refused.

The type of the samples fixes black and white, which become 0 and 255. An image's own range plays
no part in the scale. An image is refused if its type has no white, if a value lies outside black
and white, or if the result would lack some of its bands or pages, or its whole picture.
"""

import io
import sys

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from batchwire_service.media.errors import CUT_SHORT, BadMediaError, unfit
from batchwire_service.media.images import tiff
from batchwire_service.media.images.samples import SampleType, maxval

# In other formats, further frames are an animation or another view of the first.
_PAGED_FORMATS = ("DCX", "IM", "SPIDER")
# Pillow converts these modes to no other directly, or drops their transparency with a warning.
_DETOURS = {"LAB": "RGB", "La": "LA", "P": "RGBA"}
_PCX_PALETTE_AT, _PCX_PALETTE_MARK = -769, 12
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def decode(image: ImageFile, data: memoryview, mode: str) -> NDArray[np.uint8]:
    """The pixels of an opened image, as [H, W, 1] for mode L, or else as [H, W, 4]."""
    narrow = _eight_bits(image, data)
    if narrow.mode in _DETOURS and (narrow.mode != "P" or "transparency" in narrow.info):
        narrow = narrow.convert(_DETOURS[narrow.mode])
    converted = narrow if narrow.mode == mode else narrow.convert(mode)
    packed = converted.tobytes("raw", "RGBX" if mode == "RGB" else mode)
    pixels = np.frombuffer(packed, np.uint8).reshape(converted.height, converted.width, -1)
    has_lost_alpha = mode != "RGBA" and narrow.mode in ("RGBA", "LA", "PA")
    if has_lost_alpha and _is_flat(pixels[..., :3]) and np.ptp(np.asarray(narrow.getchannel("A"))):
        raise BadMediaError(
            f"it is {image.mode} of one colour, with its whole picture in the alpha channel; "
            'set `image.mode = "RGBA"`'
        )
    return pixels


def _eight_bits(image: ImageFile, data: memoryview) -> Image.Image:
    """Loads an image, and returns it in a mode with at most 8 bits to a band."""
    samples = tiff.prepare(image, data)
    if samples.kind == "signed" or (samples.kind == "unsigned" and samples.bits > 16):
        raise unfit(f"its samples are {samples}s, which have no agreed white")
    if image.format in _PAGED_FORMATS and (pages := getattr(image, "n_frames", 1)) > 1:
        raise unfit(f"it has {pages} pages, of which only the first would be read")
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        # Pillow would clip what is above the header's maximum.
        count, kind = image.width * image.height * len(image.getbands()), f">u{samples.bits // 8}"
        if np.frombuffer(data, kind, count, image.tile[0].offset).max() > maxval(image):
            raise unfit(f"it has values above its header's maximum of {maxval(image)}")
    if image.format == "PCX" and image.mode == "L" and data[_PCX_PALETTE_AT] != _PCX_PALETTE_MARK:
        # Without the palette at the file's end, Pillow takes the indices for grays.
        raise BadMediaError(CUT_SHORT)
    image.load()
    if image.mode[0] in "IF":
        return _scaled(image, samples)
    if samples.bits > 8:
        _refuse_blackened(image, data, samples)
    return image


def _scaled(image: Image.Image, samples: SampleType) -> Image.Image:
    """Scales a gray image of more than 8 bits, which Pillow would clip at 255."""
    wide, white = np.asarray(image), 1 if samples.kind == "float" else samples.white
    least, most = float(wide.min()), float(wide.max())
    if not np.isfinite([least, most]).all():
        raise unfit(f"its {samples} samples include NaN or infinity")
    if round(255 * least / white) < 0 or round(255 * most / white) > 255:
        raise unfit(f"its {samples} samples go from {least:g} to {most:g}, outside 0 to {white}")
    if 0 < most < white / 256:
        raise _too_dark(samples)
    if samples.kind == "float":
        levels = np.rint(wide * np.float32(255)).clip(0, 255).astype(np.uint8)
    else:
        levels = ((np.multiply(wide, 255, dtype=np.int32) + white // 2) // white).astype(np.uint8)
    narrow = Image.fromarray(255 - levels if samples.is_inverted else levels)
    if (clear := image.info.get("transparency")) is not None:
        narrow.putalpha(Image.fromarray(wide != clear))
    return narrow


def _refuse_blackened(image: ImageFile, data: memoryview, samples: SampleType) -> None:
    """Refuses a wide image that Pillow itself narrowed to black, unless the file is black too.

    An image whose stored values cannot be had is refused either way.
    """
    colours = 1 if image.mode in ("L", "LA") else 3
    # Pillow keeps a PNG's or TIFF's high bytes, and rounds in other formats.
    black = 0 if image.format in ("PNG", "TIFF") else 1
    if max(np.reshape(image.getextrema(), (-1, 2))[:colours, 1]) > black:
        return
    again = type(image)(io.BytesIO(data))
    if image.format in ("PNG", "TIFF") and not tiff.is_planar(image):
        is_black = not _low_bytes(again).any()
    else:
        is_black = image.format == "PPM" and not bytes(data[again.tile[0].offset :]).strip(b"\0")
    if not is_black:
        raise _too_dark(samples)


def _low_bytes(image: ImageFile) -> NDArray[np.uint8]:
    """The low bytes of a 16-bit image's colours, got by decoding it in the other byte order."""
    first = image.tile[0].args
    if first == "LA;16B":
        # Pillow has no other order for gray with alpha, but its four bytes can be read as RGBA.
        image.tile = [image.tile[0]._replace(args="RGBA")]
        return np.asarray(image)[..., 1]
    rawmode = first if isinstance(first, str) else (first or ())[0]
    other = rawmode[:-1] + _OTHER_BYTE[rawmode[-1]]
    image.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in image.tile
    ]
    return np.asarray(image)[..., :3]


def _too_dark(samples: SampleType) -> BadMediaError:
    return unfit(f"its {samples} samples are all below 1/256 of white, and would turn black")


def _is_flat(pixels: NDArray[np.uint8]) -> bool:
    """Whether all pixels are alike. One row settles that for most images."""
    first = pixels[0, 0]
    return bool((pixels[len(pixels) // 2] == first).all() and (pixels == first).all())
