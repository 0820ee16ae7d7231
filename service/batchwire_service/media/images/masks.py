"""Masks: images or arrays of class ids, which get their image's geometry by nearest neighbour.

An id is never scaled, blended or looked up in a palette. A mask that would need that is refused.
"""

import math

import numpy as np
import pyarrow as pa
from PIL import ExifTags
from PIL.ImageFile import ImageFile

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images import formats, tiff
from batchwire_service.media.images.geometry import Crop, Size
from batchwire_service.media.images.orientation import UPRIGHT, Orientation
from batchwire_service.media.images.samples import SampleType, maxval

_IDS = np.iinfo(np.int32)
_REMEDY = "save the ids as a gray or palette PNG, or convert the mask in a `map`"


def read(mask: pa.Array, size: Size, turn: Orientation) -> Array:
    """The upright ids [H, W] of the only value of `mask`.

    Args:
        size: The upright size of its image.
        turn: How its image is turned upright.
    """
    if mask.null_count:
        raise BadMediaError("it is null or missing")
    if nesting.is_bytes(nesting.plain_type(mask.type)):
        values, own = _of_file(memoryview(nesting.plain(mask)[0].as_buffer()).cast("B"), size)
    else:
        values, own = _of_lists(mask), None
    ids = _ids(values)
    stored = ids.shape[0], ids.shape[1]
    if own is None and any(turn) and turn.turned(stored) == size:
        if stored == size:
            raise BadMediaError(
                "its image has an EXIF orientation and it has none, so it may have been drawn "
                "before or after the turn; save it as a PNG with the image's orientation if "
                "before, or with orientation 1 if after"
            )
        own = turn
    own = own or UPRIGHT
    if own.turned(stored) != size:
        raise _other_size(own.turned(stored), size)
    return own.upright(ids[..., None], flip=False)[..., 0]


def cut(ids: Array, crop: Crop) -> Array:
    """Crops, resizes and flips upright ids."""
    box, is_resized_first = crop.box, crop.box != crop.window
    rows = _nearest(box.top, box.height, crop.size[0], ids.shape[0], is_resized_first)
    columns = _nearest(box.left, box.width, crop.size[1], ids.shape[1], is_resized_first)
    return ids[rows].take(columns[::-1] if crop.flip else columns, axis=1)


def _nearest(start: float, length: float, count: int, side: int, is_resized_first: bool) -> Indices:
    """The pixel under the centre of each of `count` that cover a part of one side."""
    if is_resized_first:
        first, resized = round(start * count / length), round(side * count / length)
        return _nearest(0, side, resized, side, False)[first : first + count]
    # Added up as Pillow does, so that a centre between two pixels falls the same way.
    steps = np.full(count, length / count)
    steps[0] /= 2
    return int(start) + steps.cumsum().astype(np.int64)


def _of_file(data: memoryview, size: Size) -> tuple[Array, Orientation | None]:
    """The stored values of an image file, and its orientation if it states one."""
    image = formats.open_image(data)
    # This comes before decoding, so that the image's `max_pixels` holds for the mask too.
    if image.width * image.height != math.prod(size):
        raise _other_size((image.height, image.width), size)
    if _is_lossy(image, data):
        raise BadMediaError(f"it is a lossy {image.format}, which blurs ids at edges; {_REMEDY}")
    with formats.translated_errors(image.format):
        samples = tiff.prepare(image, data)
        if _is_scaled(image, samples):
            raise BadMediaError(f"Pillow would scale its {samples} samples; {_REMEDY}")
        # Pillow drops a TIFF's tag as it turns it, and a PNG's may come after the pixels.
        is_stated = image.format == "TIFF" and ExifTags.Base.Orientation in image.getexif()
        values = np.asarray(image)
        is_stated = is_stated or _states_orientation(image)
    if image.mode in ("LA", "PA", "RGBA"):
        if np.ptp(values[..., -1]):
            raise BadMediaError(f"a part of it is in its alpha channel; {_REMEDY}")
        values = values[..., :-1]
    if (samples.kind, samples.bits) in (("signed", 8), ("unsigned", 32)):
        # Pillow has no mode for these, and gives their bits under the other sign.
        values = values.view(np.int8 if samples.bits == 8 else np.uint32)
    return values, formats.orientation_of(image, data) if is_stated else None


def _states_orientation(image: ImageFile) -> bool:
    return "exif" in image.info and ExifTags.Base.Orientation in image.getexif()


def _is_scaled(image: ImageFile, samples: SampleType) -> bool:
    """Whether Pillow would fit the stored values to another range."""
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        return maxval(image) not in (0, 255, 65_535 if image.mode == "I" else 255)
    if image.format == "JPEG2000":
        return samples.bits not in (8, 16) or samples.kind == "signed"
    return samples.bits > 8 and image.mode[0] not in "IF"


def _is_lossy(image: ImageFile, data: memoryview) -> bool:
    if image.format == "WEBP":
        at = 12  # The first chunk.
        while at < len(data) and bytes(data[at : at + 4]) != b"VP8L":
            at += 8 + (int.from_bytes(data[at + 4 : at + 8], "little") + 1) // 2 * 2
        return at >= len(data)
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in str(image.info.get("compression"))


def _of_lists(mask: pa.Array) -> Array:
    """The only value of a tensor or of nested lists, as an array."""
    shape, items = list[int](), nesting.plain(mask)
    while nesting.is_list(items.type):
        lengths, inner = nesting.unnest(items)
        if not len(inner) or inner.null_count or np.ptp(lengths):
            raise BadMediaError("its lists are empty, hold nulls or differ in length")
        shape, items = [*shape, int(lengths[0])], nesting.plain(inner)
    values = nesting.values(items, nesting.dtype_of(items.type))
    values = values.reshape(getattr(mask.type, "shape", shape))
    return values[0] if values.ndim == 3 and len(values) == 1 else values


def _ids(values: Array) -> Array:
    """The one plane of whole numbers that [H, W] or [H, W, C] values hold."""
    if values.ndim == 3:
        if (values[..., 1:] != values[..., :1]).any():
            raise BadMediaError(f"its channels differ, and colours are no class ids; {_REMEDY}")
        values = values[..., 0]
    if values.dtype.kind == "b":
        values = np.minimum(values.view(np.uint8), 1)  # Pillow's true is the byte 255.
    if not np.can_cast(values.dtype, np.int32):
        is_in_range = _IDS.min <= float(values.min()) and float(values.max()) <= _IDS.max
        if not is_in_range or (values % 1).any():
            raise BadMediaError("its values are not all whole numbers that int32 holds")
    return values


def _other_size(own: Size, size: Size) -> BadMediaError:
    return BadMediaError(
        f"it is {own[1]}x{own[0]} and its image is {size[1]}x{size[0]}; give them one size"
    )
