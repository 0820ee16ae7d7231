"""`Clip`: one file's samples as they are stored, read through libsndfile a block at a time."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import soundfile
from numpy.typing import NDArray

from batchwire_service.media.audio import containers, flac, mp3, ogg, tags
from batchwire_service.media.audio.encoded import EncodedClip, EncodedFile
from batchwire_service.media.errors import (
    CONVERT,
    CUT_SHORT,
    DAMAGED,
    EMPTY,
    TOO_LONG,
    UNREADABLE,
    BadMediaError,
)

Samples = NDArray[np.float32]

BLOCK_SAMPLES = 2**16
_UNCOUNTED = 2**63 - 1


class _UnseekableSound(soundfile.SoundFile):  # type: ignore[misc]
    """A sound file that claims not to be seekable, and so is read straight through.

    soundfile seeks after each read of a seekable file, which restarts an MP3's decoder.
    """

    def seekable(self) -> bool:
        return False

    def can_seek(self) -> bool:
        # libsndfile says that it can seek in DWVW, but fails to.
        return bool(super().seekable()) and not self.subtype.startswith("DWVW")


class Clip:
    """An open clip, to be read once and closed. Everything here raises `BadMediaError`.

    An Ogg clip's `frames` is an estimate until `blocks` has reached the clip's end. If `frames`
    changes then, the clip is rewound and can be read again.

    Args:
        tick: Called before each block is read. It may raise, to cancel the reading.
    """

    def __init__(self, data: memoryview, tick: Callable[[], None] = lambda: None) -> None:
        self._encoded, self._tick = _inspect(data.cast("B")), tick
        self._stream = self._open()
        self.rate: int = self._stream.samplerate
        self.channels: int = self._stream.channels
        self.frames: int = self._encoded.frames or self._stream.frames - self._encoded.overcount
        if self.frames == _UNCOUNTED:
            with self._stream:
                self.frames = sum(map(len, self._read(_UNCOUNTED, BLOCK_SAMPLES)))
            self._stream = self._open()
        if self.frames <= 0:
            raise BadMediaError(EMPTY)

    def close(self) -> None:
        self._stream.close()

    def blocks(self, start: int = 0, most: int = BLOCK_SAMPLES) -> Iterator[Samples]:
        """The frames from `start` on, as [frames, channels] with up to `most` samples at a time."""
        at = self._approach(start) if start else 0
        at += sum(map(len, self._read(start - at, BLOCK_SAMPLES)))
        # Memory is claimed by the estimate, so a clip may not be just any longer than that.
        end = 2 * self.frames + BLOCK_SAMPLES if self._encoded.is_timed else self.frames
        is_integer = self._stream.subtype.startswith("PCM")
        for block in self._read(end - start, most):
            if not is_integer and not np.isfinite(block).all():
                raise BadMediaError("it holds NaN or infinity")
            at += len(block)
            yield block
        if at < self.frames and not (at and self._encoded.is_timed):
            raise BadMediaError(CUT_SHORT)
        # What follows the last frame need not be audio.
        with contextlib.suppress(soundfile.SoundFileError):
            if not self._encoded.padding and len(self._stream.read(1)):
                raise BadMediaError(self._encoded.problem or f"{TOO_LONG}; {CONVERT}")
        if at != self.frames:
            self.frames = at
            self._reopen()

    def _approach(self, frame: int) -> int:
        """Skips towards `frame` as far as an exact seek can, and returns the frame reached."""
        if self._encoded.shorten:
            at, self._encoded = self._encoded.shorten(frame)
            self._reopen()
            return at
        if self._encoded.is_timed or not self._stream.can_seek():
            return 0
        with self._damage():
            self._stream.seek(frame)
        return frame

    def _reopen(self) -> None:
        self._stream.close()
        self._stream = self._open()

    def _open(self) -> _UnseekableSound:
        with self._damage(UNREADABLE):
            return _UnseekableSound(EncodedFile(self._encoded))

    def _read(self, frames: int, most: int) -> Iterator[Samples]:
        """The next `frames` frames, or those that are left, in blocks of up to `most` samples."""
        step = max(1, most // self.channels)
        while frames > 0:
            self._tick()
            with self._damage():
                block = self._stream.read(min(frames, step), "float32", always_2d=True)
            if not len(block):
                return
            frames -= len(block)
            yield block

    @contextlib.contextmanager
    def _damage(self, problem: str = f"{DAMAGED} or cut short") -> Iterator[None]:
        """Turns libsndfile's errors into a `BadMediaError`."""
        try:
            yield
        except soundfile.SoundFileError as error:
            raise BadMediaError(self._encoded.problem or problem) from error


def _inspect(data: memoryview) -> EncodedClip:
    """Checks that a file is whole, by the framing of its format."""
    if not len(data):
        raise BadMediaError("it is empty")
    if not len(data := data[tags.skip(data, 0) :]):
        raise BadMediaError(CUT_SHORT)
    for framing in (flac, ogg, mp3):
        if framing.MAGIC.match(data):
            encoded: EncodedClip = framing.inspect(data)
            return encoded
    return containers.inspect(data)
