"""Every accepted format, through Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from batchwire_service.media.images.errors import CUT_SHORT, DAMAGED, BadImageError
from batchwire_service.media.images.orientation import UPRIGHT, Orientation, read_orientation

# Not Image.open: it tries every plugin, of which EPS runs Ghostscript, and it applies a
# process-wide size limit in place of `max_pixels`.
_READERS: dict[tuple[bytes, ...], type[ImageFile]] = {
    (b"\xff\xd8",): JpegImageFile,
    (b"\x89PNG",): PngImageFile,
    (b"RIFF",): WebPImageFile,
    (b"BM",): BmpImageFile,
    (b"GIF8",): GifImageFile,
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): TiffImageFile,
    (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"): PpmImageFile,
}


def open_image(data: memoryview) -> ImageFile:
    """Reads the header only."""
    start = bytes(data[:4])
    if not start:
        raise BadImageError("it is empty")
    for signatures, reader in _READERS.items():
        if start.startswith(signatures):
            with _translated_errors():
                return reader(io.BytesIO(data))
    raise BadImageError("it is not a JPEG, PNG, WebP, BMP, GIF, TIFF or PPM image")


def load(image: ImageFile, mode: str) -> tuple[NDArray[np.uint8], Orientation]:
    """The first frame as [H, W, 1] for mode L, or else [H, W, 4]."""
    with _translated_errors():
        image.load()
        # Pillow turns a TIFF as it loads it, and a PNG may hold its EXIF after the pixels.
        exif = None if image.format == "TIFF" else image.info.get("exif")
        converted = _converted(image, mode)
        packed = converted.tobytes("raw", "RGBX" if mode == "RGB" else mode)
    pixels = np.frombuffer(packed, np.uint8).reshape(converted.height, converted.width, -1)
    return pixels, read_orientation(exif) if isinstance(exif, bytes) else UPRIGHT


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit gray at 255.
        wide = np.asarray(image).astype(np.int32).clip(0, 65_535)
        image = Image.fromarray(((wide + 128) // 257).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise BadImageError("it is too large for its format, whatever `max_pixels` is") from error
    except Exception as error:  # Pillow's parsers raise many unrelated types.
        raise BadImageError(CUT_SHORT if "truncated" in str(error).lower() else DAMAGED) from error
