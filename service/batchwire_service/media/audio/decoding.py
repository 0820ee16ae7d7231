"""Encoded clips to float32 samples, as one `audio` setting asks.

A clip is mixed down, resampled and cropped a block at a time, so only the result is ever whole in
memory. A crop holds the samples that the whole clip would have in its place.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import numpy as np
import soxr

from batchwire_service.config.audio import AudioSettings
from batchwire_service.core.sizes import human
from batchwire_service.media.audio.clip import BLOCK_SAMPLES, Clip, Samples
from batchwire_service.media.audio.shapes import ClipShape
from batchwire_service.media.errors import BadMediaError

# The resampler's filter reaches less far than this, in frames at the lower of its two rates.
_FILTER_FRAMES = 512
# The resampler's buffers grow with the ratio. Only a damaged header asks for more than this.
_MAX_RATIO = 500
# An average of channels that peaks below this share of their own peak has lost their sound.
_CANCELLED = 0.001
# About so many frames of each block are looked at to tell.
_PROBED_FRAMES = 256


class AudioDecoder:
    """Decodes clips as one `audio` setting asks. Any number of threads may share one."""

    def __init__(self, settings: AudioSettings, max_bytes: int) -> None:
        self.settings, self._max_bytes = settings, max_bytes

    def open(self, data: memoryview) -> closing[Clip]:
        return closing(Clip(data))

    def check(self, data: memoryview, tick: Callable[[], None]) -> ClipShape:
        """Decodes the whole clip, since a crop may come from any part, and returns its shape."""
        with closing(Clip(data, tick)) as clip:
            # What is too large is refused before it is decoded.
            is_mixed = self.shape(clip).channels != clip.channels
            blocks = clip.blocks()
            if is_mixed:
                _refuse_cancelling(blocks)
            for _ in blocks:
                pass
            return self.shape(clip)

    def length(self, data: memoryview) -> int:
        """The frames that are served, going by the header, or 0 for a clip that will fail."""
        try:
            with self.open(data) as clip:
                return self.shape(clip).frames
        except BadMediaError:
            return 0

    def shape(self, clip: Clip) -> ClipShape:
        """The shape with which a clip is served. Raises if it would be too large."""
        settings = self.settings
        rate = settings.sample_rate or clip.rate
        if max(rate, clip.rate) > _MAX_RATIO * min(rate, clip.rate):
            raise BadMediaError(f"its rate of {clip.rate:,} Hz is too far from {rate:,} Hz")
        frames = _frames_at(rate, clip)
        if settings.max_seconds:
            frames = min(frames, max(1, round(settings.max_seconds * rate)))
        shape = ClipShape(rate, 1 if settings.mono else clip.channels, frames)
        if shape.nbytes > self._max_bytes:
            raise BadMediaError(
                f"it decodes to {human(shape.nbytes)}, more than `max_row_size` "
                f"({human(self._max_bytes)}); `audio.max_seconds` would crop it"
            )
        return shape

    def decode(self, clip: Clip, seed: int | None) -> Samples:
        """The served samples, as [frames, channels]. A seed of None crops from the beginning."""
        estimate = clip.frames
        samples = self._decode(clip, seed)
        if clip.frames == estimate:
            return samples
        del samples
        return self._decode(clip, seed)

    def _decode(self, clip: Clip, seed: int | None) -> Samples:
        rate, channels, frames = self.shape(clip)
        spare = _frames_at(rate, clip) - frames
        start = 0 if seed is None else seed * (spare + 1) >> 64
        if rate == clip.rate:
            blocks = _mixed(clip.blocks(start), channels)
        else:
            blocks = _resampled(clip, start, rate, channels)
        samples, filled = np.empty((frames, channels), np.float32), 0
        for block in blocks:
            count = min(len(block), frames - filled)
            samples[filled : filled + count] = block[:count]
            filled += count
            # A clip that is served whole is read to its end, where damage may show.
            if filled == frames and spare:
                break
        return samples


def _frames_at(rate: int, clip: Clip) -> int:
    """The whole clip's length at this rate, to the nearest frame."""
    return max(1, (2 * clip.frames * rate + clip.rate) // (2 * clip.rate))


def _refuse_cancelling(blocks: Iterator[Samples]) -> None:
    """Refuses channels whose average is silence. Reads blocks only until the average is heard."""
    loudest = loudest_mixed = 0.0
    for block in blocks:
        some = block[:: len(block) // _PROBED_FRAMES + 1]
        loudest_mixed = max(loudest_mixed, np.abs(next(_mixed([some], 1))).max())
        if loudest_mixed >= _CANCELLED:
            return
        loudest = max(loudest, np.abs(some).max())
    if loudest_mixed < _CANCELLED * loudest:
        raise BadMediaError(
            "its channels cancel each other when they are averaged; set `audio.mono = false`, "
            "or keep one, as with `sox FILE clip.wav remix 1`"
        )


def _mixed(blocks: Iterable[Samples], channels: int) -> Iterator[Samples]:
    """The blocks with their channels averaged, unless they have `channels` already."""
    for block in blocks:
        if (stored := block.shape[1]) == channels:
            yield block
        else:
            # NumPy's own mean is many times slower along so short an axis.
            yield sum(block.T[1:], block.T[0])[:, None] / np.float32(stored)


def _resampled(clip: Clip, start: int, rate: int, channels: int) -> Iterator[Samples]:
    """The frames at `rate` from `start` on, and a few more than the clip has.

    Reading begins early enough to fill the filter, at an instant on which both rates have a frame.
    """
    instants = math.gcd(rate, clip.rate)
    reach = _FILTER_FRAMES * -(-rate // clip.rate)
    instant = max(0, start - reach) // (rate // instants)
    unwanted = start - instant * (rate // instants)
    most = BLOCK_SAMPLES * min(rate, clip.rate) // rate
    resampler = soxr.ResampleStream(clip.rate, rate, channels)

    def converted() -> Iterator[Samples]:
        for block in _mixed(clip.blocks(instant * (clip.rate // instants), most), channels):
            yield resampler.resample_chunk(block)
        # However the resampler rounds the length, this silence makes it enough.
        silence = np.zeros((2 * -(-clip.rate // rate), channels), np.float32)
        yield resampler.resample_chunk(silence, last=True)

    for block in converted():
        yield block[unwanted:]
        unwanted = max(0, unwanted - len(block))
