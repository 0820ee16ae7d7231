"""The buffers of one cache entry: appended to with a checksum, and then read from mapped files."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto.nesting import Array
from batchwire_service.cache import private
from batchwire_service.cache.mapping import MappedFiles
from batchwire_service.core.errors import DataError

# For each buffer: the file that holds it, its start there, and its size.
Places = dict[str, tuple[str, int, int]]

_JOINED = "joined"
_ALIGNMENT = 64


class InterferenceError(OSError):
    """Another program has changed a file of the cache while the server was writing it."""


@dataclass
class _Written:
    """A file as the writer last left it. It is suspect once it has been found otherwise."""

    digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    size: int = 0
    modified_ns: int = 0
    is_suspect: bool = False

    def compare(self, stat: os.stat_result) -> None:
        self.is_suspect |= (stat.st_size, stat.st_mtime_ns) != (self.size, self.modified_ns)


class FolderWriter:
    """Appends to the buffers of a cache entry, each in a file, and keeps their checksums.

    No file is held open, since a wide table has more of them than a process may.
    """

    def __init__(self, path: Path, claim: Callable[[int], None]) -> None:
        self.path = path
        self._claim = claim
        self._prefix = ""
        self._files: dict[str, _Written] = {}

    def within(self, prefix: str) -> "FolderWriter":
        """The same folder, with `prefix` before every name."""
        part = copy.copy(self)
        part._prefix += prefix
        return part

    def append(self, name: str, data: Array) -> None:
        name = self._prefix + name
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        if not raw:
            return
        self._claim(len(raw))
        written = self._files.get(name) or self._files.setdefault(name, _Written())
        written.digest.update(raw)
        # A wide table makes many small writes, for which `Path` and file objects cost the most.
        descriptor = private.descriptor(f"{self.path}/{name}")
        try:
            if written.size:
                written.compare(os.fstat(descriptor))
            written.size += len(raw)
            while raw:
                raw = raw[os.write(descriptor, raw) :]
            written.modified_ns = os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)

    def clear(self) -> None:
        for name in list(self._files):
            self._remove(name)

    def checksum(self, name: str) -> str:
        return self._files.get(self._prefix + name, _Written()).digest.hexdigest()

    def checksums(self) -> dict[str, str]:
        return {name: written.digest.hexdigest() for name, written in self._files.items()}

    def finish(self, most: int) -> tuple[Places, MappedFiles]:
        """Maps the files, after joining the smallest into one so that at most `most` are left.

        Each file is then held open, and checked for every frame.
        """
        places = {name: (name, 0, written.size) for name, written in self._files.items()}
        if len(places) > most:
            for name in sorted(places, key=lambda name: -places[name][2])[most - 1 :]:
                places[name] = self._join(name)
        mapped = MappedFiles(self.path, self._files)
        for name, stat in mapped.stats.items():
            self._check(name, stat)
        return places, mapped

    def _join(self, name: str) -> tuple[str, int, int]:
        start, size = self._files.get(_JOINED, _Written()).size, self._files[name].size
        with (self.path / name).open("rb") as file:
            while block := file.read(2**20):
                padded = block + bytes(-len(block) % _ALIGNMENT)
                self.append(_JOINED, np.frombuffer(padded, np.uint8))
            self._check(name, os.fstat(file.fileno()))
        self._remove(name)
        return _JOINED, start, size

    def _remove(self, name: str) -> None:
        self._claim(-self._files.pop(name).size)
        (self.path / name).unlink()

    def _check(self, name: str, stat: os.stat_result) -> None:
        """Raises if a file is not as written. Times may move by themselves on a network disk."""
        written = self._files[name]
        written.compare(stat)
        if written.is_suspect:
            expected = {name: written.digest.hexdigest()}
            if not MappedFiles(self.path, expected).match(expected, lambda _: None):
                raise InterferenceError(f"another program changed {self.path / name}")


@dataclass(frozen=True)
class CacheEntry:
    """A whole entry, mapped. It stays readable if its files are deleted.

    Its pickle holds no rows: the process that loads it maps the same files.
    """

    layout: dict[str, Any]
    places: Places
    files: MappedFiles
    reused: bool

    @property
    def size(self) -> int:
        return sum(size for _, _, size in self.places.values())

    def within(self, prefix: str, layout: dict[str, Any]) -> "CacheEntry":
        """The part of the entry whose buffers' names begin with `prefix`."""
        own = [name for name in self.places if name.startswith(prefix)]
        places = {name.removeprefix(prefix): self.places[name] for name in own}
        return replace(self, layout=layout, places=places)

    def buffer(self, name: str) -> pa.Buffer:
        if name not in self.places:
            return pa.py_buffer(b"")
        file, start, size = self.places[name]
        return self.files.buffers[file].slice(start, size)

    def array(self, name: str, dtype: Any) -> Array:
        return np.frombuffer(self.buffer(name), dtype)


def unwritable(root: Path, error: OSError) -> DataError:
    return DataError(
        f"Cannot write the cache in {root}: {error.strerror or error}. "
        "Make room there, or choose another folder with --cache-dir."
    )
