"""The cache folder: finding, building and evicting entries.

An entry is whole only if it has a manifest, which is written last and holds the checksum of every
file. They are all verified before an entry is reused, so neither a kill nor a power cut nor a bad
disk can get a wrong row served. A lock for each entry lets servers share the folder.

Entries are private to the user who built them, whose id is part of their names.
"""

import contextlib
import errno
import json
import logging
import math
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from batchwire_service.cache import files, locks, mapping, private
from batchwire_service.cache.files import CacheEntry, FolderWriter
from batchwire_service.core.errors import LimitError
from batchwire_service.core.sizes import human

log = logging.getLogger(__name__)

# Raise it when the layout, or what a reader makes of a file, changes. Old entries are rebuilt.
FORMAT = 6

_MANIFEST = "manifest"
_SUFFIX, _SCRATCH = ".entry", ".scratch"
# Few, since a frame of one column pays for checking them all.
_MAX_FILES = 8
# The share of the disk's room that the cache plans to take. The rest is left for other programs.
DISK_SHARE = 0.9
# The disk is measured again after so many bytes: the least when it is nearly full.
_LEAST_STEP, _MOST_STEP = 2**16, 2**26


class CacheStore:
    """A server's cache folder, which it keeps within a limit."""

    def __init__(self, root: Path, limit: int) -> None:
        self._root = root.expanduser()
        self._limit = limit
        # The size of each entry that this server uses, and so never evicts.
        self._serving: dict[Path, int] = {}
        self._versions: dict[Path, str] = {}
        self._scratch: Path | None = None
        self._cleanup = contextlib.ExitStack()
        self._tidy()

    def open(
        self,
        identity: object,
        stamp: object,
        build: Callable[[FolderWriter], dict[str, Any]],
        progress: Callable[[float], None],
    ) -> CacheEntry:
        """The entry for `identity`, built anew unless it was last built with this `stamp`."""
        path, version = self.path_of(identity, _SUFFIX), _digest([FORMAT, stamp])
        while True:
            try:
                with locks.held(path, lambda: progress(0)):
                    entry = self._reusable(path, version, progress)
                    entry = entry or self._build(path, version, build)
                    self._serving[path], self._versions[path] = entry.size, version
                    return entry
            except OSError as error:
                # A quota, or a reader's temporary copy, can use up the room without warning.
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and self.free_disk(math.inf, path)):
                    raise files.unwritable(self._root, error) from error

    def find(
        self, identity: object, stamp: object, progress: Callable[[float], None]
    ) -> CacheEntry | None:
        """The entry for `identity`, if it was last built with this `stamp`."""
        path, version = self.path_of(identity, _SUFFIX), _digest([FORMAT, stamp])
        with locks.held(path, lambda: progress(0)):
            if entry := self._reusable(path, version, progress):
                self._serving[path], self._versions[path] = entry.size, version
            return entry

    def reopen(self, identity: object, progress: Callable[[float], None]) -> CacheEntry | None:
        """The entry as this server last opened it, if it has, and if its checksums still hold."""
        path = self.path_of(identity, _SUFFIX)
        if version := self._versions.get(path):
            with contextlib.suppress(OSError), locks.held(path, lambda: progress(0)):
                return self._reusable(path, version, progress)
        return None

    def path_of(self, identity: object, suffix: str) -> Path:
        """Where this user's servers keep something about `identity`."""
        return self._root / (_digest([os.geteuid(), identity]) + suffix)

    def scratch(self) -> Path:
        """A folder of this server's own. It is deleted on `close`, or else by the next server."""
        if self._scratch is None:
            path = self._root / (uuid.uuid4().hex + _SCRATCH)
            try:
                self.free_disk(_LEAST_STEP)
                self._cleanup.enter_context(locks.lock(path))
                self._cleanup.callback(_remove_scratch, path)
                private.make_folder(path)
            except OSError as error:
                raise files.unwritable(self._root, error) from error
            self._scratch = path
        return self._scratch

    def hold(self, size: int) -> None:
        """Makes room for bytes that stay in the scratch folder, and counts them to the limit."""
        self._serving[self.scratch()] = self._serving.get(self.scratch(), 0) + size
        self.free_disk(size + _LEAST_STEP)

    def close(self) -> None:
        self._cleanup.close()

    def room(self, needed: int, building: Path | None = None) -> int:
        """Evicts the entries used longest ago until `needed` fits the limit. Gives the room."""
        others = self._others(building)
        room = self._limit - sum(self._serving.values()) - sum(size for _, size, _ in others)
        for used, size, path in others:
            # What a killed server left half-written goes even if there is room.
            if (room < needed or not used) and _evict(path, even_if_whole=bool(used)):
                room += size
        return room

    def free_disk(self, wanted: float, building: Path | None = None) -> bool:
        """Evicts unused entries, oldest first, until `wanted` bytes are free. True if any went.

        An entry that another server has mapped stays, since deleting it would free nothing.
        """
        has_evicted = False
        for _, _, path in self._others(building) if self._free() < wanted else ():
            if self._free() < wanted and not mapping.is_mapped(path):
                has_evicted |= _evict(path, even_if_whole=True)
        return has_evicted

    def _free(self) -> float:
        try:
            return shutil.disk_usage(self._root).free
        except OSError:
            return math.inf

    def _others(self, building: Path | None) -> list[tuple[float, int, Path]]:
        """The last use, size and path of each entry that this server does not use, oldest first."""
        paths = set(self._root.glob(f"*{_SUFFIX}")) - {building, *self._serving}
        return sorted((*_usage(path), path) for path in paths)

    def _tidy(self) -> None:
        """Deletes the scratch folders of dead servers, and seals what others could read."""
        for path in self._root.glob(f"*{_SCRATCH}"):
            with contextlib.suppress(OSError), locks.lock(path).acquire(timeout=0):
                _remove_scratch(path)
        for path in [*self._root.glob(f"*{_SUFFIX}"), *self._root.glob(f"*{_SCRATCH}")]:
            private.seal(path)
            private.seal(path.with_suffix(".lock"))

    def _reusable(
        self, path: Path, version: str, progress: Callable[[float], None]
    ) -> CacheEntry | None:
        if not (path / _MANIFEST).exists():
            return None
        with contextlib.suppress(OSError, ValueError):
            checksum, _, text = (path / _MANIFEST).read_text().partition("\n")
            manifest: dict[str, Any] = json.loads(text)
            if checksum == _digest(manifest):
                if manifest["version"] != version:
                    return None
                mapped = mapping.MappedFiles(path, manifest["files"])
                if mapped.match(manifest["files"], progress):
                    (path / _MANIFEST).touch()
                    return CacheEntry(manifest["layout"], manifest["places"], mapped, reused=True)
        log.warning("The cache entry %s is damaged and will be rebuilt.", path)
        return None

    def _build(
        self, path: Path, version: str, build: Callable[[FolderWriter], dict[str, Any]]
    ) -> CacheEntry:
        shutil.rmtree(path, ignore_errors=True)
        self._serving.pop(path, None)
        path.mkdir(private.FOLDER)
        room = written = 0
        next_look = 0.0

        def claim(size: int) -> None:
            nonlocal room, written, next_look
            written += size
            if written > room:
                room = self.room(written, path)
            if written > room:
                raise LimitError(
                    f"It does not fit the cache limit of {human(self._limit)}. If it is Parquet, "
                    'serve it with the dataset setting mode = "stream". Otherwise raise '
                    "--cache-limit, or keep fewer columns with `columns`."
                )
            if written > next_look:
                self.free_disk(size + _LEAST_STEP + written * (1 - DISK_SHARE), path)
                next_look = written + min(max((self._free() - size) / 2, _LEAST_STEP), _MOST_STEP)

        try:
            folder = FolderWriter(path, claim)
            layout = build(folder)
            places, mapped = folder.finish(_MAX_FILES)
            manifest = {
                "version": version,
                "layout": layout,
                "places": places,
                "files": folder.checksums(),
            }
            private.write(path / _MANIFEST, f"{_digest(manifest)}\n{json.dumps(manifest)}".encode())
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        return CacheEntry(layout, places, mapped, reused=False)


def _evict(path: Path, *, even_if_whole: bool) -> bool:
    """Deletes an entry, unless a server is building or verifying it. True if it is gone."""
    # The lock's timeout is an `OSError`, as is the refusal of another user's lock.
    with contextlib.suppress(OSError), locks.lock(path).acquire(timeout=0):
        if even_if_whole or not (path / _MANIFEST).exists():
            shutil.rmtree(path, ignore_errors=True)
    return not path.exists()


def _usage(path: Path) -> tuple[float, int]:
    """When an entry was last opened (0 if it is not whole), and its size."""
    used, size = 0.0, 0
    with contextlib.suppress(OSError):
        size = sum(file.stat().st_size for file in path.iterdir())
        used = (path / _MANIFEST).stat().st_mtime
    return used, size


def _remove_scratch(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.with_suffix(".lock").unlink()


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
