"""Images as `image.cache = "decoded"` keeps them: a header, and then the pixels.

A pixel takes one byte in mode "L", and otherwise four, with which the resizer is fastest. Pixels
are not rotated. The header has their orientation, so a crop is what the file would give.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from batchwire_service.config.dataset import ImageSettings
from batchwire_service.media.images.decoder import ImageDecoder
from batchwire_service.media.images.geometry import Size
from batchwire_service.media.images.orientation import Orientation

# The height, the width and the orientation. Its size keeps the pixels aligned.
_HEADER = struct.Struct("<II???x")
# Cropping holds three copies at most: the crop, the resizer's copy and its intermediate.
_COPIES = 3


class DecodedImages:
    """Turns files into cached pixels while preparing, and crops those as `ImageDecoder` would."""

    def __init__(self, settings: ImageSettings) -> None:
        self._decoder = ImageDecoder(settings)
        self._alpha = settings.mode == "RGBA"
        self._depth = 1 if settings.mode == "L" else 4
        self.channels = self._decoder.channels

    def size_of(self, file: memoryview) -> int:
        """The bytes that `from_file` will give, judged from the header."""
        return _HEADER.size + self._depth * self._decoder.pixel_count(file)

    def from_file(self, file: memoryview) -> bytes:
        pixels, orientation = self._decoder.decode_whole(file)
        return b"".join((_HEADER.pack(*pixels.shape[:2], *orientation), pixels.data))

    def upright(self, data: memoryview) -> tuple[Size, Orientation]:
        height, width, *steps = _HEADER.unpack_from(data)
        return Orientation(*steps).turned((height, width)), Orientation(*steps)

    def working_bytes(self, data: memoryview) -> int:
        return _COPIES * len(data)

    def decode_into(self, data: memoryview, seed: int | None, out: NDArray[np.uint8]) -> None:
        height, width, *steps = _HEADER.unpack_from(data)
        pixels = np.frombuffer(data, np.uint8, offset=_HEADER.size).reshape(height, width, -1)
        orientation = Orientation(*steps)
        crop = self._decoder.stored_crop((height, width), orientation, seed)
        self._decoder.render(pixels, orientation, crop, out, alpha=self._alpha)
