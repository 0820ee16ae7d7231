"""Cutting a clip from an indexed video: which frames, and which part of them."""

import math
import re
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.budget import DECODE_WAIT_SECONDS, Budget
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images.geometry import Box, Crop, Size, plan_crop
from batchwire_service.media.images.resample import resample, write_planes
from batchwire_service.media.video.indexed import IndexedVideo, Track, samples

# Up to 16 reference frames and a few in the making, with their motion vectors, and RGB copies.
_WORKING_BYTES_A_PIXEL = 64
# The formats whose planes can be resampled as they are, and the shrinking from which that pays.
_PLANAR, _LARGE_CROP = re.compile("yuvj?4[0-4]{2}p"), 4


def frame_numbers(settings: VideoSettings, length: int, seed: int | None) -> range:
    """The frames of a clip from a video of `length`. A seed of None gives the central clip."""
    span = (settings.frames - 1) * settings.stride + 1
    room = max(0, length - span)
    start = room // 2 if seed is None else seed * (room + 1) >> 64
    return range(start, min(start + span, length), settings.stride)


def crop_of(settings: VideoSettings, track: Track, seed: int | None) -> Crop:
    """The crop that all frames of a clip share, in the stored pixels of the source."""
    crop = plan_crop(settings, track.upright_size, seed)
    return track.orientation.stored_crop(crop, track.upright_size)


class ClipCutter(NamedTuple):
    """Decodes clips from cached videos, within the memory budget."""

    settings: VideoSettings
    budget: Budget

    def decode_into(
        self, cached: memoryview | None, seed: int | None, out: NDArray[np.uint8]
    ) -> int:
        """Writes a clip to the start of `out`, which is [T, 3, H, W], and counts its frames."""
        if cached is None:
            raise BadMediaError("it is null")
        video, converter = IndexedVideo.of(cached), VideoReformatter()
        numbers, track = frame_numbers(self.settings, len(video.packets), seed), video.track
        crop = crop_of(self.settings, track, seed)
        working = _WORKING_BYTES_A_PIXEL * math.prod(track.coded_size)
        with self.budget.claim(working, "Decoding a video", DECODE_WAIT_SECONDS):
            for planes, frame in zip(out, video.frames(numbers), strict=False):
                _write(frame, track, crop, converter, planes)
        return len(numbers)


def _write(
    frame: av.VideoFrame,
    track: Track,
    crop: Crop,
    converter: VideoReformatter,
    out: NDArray[np.uint8],
) -> None:
    """Writes a frame's crop to [3, H, W]. A large one is shrunk before it becomes RGB."""
    own = _scaled(crop, track.size, (frame.height, frame.width))
    is_large = own.box.height * own.box.width > _LARGE_CROP * math.prod(crop.size)
    if not (is_large and _PLANAR.fullmatch(frame.format.name)):
        pixels = converter.reformat(frame, format="rgba", threads=1).to_ndarray().view(np.uint8)
        write_planes(track.orientation.upright(resample(pixels, own, 1, False), crop.flip), out)
        return
    small = av.VideoFrame(crop.size[1], crop.size[0], "yuv444p")
    small.colorspace, small.color_range = frame.colorspace, frame.color_range
    for source, target in zip(frame.planes, small.planes, strict=True):
        own = _scaled(crop, track.size, (source.height, source.width))
        samples(target)[:] = resample(samples(source), own, 1, False)
    green, blue, red = converter.reformat(small, format="gbrp", threads=1).planes
    for channel, plane in zip(out, (red, green, blue), strict=True):
        channel[:] = track.orientation.upright(samples(plane), crop.flip)[..., 0]


def _scaled(crop: Crop, planned: Size, real: Size) -> Crop:
    """Moves a crop to samples of another size: a chroma plane, or a frame that was scaled."""
    if planned == real:
        return crop

    def moved(box: Box) -> Box:
        edges = zip(box, real * 2, planned * 2, strict=True)
        return Box(*(min(new, edge * new / old) for edge, new, old in edges))

    return crop._replace(box=moved(crop.box), window=moved(crop.window))
