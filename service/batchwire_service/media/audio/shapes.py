"""The sizes of decoded clips. A *frame* is one sample of each channel."""

from typing import NamedTuple

# The blocks and the resampler's buffers, for each channel that is served.
_SCRATCH_BYTES = 2 * 2**20


class ClipShape(NamedTuple):
    """The rate, channels and length with which one clip is served."""

    rate: int
    channels: int
    frames: int

    @property
    def nbytes(self) -> int:
        return 4 * self.channels * self.frames

    @property
    def working_bytes(self) -> int:
        """About how much memory decoding takes."""
        return self.nbytes + _SCRATCH_BYTES * self.channels


class ClipStats(NamedTuple):
    """The rate, channels and lengths of a dataset's served clips, cached as a JSON list.

    Attributes:
        clips: How many clips have been measured. In stream mode, none has.
        frames: The frames of all those clips together.
        longest: The frames of the longest clip.
    """

    rate: int = 0
    channels: int = 1
    clips: int = 0
    frames: int = 0
    longest: int = 0

    def including(self, more: "ClipStats") -> "ClipStats":
        clips, frames = self.clips + more.clips, self.frames + more.frames
        return ClipStats(more.rate, more.channels, clips, frames, max(self.longest, more.longest))
