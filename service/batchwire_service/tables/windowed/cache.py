"""Stream mode's cache of windows on disk, which all streams share and which is bounded in bytes.

A *window* is some row groups, decoded into the cache's layout. A stream *pins* a window only while
it gathers one frame, so a stalled trainer holds no disk. Between frames the stream has a *lease*,
which keeps read-ahead from evicting its windows. A window that a stream is waiting for may evict a
leased one: at once if the leased one is idle, and otherwise after a while.
"""

import contextlib
import itertools
import logging
import math
import resource
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_proto.order.windowed import RangeMap
from batchwire_service.cache import mapping
from batchwire_service.cache.rows import CachedColumns, CachedRows
from batchwire_service.cache.store import DISK_SHARE, CacheStore
from batchwire_service.core.errors import LimitError, StoppingError
from batchwire_service.core.sizes import human

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# A loader with several replicas makes many short calls. Each one's lease lasts until the next.
_LINGER_SECONDS = 1
_IDLE_SECONDS, _PATIENCE_SECONDS = 2, 5
# Each file is a mapping, of which Linux allows a process 65,530.
_MAX_FILES = 16_384
# It is also a descriptor, and connections need most of those.
_DESCRIPTOR_SHARE = 1 / 16


class Filler(Protocol):
    """A dataset's rows, as the cache sees them: something that can write a window to disk."""

    def fill(self, window: "Window", windows: "WindowCache") -> "WindowContent": ...


class WindowKey(NamedTuple):
    """Identifies a window by its dataset, its row groups and its columns.

    Attributes:
        packed: The sorted numbers of the row groups, as bytes, which are quick to hash.
    """

    filler: Filler
    packed: bytes
    columns: frozenset[str]

    @property
    def groups(self) -> Indices:
        return np.frombuffer(self.packed, np.int64)


@dataclass
class WindowContent:
    """The rows of a filled window.

    Attributes:
        local: Maps the dataset's row numbers to those of `table`.
        files: How many mapped files the window takes.
    """

    table: CachedRows
    local: RangeMap
    files: int
    projections: dict[tuple[str, ...], CachedColumns] = field(default_factory=dict)

    def projection(self, names: tuple[str, ...]) -> CachedColumns:
        if names not in self.projections:
            self.projections[names] = CachedColumns(self.table, names)
        return self.projections[names]


@dataclass(eq=False)
class Window:
    """The cache's entry for one window, from the start of its filling until it is deleted.

    Attributes:
        size: The bytes of disk that are reserved for it.
        written: The bytes that it has taken so far.
        own: Its row groups that no later window has copied. With none left, it may be dropped.
        pins: How many threads are reading it or waiting for it.
    """

    key: WindowKey
    number: int
    path: Path
    own: set[int]
    used: float = field(default_factory=time.monotonic)
    size: int = 0
    written: int = 0
    pins: int = 0
    served_rows: int = 0
    content: WindowContent | None = None
    error: BaseException | None = None
    evicted: bool = False


@dataclass(eq=False)
class Lease:
    """The windows that a stream is using or will use next. Read-ahead does not evict them."""

    keys: tuple[WindowKey, ...] = ()
    until: float = math.inf

    def end(self) -> None:
        """Lets the lease expire shortly, so that it lasts until the same loader's next call."""
        self.until = time.monotonic() + _LINGER_SECONDS


class _EvictedError(Exception):
    """A window was evicted while it was being filled, so the filling must stop."""


class WindowCache:
    """All of a server's windows. Fills them on demand, and evicts them to stay within the disk."""

    def __init__(self, store: CacheStore, stopping: threading.Event) -> None:
        self.store = store
        self.stopping = stopping
        self._room = 0
        self._windows: dict[WindowKey, Window] = {}
        # Evicted, but their disk is free only once a thread has deleted them.
        self._leaving: set[Window] = set()
        self._leases: set[Lease] = set()
        self._numbers = itertools.count()
        self._warned = False
        # Every gather takes it, so nothing is deleted while it is held.
        self._changed = threading.Condition()
        self._making_room = threading.Lock()

    def bytes_of(self, filler: Filler) -> int:
        """The disk that is reserved for one dataset's windows."""
        with self._changed:
            return sum(w.size for w in self._windows.values() if w.key.filler is filler)

    def lease(self) -> Lease:
        with self._changed:
            now = time.monotonic()
            self._leases = {lease for lease in self._leases if lease.until > now}
            self._leases.add(lease := Lease())
        return lease

    def read_ahead(self, key: WindowKey) -> None:
        """Starts filling a window in the background, unless it is cached or being filled."""
        if key not in self._windows:
            with self._changed:
                if key not in self._windows:
                    self._start(key)

    @contextlib.contextmanager
    def pinned(
        self, key: WindowKey, check: Callable[[], None]
    ) -> Iterator[tuple[Window, WindowContent]]:
        """Waits until a window is filled, and keeps it from eviction within the context.

        `check` is called during the wait, and may raise to give up.
        """
        window, content = self._pin(key, check)

        def is_intact() -> bool:
            if content.table.is_intact():
                return True
            log.warning("The cache in %s was written to, and will be rebuilt.", window.path)
            with self._changed:
                self._evict(window)
            return False

        try:
            with mapping.Guard(is_intact, window.used):
                yield window, content
        finally:
            with self._changed:
                window.pins -= 1
                window.used = time.monotonic()

    def donors(self, key: WindowKey) -> dict[int, Window]:
        """Maps each of the key's row groups that is cached already to the window to copy from."""
        wanted = set(key.groups.tolist())
        with self._changed:
            return {
                group: window
                for window in self._windows.values()
                if window.content and window.key.filler is key.filler
                if window.key.columns >= key.columns
                for group in window.own & wanted
            }

    @contextlib.contextmanager
    def borrowed(self, donor: Window) -> Iterator[WindowContent | None]:
        """Pins a window while one chunk is copied from it. Gives None if it has been evicted."""
        with self._changed:
            donor.pins += 1
            content = donor.content
        try:
            yield content
        finally:
            with self._changed:
                donor.pins -= 1

    def check(self, window: Window) -> None:
        """Raises if the filling of `window` should stop: it was evicted, or the server stops."""
        if self.stopping.is_set():
            raise StoppingError
        if window.evicted:
            raise _EvictedError

    def reserve(self, window: Window, size: int) -> None:
        """Reserves `size` bytes of disk for a window, evicting others or waiting as needed.

        Raises `LimitError` if the window alone is too large for the disk or for --cache-limit.
        """
        began = time.monotonic()
        with self._changed:
            while size > window.size:
                self.check(window)
                others = [w for w in (*self._windows.values(), *self._leaving) if w is not window]
                needed = size + sum(other.size for other in others)
                if needed <= min(self._room, self._disk_room([window, *others])):
                    window.size = size
                elif self._leaving:
                    self._changed.wait(_TICK_SECONDS)
                elif spare := self._victim(window, others, 0):
                    self._evict(spare)
                else:
                    room = self._room = self._make_room(needed, [window, *others])
                    _check_fits(size, disk := self._disk_room([window, *others]), room)
                    if needed > min(room, disk):
                        self._press(window, others, time.monotonic() - began)

    def measure_room(self) -> None:
        """Asks the store again how many bytes --cache-limit leaves for windows."""
        with self._changed:
            self._room = self._make_room(0, [])

    def _make_room(self, needed: int, windows: list[Window]) -> int:
        """Evicts unused entries until `needed` bytes of windows fit. Gives the limit's room."""
        wanted = needed / DISK_SHARE - sum(window.written for window in windows)
        # Deleting other datasets' entries is slow, so gathers go on meanwhile.
        self._changed.release()
        try:
            with self._making_room:
                self.store.free_disk(wanted)
                return self.store.room(needed)
        finally:
            self._changed.acquire()

    def _disk_room(self, windows: list[Window]) -> float:
        """The bytes that the disk has for all windows now, which may be under --cache-limit."""
        return DISK_SHARE * (self.store.free() + sum(window.written for window in windows))

    def _press(self, window: Window, others: list[Window], waited: float) -> None:
        """Takes one step towards room for `window` in a full cache: evicts another, or waits.

        If no stream wants `window` any more, that window itself is evicted.
        """
        urgency = 0 if not window.pins else 2 if waited > _PATIENCE_SECONDS else 1
        if victim := self._victim(window, others, urgency):
            if urgency == 2 and not self._warned:
                self._warned = True
                log.warning(
                    "Trainers need more windows at once than the cache holds, so some are read "
                    "again and again. Raise --cache-limit, or make room on its disk."
                )
            self._evict(victim)
        elif not window.pins and window.key not in self._leased():
            self._evict(window)
        else:
            self._changed.wait(_TICK_SECONDS)

    def _victim(self, asker: Window, others: list[Window], urgency: int) -> Window | None:
        """The best window to evict for `asker`, or None if `urgency` allows none.

        Urgency 0 takes only windows without a lease, and 1 also leased ones that are idle. Urgency
        2 takes any that is not pinned, and a newer one that is still being filled.
        """
        leased, now = self._leased(), time.monotonic()

        def resistance(window: Window) -> int:
            if window.pins:
                # Of two that are awaited and half filled, the older wins, so one always ends.
                return 2 if not window.content and window.number > asker.number else 3
            if window.key not in leased:
                return 0
            return 1 if not window.served_rows or now - window.used > _IDLE_SECONDS else 2

        able = [w for w in others if w.size and resistance(w) <= urgency]
        return min(able, key=lambda w: (resistance(w), bool(w.own), w.used), default=None)

    def _leased(self) -> set[WindowKey]:
        now = time.monotonic()
        return {key for lease in self._leases if lease.until > now for key in lease.keys}

    def _pin(self, key: WindowKey, check: Callable[[], None]) -> tuple[Window, WindowContent]:
        with self._changed:
            while True:
                window = self._windows.get(key)
                # What failed earlier may work now.
                if window is None or window.error:
                    window = self._start(key)
                window.pins += 1
                try:
                    while not (window.content or window.error or window.evicted):
                        check()
                        self._changed.wait(_TICK_SECONDS)
                except BaseException:
                    window.pins -= 1
                    raise
                if window.content:
                    return window, window.content
                if window.error:
                    raise window.error

    def _start(self, key: WindowKey) -> Window:
        self._tidy()
        number = next(self._numbers)
        path = self.store.scratch() / str(number)
        self._windows[key] = window = Window(key, number, path, set(key.groups.tolist()))
        threading.Thread(target=self._fill, args=(window,), name="batchwire-window").start()
        return window

    def _fill(self, window: Window) -> None:
        """Fills a window, on its own thread. Deletes its files if that fails or it is evicted."""
        try:
            content = window.key.filler.fill(window, self)
        except BaseException as error:
            content = None
            window.error = None if isinstance(error, _EvictedError) else error
        with self._changed:
            if content and not window.evicted:
                window.content, window.size = content, content.table.cache_bytes
                for other in self._windows.values():
                    if other is not window and other.key[::2] == window.key[::2]:
                        other.own -= window.own if other.content else set()
                self._changed.notify_all()
                return
        del content
        self._delete(window, [])

    def _delete(self, window: Window, mapped: list[WindowContent | None]) -> None:
        """Unmaps a window's content and deletes its files. Both are slow, so no lock is held."""
        mapped.clear()
        shutil.rmtree(window.path, ignore_errors=True)
        with self._changed:
            window.size = window.written = 0
            self._leaving.discard(window)
            self._changed.notify_all()

    def _tidy(self) -> None:
        """Evicts windows that failed or were wholly copied, and old ones if files run short."""
        leased = self._leased()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(_MAX_FILES, descriptors * _DESCRIPTOR_SHARE if descriptors > 0 else math.inf)
        files = sum(w.content.files for w in self._windows.values() if w.content)
        for window in sorted(self._windows.values(), key=lambda w: w.used):
            spare = window.content and not window.pins and (not window.own or files > most)
            if window.key not in leased and (window.error or spare):
                files -= window.content.files if window.content else 0
                self._evict(window)

    def _evict(self, window: Window) -> None:
        """Takes a window out of the cache. Another thread deletes its files."""
        if self._windows.get(window.key) is window:
            del self._windows[window.key]
            window.evicted = True
            self._leaving.add(window)
            if window.content or window.error:
                mapped, window.content = [window.content], None
                threading.Thread(
                    target=self._delete, args=(window, mapped), name="batchwire-delete"
                ).start()
            self._changed.notify_all()


def _check_fits(size: int, disk: float, room: int) -> None:
    """Raises if one window is larger than the room on the disk, or that under the limit."""
    if size > disk:
        raise LimitError(
            f"A window decodes to over {human(disk)}, the room on the cache's disk. Make room "
            "there, choose another folder with --cache-dir, or lower the dataset setting `window`."
        )
    if size > room:
        raise LimitError(
            f"A window decodes to over {human(room)}, the room under --cache-limit. "
            "Raise that, or lower the dataset setting `window`."
        )
