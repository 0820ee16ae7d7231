"""Making objects look like local files while a dataset is prepared.

A file that is read in order comes in blocks. Blocks are fetched ahead, also those of the next
files, and are kept for a while, because readers look at a file's start several times. A large file
that is mapped is copied to a temporary file beside the cache.

Memory holds at most `_KEPT_BYTES` of blocks, and `_PIECES_AHEAD` pieces for each copy under way.
"""

import io
import mmap
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.storage import objects, threads
from batchwire_service.storage.base import Range
from batchwire_service.storage.objects import RemoteObject

BLOCK_BYTES = 4 * 2**20
_BLOCKS_AHEAD = 10
_PIECES_AHEAD = 6
_FILES_AHEAD, _BYTES_IN_FILES_AHEAD = 16, 16 * 2**20
_KEPT_BYTES = 80 * 2**20
# So that the count of tiny blocks is bounded too.
_MIN_BLOCK_COST = 2**14


@dataclass(frozen=True)
class RemoteFile(RemoteObject):
    """An object that can also be opened and mapped, through an `ObjectStaging`."""

    stagings: "Stagings" = field(compare=False, repr=False)

    @property
    def staging(self) -> "ObjectStaging":
        return self.stagings.get(self) or self.stagings[None]

    def open(self) -> pa.NativeFile:
        return pa.PythonFile(io.BufferedReader(_ReadAheadFile(self)), "r")

    def mapped(self) -> pa.Buffer:
        return self.staging.mapped(self)


# The staging of each file that is being prepared, and under None that of a listing's other files.
Stagings = dict[RemoteFile | None, "ObjectStaging"]


class ObjectStaging:
    """Fetches and keeps the blocks and temporary copies of some objects.

    Args:
        files: The order in which they are fetched ahead.
        scratch: The folder for copies.
        tick: Called as a copy advances.
    """

    def __init__(
        self,
        files: Sequence[RemoteFile] = (),
        scratch: Path | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._files, self._scratch, self._tick = files, scratch, tick
        self._places = {file: place for place, file in enumerate(files)}
        self._lock = threading.Lock()
        self._blocks: OrderedDict[tuple[RemoteFile, int], Future[list[pa.Buffer]]] = OrderedDict()
        self._kept = 0
        self._latest: tuple[RemoteFile, pa.Buffer] | None = None

    def following(self, file: RemoteFile, each: int, total: int) -> list[RemoteFile]:
        """The files to fetch ahead after `file`: as many as fit in `total` bytes.

        A file counts for its size, or for `each` bytes if it is larger.
        """
        start, found = self._places.get(file, len(self._files)) + 1, []
        for later in self._files[start : start + _FILES_AHEAD]:
            if (total := total - min(later.size, each)) < 0:
                break
            found.append(later)
        return found

    def mapped(self, file: RemoteFile) -> pa.Buffer:
        """A whole file: its one block if it is small, and otherwise a mapped temporary copy."""
        if file.size <= BLOCK_BYTES:
            return self.block(file, 0, 0)
        # The latest copy is kept, since a reader may map a file for its schema and for its rows.
        latest = self._latest
        if latest is None or latest[0] != file:
            latest = self._latest = None
            # Its first block is likely to be here already, from a look at its start.
            first = self.block(file, 0, 0)
            rest = [(BLOCK_BYTES, file.size - BLOCK_BYTES)]
            latest = self._latest = file, self.sparse(file, rest, first, self._tick)
        return latest[1]

    def sparse(
        self,
        file: RemoteFile,
        ranges: Sequence[Range],
        head: pa.Buffer | bytes = b"",
        tick: Callable[[], None] = lambda: None,
    ) -> pa.Buffer:
        """Copies some ranges of a file to a temporary file of the same size, and maps that.

        `head` is the file's start, if the caller has it. The rest reads as zeros and takes no disk.
        """
        pieces = objects.pieces(ranges)
        # Opened here, or each piece would do so.
        file.handle()
        ahead = _PIECES_AHEAD * objects.PIECE_BYTES // max((n for _, n in pieces), default=1)
        ahead = min(ahead, threads.CONNECTIONS)
        fetched = ordered_map(threads.requests, lambda piece: file.fetch([piece])[0], pieces, ahead)
        with tempfile.TemporaryFile(dir=self._scratch) as copy:
            copy.write(head)
            for (start, _), piece in zip(pieces, fetched, strict=True):
                copy.seek(start)
                copy.write(piece)
                tick()
            if pieces:
                file.check()
            copy.truncate(file.size)
            copy.flush()
            return pa.py_buffer(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))

    def block(self, file: RemoteFile, index: int, ahead: int) -> pa.Buffer:
        """Waits for one block of a file, and starts fetching the `ahead` blocks after it.

        At either end of the file, it also starts on the first blocks of the next files.
        """
        last = max(0, file.size - 1) // BLOCK_BYTES
        stop = min(index + min(ahead, _BLOCKS_AHEAD), last)
        with self._lock:
            wanted = self._begin(file, index)
            for later in range(index + 1, stop + 1):
                self._begin(file, later)
            if index == 0 or stop == last:
                for other in self.following(file, BLOCK_BYTES, _BYTES_IN_FILES_AHEAD):
                    self._begin(other, 0)
            while self._kept > _KEPT_BYTES:
                self._kept -= _cost(*self._blocks.popitem(last=False)[0])
        return wanted.result()[0]

    def _begin(self, file: RemoteFile, index: int) -> Future[list[pa.Buffer]]:
        """Starts fetching a block unless it is kept, and marks it as the latest used."""
        if (file, index) not in self._blocks:
            ranges = [(index * BLOCK_BYTES, BLOCK_BYTES)]
            self._blocks[file, index] = threads.tasks.submit(file.read, ranges)
            self._kept += _cost(file, index)
        self._blocks.move_to_end((file, index))
        return self._blocks[file, index]

    def close(self) -> None:
        """Drops all blocks and copies, and cancels the fetches that have not begun."""
        with self._lock:
            for future in self._blocks.values():
                future.cancel()
            self._blocks.clear()
            self._kept, self._latest = 0, None


def _cost(file: RemoteFile, index: int) -> int:
    """The bytes that a block counts for against `_KEPT_BYTES`."""
    return max(_MIN_BLOCK_COST, min(BLOCK_BYTES, file.size - index * BLOCK_BYTES))


class _ReadAheadFile(io.RawIOBase):
    """A file object over an object's blocks.

    The longer it is read in order, the further it fetches ahead. So reading a header stays cheap.
    """

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = self._run = 0
        self._index: int | None = None
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        index, start = divmod(self._position, BLOCK_BYTES)
        if index != self._index:
            self._run = self._run + 1 if index - 1 == self._index else 0
            block = self._file.staging.block(self._file, index, 4 * self._run)
            self._index, self._block = index, memoryview(block).cast("B")
        data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
