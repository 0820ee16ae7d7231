"""Every raster format that the installed Pillow decodes by itself."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile, StubImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from batchwire_service.media.errors import CUT_SHORT, DAMAGED, BadMediaError
from batchwire_service.media.images import tiff, values
from batchwire_service.media.images.orientation import UPRIGHT, Orientation, read_orientation

# EPS runs Ghostscript, IPTC may wrap an EPS, and of MPEG only the header is read. Of FITS, Pillow
# reads one plane, and ignores the header's offset and scale.
_KEPT_OUT = ("EPS", "IPTC", "MPEG", "FITS")


class _PillowFormat(NamedTuple):
    """One of Pillow's formats. `accepts` judges a file's first bytes, if it has a signature."""

    name: str
    open: Callable[[IO[bytes], str], ImageFile]
    accepts: Callable[[bytes], bool | str] | None


_COMMON = [
    _PillowFormat("PNG", PngImageFile, lambda start: start.startswith(b"\x89PNG")),
    _PillowFormat("JPEG", JpegImageFile, lambda start: start.startswith(b"\xff\xd8")),
]


def _readers() -> Iterator[_PillowFormat]:
    """The readers to try. Importing all plugins is slow, so it waits until one is needed."""
    yield from _COMMON
    yield from _other_readers()


@functools.cache
def _other_readers() -> list[_PillowFormat]:
    """Pillow's own plugins, those with no signature last.

    Other packages' plugins are left out, since only some of the server's processes may have them.
    """
    Image.init()
    readers = [
        _PillowFormat(name, reader, accepts)
        for name, (reader, accepts) in dict(Image.OPEN).items()
        if name not in (*_KEPT_OUT, *(common.name for common in _COMMON))
        and reader.__module__.startswith("PIL.")
        and StubImageFile not in getattr(reader, "__mro__", ())
    ]
    return sorted(readers, key=lambda reader: (not reader.accepts, reader.name))


def open_image(data: memoryview) -> ImageFile:
    """Reads an image's header, with the first of Pillow's readers that takes it.

    `Image.open` would apply a process-wide size limit in place of `max_pixels`.
    """
    start, file = bytes(data[:16]), io.BytesIO(data)
    if not start:
        raise BadMediaError("it is empty")
    failure = None
    for name, reader, accepts in _readers():
        # A string says that Pillow was built without the codec. The padding is for a short file.
        sign = accepts(start.ljust(16, b"\0")) if accepts else True
        if not sign or isinstance(sign, str):
            continue
        try:
            with translated_errors(name):
                file.seek(0)
                return reader(file, "")
        except BadMediaError as error:
            # Formats share signatures, and some have none, so a later reader may still succeed.
            failure = failure or (error if accepts else None)
    tiff.refuse_unknown_type(data)
    raise failure or BadMediaError(
        "it is not a raster image that the installed Pillow reads; convert it to PNG"
    )


def load(image: ImageFile, data: memoryview, mode: str) -> tuple[NDArray[np.uint8], Orientation]:
    """Decodes an opened image's first frame to [H, W, 1] for mode L, or else to [H, W, 4]."""
    with translated_errors(image.format):
        pixels = values.decode(image, data, mode)
    return pixels, _orientation(image)


def orientation_of(image: ImageFile, data: memoryview) -> Orientation:
    """How the pixels that Pillow gives for an opened image are turned. It may be decoded for it."""
    if image.format == "TIFF" or (image.format == "PNG" and b"eXIf" in bytes(data)):
        with translated_errors(image.format):
            image.load()
    return _orientation(image)


def _orientation(image: ImageFile) -> Orientation:
    # Pillow turns a TIFF as it loads it, and a PNG may hold its EXIF after the pixels.
    exif = None if image.format == "TIFF" else image.info.get("exif")
    return read_orientation(exif) if isinstance(exif, bytes) else UPRIGHT


@contextmanager
def translated_errors(name: str | None) -> Iterator[None]:
    """Turns Pillow's errors in reading the format `name` into a `BadMediaError`."""
    try:
        yield
    except (MemoryError, BadMediaError):
        raise
    except Image.DecompressionBombError as error:
        raise BadMediaError("it is too large for its format, whatever `max_pixels` is") from error
    except Exception as error:  # Pillow's parsers raise many unrelated types.
        if "truncated" in str(error).lower():
            raise BadMediaError(CUT_SHORT) from error
        raise BadMediaError(
            f"{DAMAGED}, or a kind of {name} that Pillow does not read ({error})"
        ) from error
