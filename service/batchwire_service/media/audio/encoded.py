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
        tail: Shown after the last byte.
        padding: How many zeros are shown after that.
        frames: The samples in each channel, or None if libsndfile's count is right.
        overcount: How many frames `tail` adds to libsndfile's count.
        is_timed: The file has timestamps in place of a count, and they need not agree with its
            samples. Its length is then an estimate, and a seek may land anywhere.
        problem: What it means if libsndfile refuses the file, where that is not damage.
        shorten: For a format that libsndfile seeks badly in. Gives some number of frames, no more
            than the one given, and a file that lacks so many but is the same from that frame on.
    """

    data: memoryview
    head: bytes = b""
    tail: bytes = b""
    padding: int = 0
    frames: int | None = None
    overcount: int = 0
    is_timed: bool = False
    problem: str = ""
    shorten: Callable[[int], tuple[int, "Encoded"]] | None = None


class EncodedFile:
    """The file object that soundfile reads. It copies only what is asked for."""

    def __init__(self, encoded: Encoded) -> None:
        self._data, self._head, self._tail = encoded.data, encoded.head, encoded.tail
        self._size, self._at = len(encoded.data) + len(encoded.tail) + encoded.padding, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, target: Any) -> int:
        start = self._at
        size = max(0, min(len(target), self._size - start))
        real = self._data[start : start + size]
        target[: len(real)] = real
        if rest := size - len(real):
            tail = self._tail[max(0, start - len(self._data)) :]
            target[len(real) : size] = tail[:rest].ljust(rest, b"\0")
        if head := self._head[start : start + size]:
            target[: len(head)] = head
        self._at += size
        return size
