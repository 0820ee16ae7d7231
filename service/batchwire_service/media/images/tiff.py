"""TIFF, which can hold more than Pillow reads from it: other types, further bands and pages."""

import contextlib
import io
from collections.abc import Iterator

from PIL import TiffImagePlugin as tags
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from batchwire_service.media.errors import CUT_SHORT, BadMediaError, unfit
from batchwire_service.media.images.samples import Kind, SampleType, sample_type

_KINDS: dict[int, Kind] = {2: "signed", 3: "float"}
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2
# A directory's tag that says what it is for, and its flags for a smaller copy and for a mask.
_PURPOSE, _NOT_A_PAGE = 254, 0b101
# The tag that counts the slices of a volume.
_DEPTH = 32997


def prepare(image: ImageFile, data: memoryview) -> SampleType:
    """An opened image's type. A TIFF is readied for loading, or refused if it would lose a part."""
    if not isinstance(image, TiffImageFile):
        return sample_type(image, data)
    found = image.tag_v2
    samples, bands = _sample_type(found), found.get(tags.SAMPLESPERPIXEL, 1)
    if bands > len(image.getbands()):
        raise unfit(f"it has {bands} bands, of which only {len(image.getbands())} would be read")
    if (pages := _pages(data) if image.is_animated else found.get(_DEPTH, 1)) > 1:
        raise unfit(f"it has {pages} pages, of which only the first would be read")
    if image.palette and 0 < max(found[tags.COLORMAP]) < 256:
        raise unfit("its palette's 16-bit values are all below 256, and would turn black")
    if image.use_load_libtiff and image.mode == "F":
        # libtiff gives floats in the machine's byte order, and Pillow expects the file's.
        image.tile = [tile._replace(args=("F;32NF", *(tile.args or ())[1:])) for tile in image.tile]
    if is_planar(image) and samples.bits > 8 and not image.use_load_libtiff:
        raise unfit(f"it has {samples} bands in separate planes, which Pillow misreads")
    return samples


def is_planar(image: ImageFile) -> bool:
    """Whether an image is a TIFF that stores several bands one after the other."""
    if not isinstance(image, TiffImageFile) or len(image.getbands()) == 1:
        return False
    return image.tag_v2.get(tags.PLANAR_CONFIGURATION) == _SEPARATE_PLANES


def refuse_unknown_type(data: memoryview) -> None:
    """For a file that Pillow did not open: names its type, if it is a TIFF of an unusual one."""
    found = None
    with contextlib.suppress(Exception):  # Pillow's parser raises many unrelated types.
        first = next(_directories(data))
        if tags.STRIPOFFSETS in first or tags.TILEOFFSETS in first:
            found = f"{first.get(tags.SAMPLESPERPIXEL, 1)} band(s) of {_sample_type(first)}"
    if found:
        raise unfit(f"it is a TIFF with {found}, in a form that Pillow does not read")


def _sample_type(found: ImageFileDirectory_v2) -> SampleType:
    kind = _KINDS.get(found.get(tags.SAMPLEFORMAT, (1,))[0], "unsigned")
    bits = found.get(tags.BITSPERSAMPLE, (1,))[0]
    is_inverted = found.get(tags.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return SampleType(kind, bits, 2**bits - 1, is_inverted)


def _pages(data: memoryview) -> int:
    """Counts the file's images, leaving out smaller copies and masks."""
    return sum(not each.get(_PURPOSE, 0) & _NOT_A_PAGE for each in _directories(data))


def _directories(data: memoryview) -> Iterator[ImageFileDirectory_v2]:
    """The tags of each image in turn. Pillow's `seek` fails on an image that it cannot decode."""
    file, seen = io.BytesIO(data), {0}
    directory = ImageFileDirectory_v2(file.read(16 if b"+" in bytes(data[2:4]) else 8))
    while directory.next not in seen:
        if directory.next >= len(data):
            raise BadMediaError(CUT_SHORT)
        seen.add(directory.next)
        file.seek(directory.next)
        directory.load(file)
        yield directory
