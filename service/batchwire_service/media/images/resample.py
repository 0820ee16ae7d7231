"""Antialiased bilinear resampling of [H, W, 1 or 4] pixels, and the move to channels first."""

import functools
import math
import threading

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchwire_service.media.images.geometry import Box, Crop, Size

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for some platforms. Pillow has the same filter.
    HAS_SIMD = False
else:
    HAS_SIMD = True

# A resizer keeps its largest intermediate, which no budget counts, so larger images get a new one.
_REUSE_PIXELS = 2**19
_thread = threading.local()


class _Resizer:
    """The SIMD resizer with its options and output, which are slow to make for each image."""

    def __init__(self) -> None:
        self._resizer = simd.Resizer()
        self._options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))
        self._output = functools.lru_cache(1)(simd.ImageData)

    def resize(self, window: NDArray[np.uint8], box: Box, size: Size, alpha: bool) -> bytes:
        height, width, depth = window.shape
        kind = simd.PixelType.U8 if depth == 1 else simd.PixelType.U8x4
        self._options.use_alpha = alpha
        self._options.crop_box = simd.CropBox(box.left, box.top, box.width, box.height)
        source = simd.ImageData(width, height, kind, window.tobytes())
        self._resizer.resize(source, output := self._output(size[1], size[0], kind), self._options)
        return bytes(output.get_buffer())


def resample(pixels: NDArray[np.uint8], crop: Crop, shrink: int, alpha: bool) -> NDArray[np.uint8]:
    """Crops and resizes `pixels`, which are `shrink` times smaller than `crop` assumes."""
    top, left = int(crop.window.top / shrink), int(crop.window.left / shrink)
    bottom, right = math.ceil(crop.window.bottom / shrink), math.ceil(crop.window.right / shrink)
    window = pixels[top:bottom, left:right]
    box = Box(*(edge / shrink - by for edge, by in zip(crop.box, (top, left) * 2, strict=True)))
    if window.shape[:2] == crop.size == (box.height, box.width):
        return window
    resized = (_with_simd if HAS_SIMD else _with_pillow)(window, box, crop.size, alpha)
    return np.frombuffer(resized, np.uint8).reshape(*crop.size, -1)


def _with_simd(window: NDArray[np.uint8], box: Box, size: Size, alpha: bool) -> bytes:
    if max(math.prod(window.shape[:2]), math.prod(size)) > _REUSE_PIXELS:
        return _Resizer().resize(window, box, size, alpha)
    if not hasattr(_thread, "resizer"):
        _thread.resizer = _Resizer()
    resizer: _Resizer = _thread.resizer
    return resizer.resize(window, box, size, alpha)


def _with_pillow(window: NDArray[np.uint8], box: Box, size: Size, alpha: bool) -> bytes:
    height, width, depth = window.shape
    mode = "L" if depth == 1 else "RGBA" if alpha else "RGBX"
    image = Image.frombuffer(mode, (width, height), window.tobytes(), "raw", mode, 0, 1)
    corners = (box.left, box.top, box.right, box.bottom)
    return image.resize((size[1], size[0]), Image.Resampling.BILINEAR, corners).tobytes()


def write_planes(pixels: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    """Copies the first channels of [H, W, 1 or 4] pixels, of any strides, to [C, H, W]."""
    if pixels.shape[2] == 1:
        out[0] = pixels[..., 0]
        return
    # NumPy vectorises narrowing a word to its low byte, but not copying every fourth byte.
    words = np.ascontiguousarray(pixels.view("<u4")[..., 0])
    np.copyto(out[0], words, casting="unsafe")
    for channel in range(1, len(out)):
        np.right_shift(words, 8 * channel, out=out[channel], casting="unsafe")
