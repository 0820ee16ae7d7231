"""`Encoded`: a file whose framing has been checked, as libsndfile is to see it.

libsndfile makes the best of a bad file. It gives what there is of one that is cut short, the first
of several that were joined, and as much of an MP3 as it guesses there to be, all without an error.
So each format's module first walks the framing, which takes no decoding, and then refuses the file
or says how to show it to libsndfile so that all of it is read.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Encoded:
    """The bytes of one clip, and what its framing says.

    Attributes:
        head: Shown in place of the first bytes.
        padding: How many zeros are shown after the last byte.
        frames: The samples in each channel, or None if libsndfile's count is right.
        seek_before: Gives a frame, no later than the one given, from which decoding reaches that
            one with the same samples as it would from the start.
        shorten: For a format that libsndfile seeks badly in. Gives some number of frames, no more
            than the one given, and a file that lacks so many but is the same from that frame on.
    """

    data: memoryview
    head: bytes = b""
    padding: int = 0
    frames: int | None = None
    seek_before: Callable[[int], int] = lambda frame: frame
    shorten: Callable[[int], tuple[int, "Encoded"]] | None = None


class EncodedFile:
    """The file object that soundfile reads. It copies only what is asked for."""

    def __init__(self, encoded: Encoded) -> None:
        self._data, self._head = encoded.data, encoded.head
        self._size, self._at = len(encoded.data) + encoded.padding, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, target: Any) -> int:
        start = self._at
        size = max(0, min(len(target), self._size - start))
        real = self._data[start : start + size]
        target[:size] = real if len(real) == size else bytes(real).ljust(size, b"\0")
        if head := self._head[start : start + size]:
            target[: len(head)] = head
        self._at += size
        return size
