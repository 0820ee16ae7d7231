"""Encoded images to uint8 [C, H, W], as one `image` setting asks.

`geometry` plans a cut from the image's size and the seed, `jpeg` or `formats` decodes, and
`resample` crops and resizes in one pass. Rotation and flip are strides of the final copy.
"""

import contextlib
import math

import numpy as np
from numpy.typing import NDArray
from PIL.ImageFile import ImageFile

from batchwire_service.config.dataset import ImageSettings
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images import formats, jpeg, tiles
from batchwire_service.media.images.geometry import Crop, Size, output_size, plan_crop
from batchwire_service.media.images.orientation import Orientation
from batchwire_service.media.images.resample import resample, write_planes

# Bytes for each pixel. The pixels and the resizer's two copies take four each; a progressive
# JPEG also keeps its coefficients, and Pillow a converted image and a packed one.
_JPEG_BYTES, _PROGRESSIVE_BYTES, _PILLOW_BYTES = 12, 14, 20
_OUTPUT_BYTES = 12


class ImageDecoder:
    """Decodes images as one `image` setting asks. Any number of threads may share one."""

    def __init__(self, settings: ImageSettings, *, checked: bool = True) -> None:
        """With `checked`, every image to be decoded has passed `check`, which allows shortcuts."""
        self._checked = checked
        self._settings = settings
        self.channels = len(settings.mode)

    def check(self, data: memoryview) -> tuple[Size, int]:
        """Proves that the whole image decodes. Returns the output's size, and `working_bytes`."""
        data = data.cast("B")
        header = self._jpeg_header(data)
        if header and jpeg.is_sound(data):
            stored, orientation = header.size, header.orientation
        else:
            pixels, orientation = formats.load(self._open(data), data, self._settings.mode)
            stored = _size(pixels)
        size = plan_crop(self._settings, orientation.turned(stored), None).size
        return size, self._working_bytes(data, header, stored)

    def pixel_count(self, data: memoryview) -> int:
        """How many pixels the image has, judged from the header."""
        data = data.cast("B")
        header = self._jpeg_header(data)
        return math.prod(header.size if header else self._open(data).size)

    def upright(self, data: memoryview) -> tuple[Size, Orientation]:
        """The size that crops are planned on, and how the image is turned to that."""
        data = data.cast("B")
        if header := tiles.grid_of(data) or self._jpeg_header(data):
            return header.orientation.turned(header.size), header.orientation
        orientation = formats.orientation_of(image := self._open(data), data)
        return orientation.turned((image.height, image.width)), orientation

    def working_bytes(self, data: memoryview) -> int:
        """About how much memory decoding takes, judged from the header."""
        data = data.cast("B")
        header = self._jpeg_header(data)
        stored = header.size if header else self._open(data).size[::-1]
        return self._working_bytes(data, header, stored)

    def decode_into(self, data: memoryview, seed: int | None, out: NDArray[np.uint8]) -> None:
        """Fills `out`, which is [C, H, W]. A seed of None leaves the random steps out."""
        data = data.cast("B")  # Arrow's buffers are signed.
        mode, decoded = self._settings.mode, None
        if self._checked and (grid := tiles.grid_of(data)):
            self._from_tiles(data, grid, seed, out)
            return
        if header := self._jpeg_header(data):
            orientation = header.orientation
            crop = self.stored_crop(header.size, orientation, seed)
            decoded = jpeg.decode(data, header, crop, gray=mode == "L", checked=self._checked)
            if not decoded and not self._checked:
                jpeg.is_sound(data)
        if decoded:
            pixels, shrink = decoded
        else:
            pixels, orientation = formats.load(self._open(data), data, mode)
            crop, shrink = self.stored_crop(_size(pixels), orientation, seed), 1
        self.render(pixels, orientation, crop, out, shrink, alpha=mode == "RGBA" and not decoded)

    def _from_tiles(
        self, data: memoryview, grid: tiles.TileGrid, seed: int | None, out: NDArray[np.uint8]
    ) -> None:
        crop = self.stored_crop(grid.size, grid.orientation, seed)
        wanted, shrink = jpeg.reach(grid.size, crop)
        file, found = tiles.cut(data, grid, wanted)
        size, gray = (found.height, found.width), self._settings.mode == "L"
        pixels = jpeg.pixels_of(file, size, shrink, gray=gray, strict=True)
        crop = Crop(crop.box.within(found), crop.window.within(found), crop.size, crop.flip)
        self.render(pixels, grid.orientation, crop, out, shrink, alpha=False)

    def decode_whole(self, data: memoryview) -> tuple[NDArray[np.uint8], Orientation]:
        """Decodes a checked image to [H, W, 1 or 4], with no crop, resizing or rotation."""
        data, mode = data.cast("B"), self._settings.mode
        if header := self._jpeg_header(data):
            with contextlib.suppress(ValueError):
                pixels = jpeg.pixels_of(data, header.size, 1, gray=mode == "L", strict=True)
                return pixels, header.orientation
        return formats.load(self._open(data), data, mode)

    def render(
        self,
        pixels: NDArray[np.uint8],
        orientation: Orientation,
        crop: Crop,
        out: NDArray[np.uint8],
        shrink: int = 1,
        *,
        alpha: bool,
    ) -> None:
        """Crops, resizes and turns `pixels` into `out`. `shrink` is as in `resample`."""
        shape = (self.channels, *orientation.turned(crop.size))
        if out.shape != shape:
            raise BadMediaError(f"it decodes to shape {shape}, not {out.shape}")
        write_planes(orientation.upright(resample(pixels, crop, shrink, alpha), crop.flip), out)

    def stored_crop(self, stored: Size, orientation: Orientation, seed: int | None) -> Crop:
        """Plans a crop of the upright image, and gives its place in the stored pixels."""
        upright = orientation.turned(stored)
        return orientation.stored_crop(plan_crop(self._settings, upright, seed), upright)

    def _working_bytes(self, data: memoryview, header: jpeg.JpegHeader | None, stored: Size) -> int:
        each = _PILLOW_BYTES
        if header:
            each = _PROGRESSIVE_BYTES if header.progressive else _JPEG_BYTES
        output = output_size(self._settings, stored)
        return len(data) + each * math.prod(stored) + _OUTPUT_BYTES * math.prod(output)

    def _jpeg_header(self, data: memoryview) -> jpeg.JpegHeader | None:
        header = jpeg.read_header(data)
        if header:
            self._refuse_oversized(*header.size)
        return header

    def _open(self, data: memoryview) -> ImageFile:
        image = formats.open_image(data)
        self._refuse_oversized(image.height, image.width)
        return image

    def _refuse_oversized(self, height: int, width: int) -> None:
        if height * width > self._settings.max_pixels:
            raise BadMediaError(
                f"it has {height * width:,} pixels, "
                f"more than `max_pixels` ({self._settings.max_pixels:,})"
            )


def _size(pixels: NDArray[np.uint8]) -> Size:
    return pixels.shape[0], pixels.shape[1]
