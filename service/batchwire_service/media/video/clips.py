"""Cutting a clip from an indexed video: which frames, and which part of them."""

import math
from typing import NamedTuple

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.budget import Budget
from batchwire_service.media.images.errors import BadImageError
from batchwire_service.media.images.geometry import Box, Crop, Size, plan_crop
from batchwire_service.media.images.resample import resample, write_planes
from batchwire_service.media.video.errors import BadVideoError
from batchwire_service.media.video.indexed import IndexedVideo, Track

# Up to 16 reference frames and a few in the making, with their motion vectors, and RGB copies.
_WORKING_BYTES_A_PIXEL = 64
# Other decodes end by themselves, so their memory is worth waiting for.
_WAIT_SECONDS = 30


def frame_numbers(settings: VideoSettings, length: int, seed: int | None) -> range:
    """The frames of a clip from a video of `length`. A seed of None gives the central clip."""
    span = (settings.frames - 1) * settings.stride + 1
    room = max(0, length - span)
    start = room // 2 if seed is None else seed * (room + 1) >> 64
    return range(start, min(start + span, length), settings.stride)


def crop_of(settings: VideoSettings, track: Track, seed: int | None) -> Crop:
    """The crop that all frames of a clip share, in the stored pixels of the source."""
    try:
        crop = plan_crop(settings, track.upright_size, seed)
    except BadImageError as error:
        raise BadVideoError(str(error)) from error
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
            raise BadVideoError("it is null")
        video, converter = IndexedVideo.of(cached), VideoReformatter()
        numbers, track = frame_numbers(self.settings, len(video.packets), seed), video.track
        crop = crop_of(self.settings, track, seed)
        working = _WORKING_BYTES_A_PIXEL * math.prod(track.coded_size)
        with self.budget.claim(working, "Decoding a video", _WAIT_SECONDS):
            for planes, frame in zip(out, video.frames(numbers), strict=False):
                pixels = converter.reformat(frame, format="rgba", threads=1).to_ndarray()
                own = _scaled(crop, track.size, (frame.height, frame.width))
                small = resample(pixels.view(np.uint8), own, 1, False)
                write_planes(track.orientation.upright(small, crop.flip), planes)
        return len(numbers)


def _scaled(crop: Crop, planned: Size, real: Size) -> Crop:
    """Moves a crop to a frame of another size: a re-encoded one, or one after a change of size."""
    if planned == real:
        return crop

    def moved(box: Box) -> Box:
        edges = zip(box, real * 2, planned * 2, strict=True)
        return Box(*(min(new, edge * new / old) for edge, new, old in edges))

    return crop._replace(box=moved(crop.box), window=moved(crop.window))
