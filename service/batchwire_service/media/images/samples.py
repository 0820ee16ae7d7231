"""`SampleType`: the kind of number that a file stores for each band of a pixel.

Pillow's mode does not tell it. Mode "I" stands for several types, and 16-bit colour is "RGB".
"""

import re
from typing import Literal, NamedTuple

from PIL.ImageFile import ImageFile

from batchwire_service.media.errors import unfit

Kind = Literal["unsigned", "signed", "float"]

_PNG_BITS_AT, _SGI_BYTES_AT = 24, 3
_JPEG_2000_PRECISION = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)


class SampleType(NamedTuple):
    """A type of sample.

    Attributes:
        white: The value of white once Pillow has decoded a wide gray image.
        is_inverted: 0 is white in such an image, and `white` is black.
    """

    kind: Kind = "unsigned"
    bits: int = 8
    white: int = 65_535
    is_inverted: bool = False

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.kind}{'' if self.kind == 'float' else ' integer'}"


def sample_type(image: ImageFile, data: memoryview) -> SampleType:
    """The type of an image that is not a TIFF, and whose pixels are not loaded yet."""
    if image.mode == "F":
        return SampleType("float", 32)
    if image.format == "PPM":
        return SampleType(bits=16 if image.mode == "I" or maxval(image) > 255 else 8)
    if image.format == "JPEG2000" and (found := _JPEG_2000_PRECISION.search(data)):
        is_signed, bits = divmod(found[1][0], 128)
        samples = SampleType("signed" if is_signed else "unsigned", bits + 1)
        if samples.bits != 8 and image.mode != "I;16":
            raise unfit(f"it is a JPEG 2000 of {samples}s, whose white Pillow does not keep")
        return samples
    if image.mode == "I":
        return SampleType("signed", 32)
    if image.mode.startswith("I;16"):
        return SampleType(bits=16)
    if image.format == "PNG":
        return SampleType(bits=16 if data[_PNG_BITS_AT] == 16 else 8)
    return SampleType(bits=8 * data[_SGI_BYTES_AT] if image.format == "SGI" else 8)


def maxval(image: ImageFile) -> int:
    """The value of white that a PPM's header gives, if Pillow scales by it. Otherwise 0."""
    arguments = image.tile[0].args
    return int(arguments[1]) if isinstance(arguments, tuple) else 0
