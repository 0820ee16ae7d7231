"""The cache folder: its entries, their locks, and evicting them to stay within a limit.

An *entry* is a folder of volumes that holds one dataset under one set of settings. A lock for each
entry lets servers share the cache. Entries are private to the user who built them, whose id is
part of their names.
"""

import contextlib
import errno
import json
import math
import os
import shutil
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import xxhash

from batchwire_service.cache import files, locks, mapping, private
from batchwire_service.core.errors import LimitError
from batchwire_service.core.sizes import human

T = TypeVar("T")

# An empty file, whose time says when its entry was last opened whole.
_USED = "used"
_SUFFIX, _SCRATCH = ".entry", ".scratch"
# The share of the disk's room that the cache plans to take. The rest is left for other programs.
DISK_SHARE = 0.9
# The disk is measured again after so many bytes: the least when it is nearly full.
_LEAST_STEP, _MOST_STEP = 2**16, 2**26


class CacheFullError(LimitError):
    """An entry does not fit the cache's limit."""


class Entry:
    """One entry of the cache, while its lock is held. It counts the bytes that it takes."""

    def __init__(self, store: "CacheStore", path: Path) -> None:
        self.path, self._store = path, store
        self._size, self._room, self._next_look = _size(path), 0, 0.0
        self._lock = threading.Lock()

    def folders(self) -> list[Path]:
        """The paths in the entry. Each is a volume, or something that a failed start left."""
        return [path for path in self.path.glob("*") if path.name != _USED]

    def recount(self) -> None:
        """Measures the entry again, after files have been deleted that no claim gave back."""
        self._size = _size(self.path)

    def claim(self, size: int) -> None:
        """Makes room for more bytes, or raises if the limit has none. Any thread may call it."""
        with self._lock:
            self._size += size
            if size > 0 and not self._is_within_limit(self._size):
                raise CacheFullError(
                    f"It does not fit the cache limit of {human(self._store.limit)}. If it is "
                    'Parquet, serve it with the dataset setting mode = "stream". Otherwise raise '
                    "--cache-limit, or keep fewer columns with `columns`."
                )
            if size > 0 and self._size > self._next_look:
                self._store.free_disk(size + _LEAST_STEP + self._size * (1 - DISK_SHARE), self.path)
                step = min(max((self._store.free() - size) / 2, _LEAST_STEP), _MOST_STEP)
                self._next_look = self._size + step

    def has_room(self, size: int) -> bool:
        """Whether the limit and the disk allow so many more bytes, after evicting."""
        self._store.free_disk(size / DISK_SHARE, self.path)
        return self._is_within_limit(self._size + size) and size <= self._store.free() * DISK_SHARE

    def _is_within_limit(self, size: int) -> bool:
        if size > self._room:
            self._room = self._store.room(size, self.path)
        return size <= self._room


class CacheStore:
    """A server's cache folder, which it keeps within a limit."""

    def __init__(self, root: Path, limit: int) -> None:
        self._root, self.limit = root.expanduser(), limit
        # The size of each entry that this server uses, and so never evicts.
        self._serving: dict[Path, int] = {}
        self._scratch: Path | None = None
        self._cleanup = contextlib.ExitStack()
        self._tidy()

    def open(self, identity: object, work: Callable[[Entry], T], waiting: Callable[[], None]) -> T:
        """Runs `work` on the entry for `identity`, under its lock, and then counts it as served.

        If the disk fills and evicting helps, `work` is run again. An entry that has never been
        whole is deleted if there is no room to finish it.
        """
        path = self.path_of(identity, _SUFFIX)
        while True:
            try:
                with locks.held(path, waiting):
                    return self._work_on(path, work)
            except OSError as error:
                if not is_full(error) or not self.free_disk(math.inf, path):
                    raise files.unwritable(self._root, error) from error

    def _work_on(self, path: Path, work: Callable[[Entry], T]) -> T:
        self._serving.pop(path, None)
        private.make_folder(path)
        try:
            result = work(Entry(self, path))
            (path / _USED).touch(private.FILE)
        except BaseException as error:
            if not (path / _USED).exists() and (is_full(error) or not any(path.glob("*"))):
                shutil.rmtree(path, ignore_errors=True)
            raise
        self._serving[path] = _size(path)
        return result

    def path_of(self, identity: object, suffix: str) -> Path:
        """The path in the cache for `identity`, which is the same for all this user's servers."""
        return self._root / (digest([os.geteuid(), identity]) + suffix)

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
        room = self.limit - sum(self._serving.values()) - sum(size for _, size, _ in others)
        for _, size, path in others:
            if room < needed and _evict(path):
                room += size
        return room

    def free_disk(self, wanted: float, building: Path | None = None) -> bool:
        """Evicts unused entries, oldest first, until `wanted` bytes are free. True if any went.

        An entry that another server has mapped stays, since deleting it would free nothing.
        """
        has_evicted = False
        for _, _, path in self._others(building) if self.free() < wanted else ():
            if self.free() < wanted and not mapping.is_mapped(path):
                has_evicted |= _evict(path)
        return has_evicted

    def free(self) -> float:
        """The bytes that the disk has left."""
        try:
            return shutil.disk_usage(self._root).free
        except OSError:
            return math.inf

    def _others(self, building: Path | None) -> list[tuple[float, int, Path]]:
        """The last use, size and path of each entry that this server does not use, oldest first."""
        paths = set(self._root.glob(f"*{_SUFFIX}")) - {building, *self._serving}
        return sorted((_last_use(path), _size(path), path) for path in paths)

    def _tidy(self) -> None:
        """Deletes the scratch folders of dead servers, and seals what others could read."""
        for path in self._root.glob(f"*{_SCRATCH}"):
            with contextlib.suppress(OSError), locks.lock(path).acquire(timeout=0):
                _remove_scratch(path)
        for path in [*self._root.glob(f"*{_SUFFIX}"), *self._root.glob(f"*{_SCRATCH}")]:
            private.seal(path)
            private.seal(path.with_suffix(".lock"))


def is_full(error: BaseException) -> bool:
    """Whether an error is for lack of room. A quota or a temporary copy can use it up unseen."""
    is_disk = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_disk or isinstance(error, CacheFullError)


def _evict(path: Path) -> bool:
    """Deletes an entry, unless a server is working on it. True if it is gone."""
    # The lock's timeout is an `OSError`, as is the refusal of another user's lock.
    with contextlib.suppress(OSError), locks.lock(path).acquire(timeout=0):
        shutil.rmtree(path, ignore_errors=True)
    return not path.exists()


def _last_use(path: Path) -> float:
    """When an entry was last opened, or 0 if it has never been whole."""
    with contextlib.suppress(OSError):
        return (path / _USED).stat().st_mtime
    return 0


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return 0


def _remove_scratch(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.with_suffix(".lock").unlink()


def digest(value: object) -> str:
    """A hash of any value that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
