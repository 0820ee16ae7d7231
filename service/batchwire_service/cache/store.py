"""The cache folder: finding, building and evicting entries.

An entry is whole only if it has a manifest, which is written last and holds the checksum of every
file. They are all verified before an entry is reused, so neither a kill nor a power cut nor a bad
disk can get a wrong row served. A lock for each entry lets servers share the folder.
"""

import contextlib
import json
import logging
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import xxhash

from batchwire_service.cache import files, locks
from batchwire_service.cache.files import CacheEntry, FolderWriter
from batchwire_service.core.errors import LimitError
from batchwire_service.core.sizes import human

log = logging.getLogger(__name__)

# Raise it when the layout, or what a reader makes of a file, changes. Old entries are rebuilt.
FORMAT = 5

_MANIFEST = "manifest"
_SUFFIX, _SCRATCH = ".entry", ".scratch"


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

    def open(
        self,
        identity: object,
        stamp: object,
        build: Callable[[FolderWriter], dict[str, Any]],
        progress: Callable[[float], None],
    ) -> CacheEntry:
        """The entry for `identity`, built anew unless it was last built with this `stamp`."""
        path = self._root / (_digest(identity) + _SUFFIX)
        version = _digest([FORMAT, stamp])
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with locks.held(path, lambda: progress(0)):
                manifest = self._reusable(path, version, progress)
                reused = manifest is not None
                manifest = manifest or self._build(path, version, build)
                self._serving[path] = sum(size for size, _ in manifest["files"].values())
                self._versions[path] = version
                return _mapped(path, manifest, reused=reused)
        except OSError as error:
            raise files.unwritable(self._root, error) from error

    def reopen(self, identity: object, progress: Callable[[float], None]) -> CacheEntry | None:
        """The entry as this server last opened it, if it has, and if its checksums still hold."""
        path = self._root / (_digest(identity) + _SUFFIX)
        if version := self._versions.get(path):
            with contextlib.suppress(OSError), locks.held(path, lambda: progress(0)):
                if manifest := self._reusable(path, version, progress):
                    return _mapped(path, manifest, reused=True)
        return None

    def scratch(self) -> Path:
        """A folder of this server's own. It is deleted on `close`, or else by the next server."""
        if self._scratch is None:
            path = self._root / (uuid.uuid4().hex + _SCRATCH)
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                for other in self._root.glob(f"*{_SCRATCH}"):
                    with (
                        contextlib.suppress(filelock.Timeout),
                        locks.lock(other).acquire(timeout=0),
                    ):
                        _remove_scratch(other)
                self._cleanup.enter_context(locks.lock(path))
                self._cleanup.callback(_remove_scratch, path)
                path.mkdir()
            except OSError as error:
                raise files.unwritable(self._root, error) from error
            self._scratch = path
        return self._scratch

    def hold(self, size: int) -> None:
        """Counts bytes that stay in the scratch folder against the limit."""
        self._serving[self.scratch()] = self._serving.get(self.scratch(), 0) + size

    def close(self) -> None:
        self._cleanup.close()

    def _reusable(
        self, path: Path, version: str, progress: Callable[[float], None]
    ) -> dict[str, Any] | None:
        if not (path / _MANIFEST).exists():
            return None
        with contextlib.suppress(OSError, ValueError):
            checksum, _, text = (path / _MANIFEST).read_text().partition("\n")
            manifest: dict[str, Any] = json.loads(text)
            if checksum == _digest(manifest):
                if manifest["version"] != version:
                    return None
                if files.is_intact(path, manifest["files"], progress):
                    (path / _MANIFEST).touch()
                    return manifest
        log.warning("The cache entry %s is damaged and will be rebuilt.", path)
        return None

    def _build(
        self, path: Path, version: str, build: Callable[[FolderWriter], dict[str, Any]]
    ) -> dict[str, Any]:
        shutil.rmtree(path, ignore_errors=True)
        self._serving.pop(path, None)
        path.mkdir()
        room = written = 0

        def claim(size: int) -> None:
            nonlocal room, written
            written += size
            if written > room:
                room = self.room(written, path)
            if written > room:
                raise LimitError(
                    f"It does not fit the cache limit of {human(self._limit)}. If it is Parquet, "
                    'serve it with the dataset setting mode = "stream". Otherwise raise '
                    "--cache-limit, or keep fewer columns with `columns`."
                )

        try:
            folder = FolderWriter(path, claim)
            manifest = {"version": version, "layout": build(folder), "files": folder.checksums()}
            (path / "pending").write_text(f"{_digest(manifest)}\n{json.dumps(manifest)}")
            (path / "pending").rename(path / _MANIFEST)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        return manifest

    def room(self, needed: int, building: Path | None = None) -> int:
        """Evict the entries used longest ago until `needed` fits. Returns the room there is."""
        paths = set(self._root.glob(f"*{_SUFFIX}")) - {building, *self._serving}
        others = {path: _usage(path) for path in paths}
        room = self._limit - sum(self._serving.values()) - sum(size for _, size in others.values())
        for path, (used, size) in sorted(others.items(), key=lambda item: item[1]):
            # What a killed server left half-written goes even if there is room.
            if room < needed or not used:
                with contextlib.suppress(filelock.Timeout), locks.lock(path).acquire(timeout=0):
                    if used or not (path / _MANIFEST).exists():
                        shutil.rmtree(path, ignore_errors=True)
                        room += size
        return room


def _mapped(path: Path, manifest: dict[str, Any], *, reused: bool) -> CacheEntry:
    buffers = files.map_files(path, manifest["files"])
    check = files.ModificationCheck(path.absolute() / name for name in buffers)
    return CacheEntry(manifest["layout"], buffers, reused, check, f"{path.absolute()}/")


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
