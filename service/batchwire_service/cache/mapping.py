"""The mapped files of a cache entry, and the check that nothing has written to them."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from batchwire_service.core.errors import MovedError, NotReadyError

# A stream that is at full speed pauses for less than this, and so checks once a frame.
_WAIT_SECONDS = 0.005


class MappedFiles:
    """Some files, mapped and held open. The check follows the open files, and not their paths.

    Unpickling maps the same files again, or raises `MovedError`. The process that pickled them
    does the checking for both.

    Attributes:
        stats: The state of each file when it was opened.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder = folder.absolute()
        self._open = {name: pa.memory_map(str(folder / name)) for name in names}
        self.stats = {name: os.fstat(file.fileno()) for name, file in self._open.items()}
        self.buffers: dict[str, pa.Buffer] = {n: f.read_buffer() for n, f in self._open.items()}
        self._watched = [(file.fileno(), self.stats[name]) for name, file in self._open.items()]
        self._intact = True
        for descriptor, _ in self._watched:
            # The lock ends with the mapping. A file system may have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped_again, (self._folder, self.stats)

    def is_intact(self) -> bool:
        """False for good once a file may have been written to. Deleting one does no harm."""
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

    def match(self, checksums: Mapping[str, str], progress: Callable[[float], None]) -> bool:
        """Reads every file, and says whether all have these checksums."""
        total, done = sum(stat.st_size for stat in self.stats.values()), 0
        for name, file in self._open.items():
            digest, at = xxhash.xxh3_128(), 0
            while block := os.pread(file.fileno(), 2**20, at):
                digest.update(block)
                at, done = at + len(block), done + len(block)
                progress(min(1, done / max(1, total)))
            if digest.hexdigest() != checksums[name]:
                return False
        return self.is_intact()


def is_mapped(folder: Path) -> bool:
    """Whether any process holds a file of this folder as `MappedFiles`."""
    try:
        for path in folder.iterdir():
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
        """Saves the process from touching the lost pages of a file that was cut meanwhile."""
        if time.monotonic() - self._checked > _WAIT_SECONDS:
            self._check()

    def _check(self) -> None:
        if not self._is_intact():
            raise NotReadyError("The cache was damaged, and will be rebuilt.")
        self._checked = time.monotonic()


def _mapped_again(folder: Path, stats: dict[str, os.stat_result]) -> MappedFiles:
    with contextlib.suppress(OSError):
        files = MappedFiles(folder, stats)
        pairs = [(old, files.stats[name]) for name, old in stats.items()]
        # An inode's number cannot pass to a new file while the first process holds the old one.
        if all(os.path.samestat(old, new) and old.st_size == new.st_size for old, new in pairs):
            return files
    raise MovedError(f"{folder} is no longer in the cache.")
