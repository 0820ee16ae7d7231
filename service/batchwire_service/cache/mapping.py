"""Mapped cache files, and the two checks that keep damaged bytes from being served.

Each file is a row of *extents* of about a megabyte, each with a checksum. An extent is verified
before its first use, which finds damage from before the file was opened. The open file's times and
size show any write after that.
"""

import contextlib
import fcntl
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_service.cache.pages import Spans
from batchwire_service.core.errors import MovedError, NotReadyError

# A stream that is at full speed pauses for less than this, and so checks once a frame.
_WAIT_SECONDS = 0.005
# The first batches get the disk to themselves, before the rest is verified.
_HEAD_START_SECONDS = 5

# For each file, the end and the checksum of each of its extents.
Checksums = Mapping[str, Sequence[Sequence[int]]]
# The size and modification time of files that this server has just written, and so need not verify.
Fresh = Mapping[str, tuple[int, int]]


class DamageError(NotReadyError):
    """A cache file is not as it was written. `folder` has the file, if that is known."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__("The cache was damaged, and will be rebuilt.")
        self.folder = folder


class _CheckedRange(NamedTuple):
    descriptor: int
    start: int
    stop: int
    checksum: int


class MappedFiles:
    """Some files, mapped and held open. The checks follow the open files, and not their paths.

    Unpickling maps the same files again, or raises `MovedError`. The process that pickled them
    watches for writes on behalf of both.

    Attributes:
        stats: The state of each file when it was opened.
        is_verified: Every extent has been verified, so `require` has nothing to do.
    """

    def __init__(self, folder: Path, checksums: Checksums, fresh: Fresh) -> None:
        self.folder, self._checksums = folder.absolute(), checksums
        self._open = {name: pa.memory_map(str(folder / name)) for name in checksums}
        self.stats = {name: os.fstat(file.fileno()) for name, file in self._open.items()}
        self.buffers: dict[str, pa.Buffer] = {n: f.read_buffer() for n, f in self._open.items()}
        self._watched = [(file.fileno(), self.stats[name]) for name, file in self._open.items()]
        self._intact = True
        for descriptor, _ in self._watched:
            # The lock ends with the mapping. A file system may have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._extents, addresses, pending = list[_CheckedRange](), [], []
        for name in sorted(checksums, key=lambda name: self.buffers[name].address):
            start, stat, descriptor = 0, self.stats[name], self._open[name].fileno()
            for stop, checksum in checksums[name]:
                self._extents.append(_CheckedRange(descriptor, start, stop, checksum))
                addresses.append(self.buffers[name].address + start)
                pending.append(fresh.get(name) != (stat.st_size, stat.st_mtime_ns))
                start = stop
            if start > self.buffers[name].size:
                raise DamageError(folder)
        self._addresses, self._pending = np.array(addresses, np.int64), np.array(pending, np.bool_)
        self.is_verified = not self._pending.any()

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped_again, (self.folder, self._checksums, self.stats, self.is_verified)

    def is_intact(self) -> bool:
        """Whether no file has been found damaged or written to. Deleting one does not count."""
        try:
            for descriptor, old in self._watched:
                new = os.fstat(descriptor)
                # The change time tells of a writer that restores the other, but deleting moves it.
                is_changed = new.st_nlink and new.st_ctime_ns != old.st_ctime_ns
                if is_changed or new.st_mtime_ns != old.st_mtime_ns or new.st_size != old.st_size:
                    self._intact = False
        except OSError:
            # Another machine has deleted the file from a network file system.
            self._intact = False
        return self._intact

    def require(self, wanted: Iterable[Spans]) -> None:
        """Verifies the extents under these spans of memory, each before it asks for the next."""
        for starts, stops in () if self.is_verified else wanted:
            firsts = self._addresses.searchsorted(starts[stops > starts], "right") - 1
            counts = self._addresses.searchsorted(stops[stops > starts]) - firsts
            touched = nesting.expand(firsts, counts)
            self._verify(np.unique(touched[self._pending[touched]]).tolist())

    def verify(self, most: float = math.inf, tick: Callable[[], None] = lambda: None) -> None:
        """Verifies the extents that are still unverified, until about `most` bytes are read."""
        for number in np.flatnonzero(self._pending).tolist():
            if most <= 0:
                return
            tick()
            most -= self._extents[number].stop - self._extents[number].start
            self._verify([number])

    def verify_later(self) -> None:
        """Verifies the rest on a thread, after which gathering pays nothing for `require`."""
        if not self.is_verified:
            timer = threading.Timer(_HEAD_START_SECONDS, _verify_while_used, [weakref.ref(self)])
            timer.name, timer.daemon = "batchwire-verify", True
            timer.start()

    def _verify(self, numbers: list[int]) -> None:
        for number in numbers:
            descriptor, start, stop, checksum = self._extents[number]
            # Read and not mapped, since touching a page that has been cut off ends the process.
            with contextlib.suppress(OSError):
                if xxhash.xxh3_64_intdigest(os.pread(descriptor, stop - start, start)) == checksum:
                    self._pending[number] = False
                    continue
            self._intact = False
            raise DamageError(self.folder)
        if numbers:
            self.is_verified = not self._pending.any()


def is_mapped(folder: Path) -> bool:
    """Whether any process holds a file in or below this folder as `MappedFiles`."""
    try:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Guard:
    """Checks the cache around each read of it, as a context manager.

    If the cache has been written to, it raises an error that makes the client ask again, also in
    place of any error that the damage has caused.
    """

    def __init__(self, is_intact: Callable[[], bool], checked: float = -math.inf) -> None:
        self._is_intact, self._checked = is_intact, checked

    def __enter__(self) -> None:
        self.check_after_wait()

    def __exit__(self, *_: object) -> None:
        self._check()

    def check_after_wait(self) -> None:
        """Checks the cache if time has passed, since touching a cut file ends the process."""
        if time.monotonic() - self._checked > _WAIT_SECONDS:
            self._check()

    def _check(self) -> None:
        if not self._is_intact():
            raise DamageError
        self._checked = time.monotonic()


def _verify_while_used(reference: weakref.ref[MappedFiles]) -> None:
    # Damage is reported by `is_intact`, to whoever next reads the files.
    with contextlib.suppress(DamageError):
        while (files := reference()) and not files.is_verified:
            files.verify(2**26)
            del files


def _mapped_again(
    folder: Path, checksums: Checksums, stats: dict[str, os.stat_result], is_verified: bool
) -> MappedFiles:
    """Unpickles `MappedFiles`. Raises unless the paths still lead to the same files."""
    fresh = {name: (s.st_size, s.st_mtime_ns) for name, s in stats.items() if is_verified}
    with contextlib.suppress(OSError, DamageError):
        files = MappedFiles(folder, checksums, fresh)
        pairs = [(old, files.stats[name]) for name, old in stats.items()]
        # An inode's number cannot pass to a new file while the first process holds the old one.
        if all(os.path.samestat(old, new) and old.st_size == new.st_size for old, new in pairs):
            return files
    raise MovedError(f"{folder} is no longer in the cache.")
