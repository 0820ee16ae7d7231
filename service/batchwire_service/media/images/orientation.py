"""EXIF orientation. The crop is turned to fit the stored image, so only the output is rotated."""

import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from batchwire_service.media.images.geometry import Box, Crop, Size

# No value in an EXIF block can be longer than the JPEG segment that holds it.
_MAX_VALUE_BYTES = 2**16


class Orientation(NamedTuple):
    """The steps, in order, that make a stored image upright."""

    transpose: bool = False
    reverse_rows: bool = False
    reverse_columns: bool = False

    def turned(self, size: Size) -> Size:
        """The upright size of a stored one, or the reverse."""
        return (size[1], size[0]) if self.transpose else size

    def stored_crop(self, crop: Crop, upright: Size) -> Crop:
        """Where a crop of the upright image lies in the stored pixels."""
        if not any(self):
            return crop
        box, window = self._stored_box(crop.box, upright), self._stored_box(crop.window, upright)
        return Crop(box, window, self.turned(crop.size), crop.flip)

    def upright(self, pixels: NDArray[np.uint8], flip: bool) -> NDArray[np.uint8]:
        """A view of stored [H, W, C] pixels, upright and then mirrored if `flip`."""
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        rows, columns = -1 if self.reverse_rows else 1, -1 if self.reverse_columns != flip else 1
        return pixels[::rows, ::columns]

    def _stored_box(self, box: Box, upright: Size) -> Box:
        top, left, bottom, right = box
        if self.reverse_rows:
            top, bottom = upright[0] - bottom, upright[0] - top
        if self.reverse_columns:
            left, right = upright[1] - right, upright[1] - left
        return Box(left, top, right, bottom) if self.transpose else Box(top, left, bottom, right)


UPRIGHT = Orientation()
_BY_VALUE = {
    2: Orientation(reverse_columns=True),
    3: Orientation(reverse_rows=True, reverse_columns=True),
    4: Orientation(reverse_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, reverse_columns=True),
    7: Orientation(transpose=True, reverse_rows=True, reverse_columns=True),
    8: Orientation(transpose=True, reverse_rows=True),
}


class _ZeroPadded(io.BytesIO):
    """A file with zeros past its end, so that Pillow reads on after a tag that points there."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size).ljust(size if size and size <= _MAX_VALUE_BYTES else 0, b"\0")


def read_orientation(exif: bytes) -> Orientation:
    """The orientation in an EXIF block. Damaged EXIF is common, and counts as upright."""
    tags = Image.Exif()
    try:
        tags.load_from_fp(_ZeroPadded(exif.removeprefix(b"Exif\0\0")))
        return _BY_VALUE.get(tags.get(ExifTags.Base.Orientation, 1), UPRIGHT)
    except Exception:  # Pillow's parser raises many unrelated types.
        return UPRIGHT
