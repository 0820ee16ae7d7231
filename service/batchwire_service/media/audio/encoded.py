"""`EncodedClip`: a checked audio file, with the changes that make libsndfile read all of it.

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
class EncodedClip:
    """The bytes of one clip, and what its framing says.

    Attributes:
        head: Bytes that libsndfile reads in place of the first bytes of `data`.
        tail: Bytes that it reads after `data`.
        padding: How many zeros it reads after `tail`.
        frames: The samples in each channel, or None if libsndfile's count is right.
        overcount: How many frames `tail` adds to libsndfile's count.
        is_timed: The file has timestamps in place of a count, and they need not agree with its
            samples. Its length is then an estimate, and a seek may land anywhere.
        problem: The reason to give if libsndfile refuses the file, where that is not damage.
        shorten: Takes the place of a seek, where libsndfile's is not exact. Given a frame, it
            returns how many earlier frames can be dropped, and the file without them.
    """

    data: memoryview
    head: bytes = b""
    tail: bytes = b""
    padding: int = 0
    frames: int | None = None
    overcount: int = 0
    is_timed: bool = False
    problem: str = ""
    shorten: Callable[[int], tuple[int, "EncodedClip"]] | None = None


class EncodedFile:
    """An `EncodedClip` as a file object for soundfile. It copies only the bytes that are read."""

    def __init__(self, encoded: EncodedClip) -> None:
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
