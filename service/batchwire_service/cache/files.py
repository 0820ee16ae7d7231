"""The buffers of a cached table: appended to with checksums, and then read from mapped files."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto.nesting import Array
from batchwire_service.cache import private
from batchwire_service.cache.mapping import Checksums, Fresh, MappedFiles
from batchwire_service.core.errors import DataError

# For each buffer that lies within `JOINED`: its start there, and its size.
Places = dict[str, tuple[int, int]]
# Reserves disk for bytes before they are written, or raises. A negative number gives some back.
Claim = Callable[[int], None]

JOINED = "joined"
_ALIGNMENT = 64
_EXTENT_BYTES = 2**20
# About how much is on the disk twice while buffers are joined.
_MOVED_BYTES = 2**25


@dataclass
class _Written:
    """A file as the writer last left it.

    Attributes:
        extents: The end and checksum of each closed extent. `digest` hashes the bytes after them.
        modified_ns: None once the file has been found otherwise than it was left.
    """

    extents: list[Any] = field(default_factory=list)
    size: int = 0
    modified_ns: int | None = 0
    digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)

    @property
    def open_bytes(self) -> int:
        return self.size - (self.extents[-1][0] if self.extents else 0)

    def compare(self, stat: os.stat_result) -> None:
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self.modified_ns):
            self.modified_ns = None

    def close_extent(self) -> None:
        if self.open_bytes:
            self.extents.append((self.size, self.digest.intdigest()))
            self.digest.reset()


class FolderWriter:
    """Appends to buffers, each in a file of its name, and keeps their checksums.

    No file is held open, since a wide table has more of them than a process may.

    Args:
        checksums, fresh: Those of the files that the folder has already.
    """

    def __init__(self, path: Path, claim: Claim, checksums: Checksums, fresh: Fresh) -> None:
        self.path, self._claim = path, claim
        self._files = {
            name: _Written(list(own), own[-1][0], fresh[name][1] if name in fresh else None)
            for name, own in checksums.items()
        }

    def append(self, name: str, data: Array) -> None:
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        if not raw:
            return
        self._claim(len(raw))
        written = self._files.get(name) or self._files.setdefault(name, _Written())
        # A wide table makes many small writes, for which `Path` and file objects cost the most.
        descriptor = private.descriptor(f"{self.path}/{name}")
        try:
            if written.size:
                written.compare(os.fstat(descriptor))
            while raw:
                # An extent is hashed while it is in the processor's cache.
                piece = raw[: os.write(descriptor, raw[: _EXTENT_BYTES - written.open_bytes])]
                written.digest.update(piece)
                written.size, raw = written.size + len(piece), raw[len(piece) :]
                if written.open_bytes == _EXTENT_BYTES:
                    written.close_extent()
            if written.modified_ns is not None:
                written.modified_ns = os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)

    def checksums(self) -> Checksums:
        """Closes the last extent of every file, and gives all extents."""
        for written in self._files.values():
            written.close_extent()
        return {name: written.extents for name, written in self._files.items()}

    def fresh(self) -> Fresh:
        """The files that, by their times, nothing else has written to."""
        files = self._files.items()
        return {n: (w.size, w.modified_ns) for n, w in files if w.modified_ns is not None}

    def join(self, most: int) -> Iterator[Places]:
        """Moves the smallest buffers into one file, until at most `most` files are left.

        Every file is held open while it is served, and checked for each frame. This yields the
        places of a few buffers once they are copied, and deletes their files after that.
        """
        checksums, fresh, moved = self.checksums(), self.fresh(), Places()
        names = sorted(checksums.keys() - {JOINED}, key=lambda name: -self._files[name].size)
        for name in names[most - 1 :] if len(checksums) > most else ():
            start, size = self._files.get(JOINED, _Written()).size, self._files[name].size
            source = MappedFiles(self.path, {name: checksums[name]}, fresh)
            source.verify()
            self._claim(-self._files.pop(name).size)
            self.append(JOINED, np.frombuffer(source.buffers[name], np.uint8, size))
            self.append(JOINED, np.zeros(-size % _ALIGNMENT, np.uint8))
            moved[name] = start, size
            if name == names[-1] or start + size - next(iter(moved.values()))[0] > _MOVED_BYTES:
                yield moved
                for done in moved:
                    (self.path / done).unlink()
                moved = {}


class TableBuffers:
    """The mapped buffers of one table. They stay readable if their files are deleted.

    A pickle holds no rows: the process that loads it maps the same files.
    """

    def __init__(self, folder: Path, checksums: Checksums, joined: Places, fresh: Fresh) -> None:
        self.files = MappedFiles(folder, checksums, fresh)
        self._places = {name: (name, 0, own[-1][0]) for name, own in checksums.items()}
        self.size = sum(size for _, _, size in self._places.values())
        self._places |= {name: (JOINED, start, size) for name, (start, size) in joined.items()}

    def buffer(self, name: str) -> pa.Buffer:
        """The bytes of a buffer. One that nothing was written to is empty."""
        if name not in self._places:
            return pa.py_buffer(b"")
        file, start, size = self._places[name]
        return self.files.buffers[file].slice(start, size)

    def array(self, name: str, dtype: Any) -> Array:
        return np.frombuffer(self.buffer(name), dtype)


def unwritable(root: Path, error: OSError) -> DataError:
    return DataError(
        f"Cannot write the cache in {root}: {error.strerror or error}. "
        "Make room there, or choose another folder with --cache-dir."
    )
