"""The lossy copy behind `video.cache = "reencoded"`: small frames, and many key frames."""

import functools
from array import array
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import chain

import av
import numpy as np
import xxhash
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from batchwire_proto import hashing
from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.errors import DataError
from batchwire_service.media.images.geometry import Size, plan_crop
from batchwire_service.media.images.orientation import UPRIGHT
from batchwire_service.media.video import containers, scanning
from batchwire_service.media.video.indexed import IndexedVideo, Track

_GOP = 8
# Random crops of 224 are cut from frames that are 256 high, as is usual.
_CROP_MARGIN = 8 / 7
# `fastdecode` leaves out CABAC and deblocking. With these parameters, and on one thread, the
# packets depend on neither the processor nor the timing.
_X264 = {
    "crf": "18",
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": f"keyint={_GOP}:scenecut=0:bframes=0:ref=1:cpu-independent=1",
}
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


def reencoded(file: memoryview, settings: VideoSettings, tick: Callable[[], None]) -> IndexedVideo:
    """Encodes every frame of a file again, no larger than the settings' crops need."""
    with containers.video_stream(file) as stream:
        frames = scanning.scan(stream, lambda _: tick())
        track = scanning.track_of(stream, first := next(frames))
        return _encoded(chain([first], frames), track, _small_size(settings, track))


@functools.cache
def stamp() -> str:
    """Hashes the copy of a fixed clip, which also holds the encoder's version and parameters."""
    if "libx264" not in av.codecs_available:
        raise DataError(
            'video.cache = "reencoded" needs a PyAV with libx264. Install its wheel on the server '
            "with `pip install --force-reinstall --only-binary av av`."
        )
    noise = hashing.hash64(hashing.keys("video"), np.arange(96 * 24)).view(np.uint8).reshape(96, -1)
    moving = (np.ascontiguousarray(noise[:, at : at + 96]) for at in range(_GOP + 1))
    frames = (av.VideoFrame.from_ndarray(planes, "yuv420p") for planes in moving)
    video = _encoded(frames, Track("", (64, 96), (64, 96), UPRIGHT, 0, 0), (48, 64))
    return xxhash.xxh3_64_hexdigest(video.data)


def _small_size(settings: VideoSettings, track: Track) -> Size:
    """The even size at which a central crop needs no enlarging, and a random one has a margin."""
    height, width = track.upright_size
    box, _, size, _ = plan_crop(settings, (height, width), None)
    scale = max(size[0] / box.height, size[1] / box.width)
    if settings.random_resized_crop:
        scale = max(scale, _CROP_MARGIN * size[0] / height, _CROP_MARGIN * size[1] / width)
    height, width = (2 * max(1, round(side * min(1, scale) / 2)) for side in track.size)
    return height, width


def _encoded(frames: Iterable[av.VideoFrame], source: Track, size: Size) -> IndexedVideo:
    encoder, scaler = av.CodecContext.create("libx264", "w"), VideoReformatter()
    encoder.height, encoder.width = size
    encoder.pix_fmt, encoder.framerate, encoder.thread_count = "yuv420p", Fraction(25), 1
    encoder.options = dict(_X264)
    data, offsets, keys = bytearray(), array("q", [0]), list[bool]()

    def encode(frame: av.VideoFrame | None) -> None:
        for packet in encoder.encode(frame):
            data.extend(memoryview(packet))
            offsets.append(len(data))
            keys.append(packet.is_keyframe)

    for number, frame in enumerate(frames):
        # Other frames keep their matrix and range, which spares them a rounding.
        matrix = Colorspace.ITU709 if frame.format.is_rgb or frame.format.has_palette else None
        small = scaler.reformat(
            frame, size[1], size[0], "yuv420p", None, matrix, _SCALING, threads=1
        )
        if not number:
            encoder.colorspace, encoder.color_range = small.colorspace, small.color_range
        # The encoder would copy the source's frame types, and spend bits by its times.
        small.pts, small.time_base, small.pict_type = number, Fraction(1, 25), 0
        encode(small)
    encode(None)
    colors = encoder.colorspace, encoder.color_range
    track, numbers = Track("h264", source.size, size, source.orientation, *colors), range(len(keys))
    entries = np.maximum.accumulate(np.where(keys, numbers, 0))
    return IndexedVideo(track, data, np.array(offsets), np.array(keys), np.array(numbers), entries)
