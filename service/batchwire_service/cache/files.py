"""The files of one cache entry: appended to with a checksum, then verified and mapped."""

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError, MovedError

# File name to size and checksum.
Checksums = dict[str, tuple[int, str]]

_FEW_FILES = 8


class FolderWriter:
    """Appends to the files of a cache entry, and keeps their checksums.

    No file is held open, since a wide table has more of them than a process may.
    """

    def __init__(self, path: Path, claim: Callable[[int], None]) -> None:
        self.path = path
        self._claim = claim
        self._prefix = ""
        self._hashes: dict[str, xxhash.xxh3_128] = {}

    def within(self, prefix: str) -> "FolderWriter":
        """The same folder, with `prefix` before every name."""
        part = copy.copy(self)
        part._prefix += prefix
        return part

    def append(self, name: str, data: Array) -> None:
        name = self._prefix + name
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        self._claim(len(raw))
        if name not in self._hashes:
            self._hashes[name] = xxhash.xxh3_128()
        self._hashes[name].update(raw)
        with (self.path / name).open("ab") as file:
            file.write(raw)

    def clear(self) -> None:
        for name, (size, _) in self.checksums().items():
            self._claim(-size)
            (self.path / name).unlink()
        self._hashes.clear()

    def checksum(self, name: str) -> str:
        return self._hashes.get(self._prefix + name, xxhash.xxh3_128()).hexdigest()

    def checksums(self) -> Checksums:
        return {n: ((self.path / n).stat().st_size, h.hexdigest()) for n, h in self._hashes.items()}


def is_intact(path: Path, checksums: Checksums, progress: Callable[[float], None]) -> bool:
    total, done = sum(size for size, _ in checksums.values()) or 1, 0
    block = memoryview(bytearray(2**20))
    for name, (_, checksum) in checksums.items():
        digest = xxhash.xxh3_128()
        with (path / name).open("rb", buffering=0) as file:
            while count := file.readinto(block):
                digest.update(block[:count])
                done += count
                progress(min(1, done / total))
        if digest.hexdigest() != checksum:
            return False
    return True


class ModificationCheck:
    """Notices a write to files that are mapped. One that was deleted or replaced does no harm."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._stats = {str(file): file.stat() for file in files}
        self._intact = True
        self._next_look = 0.0

    def is_intact(self) -> bool:
        """Looks each time if there are a few files, and otherwise for a fiftieth of the time."""
        began = time.perf_counter()
        if self._intact and (len(self._stats) <= _FEW_FILES or began >= self._next_look):
            self._intact &= not any(map(self._was_written, self._stats))
            self._next_look = began + 50 * (time.perf_counter() - began)
        return self._intact

    def map_again(self, file: str) -> pa.Buffer:
        """For another process, which can only find the file by its name."""
        with contextlib.suppress(OSError), pa.memory_map(file) as mapped:
            old, new = self._stats[file], os.fstat(mapped.fileno())
            # A number may pass to a new file only once no process maps the old one.
            if os.path.samestat(old, new) and old.st_size == new.st_size:
                return mapped.read_buffer()
        raise MovedError(f"{file} is no longer in the cache.")

    def _was_written(self, file: str) -> bool:
        try:
            old, new = self._stats[file], os.stat(file)  # noqa: PTH116 (it runs for every frame)
        except OSError:
            return False
        same = os.path.samestat(old, new)
        return same and (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns)


@dataclass(frozen=True)
class CacheEntry:
    """A whole entry, mapped. It stays readable if its files are deleted.

    Its pickle holds no rows: the process that loads it maps the same files.

    Attributes:
        prefix: What comes before a buffer's name in the path of its file.
    """

    layout: dict[str, Any]
    buffers: dict[str, pa.Buffer]
    reused: bool
    check: ModificationCheck
    prefix: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped_again, (self.layout, list(self.buffers), self.check, self.prefix)

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers.values())

    def within(self, prefix: str, layout: dict[str, Any]) -> "CacheEntry":
        own = [name for name in self.buffers if name.startswith(prefix)]
        buffers = {name.removeprefix(prefix): self.buffers[name] for name in own}
        return CacheEntry(layout, buffers, self.reused, self.check, self.prefix + prefix)

    def buffer(self, name: str) -> pa.Buffer:
        return self.buffers.get(name, pa.py_buffer(b""))

    def array(self, name: str, dtype: Any) -> Array:
        return np.frombuffer(self.buffer(name), dtype)


def _mapped_again(
    layout: dict[str, Any], names: list[str], check: ModificationCheck, prefix: str
) -> CacheEntry:
    buffers = {name: check.map_again(prefix + name) for name in names}
    return CacheEntry(layout, buffers, True, check, prefix)


def unwritable(root: Path, error: OSError) -> DataError:
    return DataError(
        f"Cannot write the cache in {root}: {error.strerror or error}. "
        "Make room there, or choose another folder with --cache-dir."
    )


def map_files(path: Path, checksums: Checksums) -> dict[str, pa.Buffer]:
    buffers = {}
    for name, (size, _) in checksums.items():
        if size:
            # Unlike Python's mmap, this holds no file descriptor once it is closed.
            with pa.memory_map(str(path / name)) as file:
                buffers[name] = file.read_buffer()
    return buffers
