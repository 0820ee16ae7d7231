"""Which part of an image becomes the output. Pure arithmetic; every size is (height, width)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from batchwire_service.config.dataset import GeometrySettings
from batchwire_service.media.errors import BadMediaError

Size = tuple[int, int]

_MASK = 2**64 - 1
_CROP_ATTEMPTS = 10  # As in torchvision.


class Box(NamedTuple):
    """A rectangle in an image, in pixels."""

    top: float
    left: float
    bottom: float
    right: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def width(self) -> float:
        return self.right - self.left

    def within(self, other: "Box") -> "Box":
        """The same rectangle, measured from the corner of another."""
        top, left, _, _ = other
        return Box(self.top - top, self.left - left, self.bottom - top, self.right - left)


class Crop(NamedTuple):
    """The part of an image that becomes the output.

    `box` is resampled to `size`, by a filter that sees nothing outside `window`.
    """

    box: Box
    window: Box
    size: Size
    flip: bool = False


def plan_crop(settings: GeometrySettings, image: Size, seed: int | None) -> Crop:
    """The crop of an upright image. A seed of None leaves the random steps out."""
    if seed is None:
        return _centre_crop(settings, image)
    draws = _uniform(seed)
    # Drawn even if unused, so that setting `flip` does not move the crops.
    flip = next(draws) < 0.5 and settings.flip
    if settings.random_resized_crop is None:
        return _centre_crop(settings, image)._replace(flip=flip)
    box = _random_box(settings, image, draws)
    return Crop(box, box, _pair(settings.random_resized_crop), flip)


def output_size(settings: GeometrySettings, image: Size) -> Size:
    return _pair(settings.center_crop or settings.random_resized_crop or settings.resize or image)


def _pair(size: int | Size) -> Size:
    return (size, size) if isinstance(size, int) else size


def _uniform(state: int) -> Iterator[float]:
    """Random numbers in [0, 1), from SplitMix64."""
    while True:
        state = (state + 0x9E3779B97F4A7C15) & _MASK
        mixed = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
        yield ((mixed ^ (mixed >> 31)) >> 11) / 2**53


def _random_box(settings: GeometrySettings, image: Size, draws: Iterator[float]) -> Box:
    """Draws a part of the image, with the distribution of torchvision's RandomResizedCrop."""
    height, width = image
    (least, most), (narrowest, widest) = settings.scale, settings.ratio
    for _ in range(_CROP_ATTEMPTS):
        area = height * width * (least + (most - least) * next(draws))
        ratio = narrowest * (widest / narrowest) ** next(draws)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(next(draws) * (height - rows + 1))
            left = int(next(draws) * (width - columns + 1))
            return Box(top, left, top + rows, left + columns)
    rows = max(1, round(min(height, width / narrowest)))
    columns = max(1, round(min(width, height * widest)))
    top, left = (height - rows) // 2, (width - columns) // 2
    return Box(top, left, top + rows, left + columns)


def _centre_crop(settings: GeometrySettings, image: Size) -> Crop:
    size = output_size(settings, image)
    resized = _resized(settings, image, size)
    top, left = round((resized[0] - size[0]) / 2), round((resized[1] - size[1]) / 2)
    height, width = image
    box = Box(
        top * height / resized[0],
        left * width / resized[1],
        (top + size[0]) * height / resized[0],
        (left + size[1]) * width / resized[1],
    )
    # Resizing comes before this crop, so the filter reaches one output pixel beyond it.
    reach = max(1, box.height / size[0], box.width / size[1]) if resized != image else 0
    window = Box(
        max(0, box.top - reach),
        max(0, box.left - reach),
        min(height, box.bottom + reach),
        min(width, box.right + reach),
    )
    return Crop(box, window, size)


def _resized(settings: GeometrySettings, image: Size, size: Size) -> Size:
    """The size of the whole image before `size` is cut from its centre."""
    resized = image
    if settings.resize is not None:
        wanted = settings.resize
        resized = _covering(image, (wanted, wanted)) if isinstance(wanted, int) else wanted
    fits = resized[0] >= size[0] and resized[1] >= size[1]
    if settings.center_crop is None and (settings.resize is None or not fits):
        return _covering(resized, size)
    if not fits:
        raise BadMediaError(
            f"it is {resized[0]} high and {resized[1]} wide"
            f"{'' if settings.resize is None else ' once resized'}, smaller than `center_crop`; "
            f"set `resize` to {max(size)} or more"
        )
    return resized


def _covering(image: Size, size: Size) -> Size:
    """The smallest size with the proportions of `image` that holds `size`."""
    height, width = image
    return max(size[0], size[1] * height // width), max(size[1], size[0] * width // height)
