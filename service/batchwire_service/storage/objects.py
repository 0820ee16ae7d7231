"""One object in a store, read by ranges and checked for changes.

Pyarrow cannot make a read conditional on a version. So the version is asked for after the bytes
have come: if it has not changed, all of the bytes belong to that version.

A listing has no ETags, only sizes and times in whole seconds. So an object is not read until the
second of its listed time has passed. Any later write then shows a later time, both to this check
and to the cache's stamp.
"""

import time
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError, UnreachableError
from batchwire_service.storage import threads
from batchwire_service.storage.base import Range, SourceFile, changed
from batchwire_service.storage.remote import Remote

# Large enough that a request's latency is a small part of its time.
PIECE_BYTES = 8 * 2**20
# How far the store's clock may be behind this machine's.
_SKEW_SECONDS = 2


@dataclass(slots=True)
class _ObjectInfo:
    """An object's ETag and handle, from when it was first opened. The handle saves requests."""

    etag: bytes | None = None
    handle: pa.NativeFile | None = None


@dataclass(frozen=True)
class RemoteObject(SourceFile):
    """An object in a store, as it was when it was listed."""

    path: str
    remote: Remote = field(compare=False, repr=False)
    _listed_at: float = field(compare=False, init=False, default_factory=time.monotonic)
    _known: _ObjectInfo = field(compare=False, init=False, default_factory=_ObjectInfo)

    def __str__(self) -> str:
        return self.remote.url_of(self.path)

    @property
    def etag(self) -> str:
        """The ETag that the first read saw. It is empty if the store has none."""
        return (self._known.etag or b"").decode()

    def read(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """Fetches the ranges, and raises if the object has changed. Adjacent ones are joined."""
        ranges = [(start, max(0, min(size, self.size - start))) for start, size in ranges]
        spans = joined(ranges)
        buffers = self.fetch(spans)
        if spans:
            self.check()
        starts, found = [start for start, _ in spans], []
        for start, size in ranges:
            i = bisect_right(starts, start) - 1
            found.append(buffers[i].slice(start - starts[i], size) if size else pa.py_buffer(b""))
        return found

    def content(self) -> bytes:
        (whole,) = self.fetch([(0, self.size)])
        # There may be millions of such files.
        self._known.handle = None
        return bytes(whole)

    def fetch(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """Fetches the ranges without checking the version. Call `check` before trusting them."""
        handle = self.handle() if ranges else None
        buffers = [pa.allocate_buffer(size) for _, size in ranges]
        requests = [
            partial(self._fill, handle, memoryview(buffer)[at - whole[0] :][:size], at)
            for whole, buffer in zip(ranges, buffers, strict=True)
            for at, size in pieces([whole])
        ]
        retried = self.remote.retries.run
        if len(requests) == 1:
            retried(requests[0])
        else:
            list(ordered_map(threads.requests, retried, requests, threads.CONNECTIONS))
        return buffers

    def handle(self) -> pa.NativeFile:
        """Opens the object, or gives the kept handle. Raises if it is not the listed version."""
        if (handle := self._known.handle) is None:
            self.remote.retries.pause(self._seconds_until_settled())
            handle = self.remote.retries.run(self._check_once)
            self._known.handle = handle if self.remote.keeps_handles else None
        return handle

    def check(self) -> None:
        """Raises if the object has changed or been deleted since it was listed."""
        self.remote.retries.run(self._check_once)

    def _seconds_until_settled(self) -> float:
        """How long to wait until a new write would show a later time than the listed one."""
        tick = self.remote.resolution_ns
        over = (self.times[0] // tick + 1) * tick / 1e9
        # Whatever the clocks say, the listed second is over one second after the listing.
        since_listing = time.monotonic() - self._listed_at
        return min(tick / 1e9 - since_listing, over + _SKEW_SECONDS - time.time())

    def _fill(self, handle: pa.NativeFile, target: memoryview, start: int) -> None:
        """Reads one range into `target`. On a failure, a changed object is reported first."""
        try:
            count = self.remote.read_into(target, handle, self.path, start)
        except DataError as error:
            # The client writes a store's explanation into `target`, and loses it if it is longer.
            if not isinstance(error, UnreachableError) or "flush response" in str(error):
                self._check_once()
            raise
        if count != len(target):
            self._check_once()
            raise UnreachableError(f"Cannot read {self}: its bytes came short. Check the store.")

    def _check_once(self) -> pa.NativeFile:
        """Opens the object anew, and raises unless it is the one that was first seen."""
        now, tick = self.remote.open(self.path), self.remote.resolution_ns
        if now is None:
            raise DataError(
                f"{self} was deleted while it was read. Put it back, or start the server again."
            )
        # Once the ETag is known, it lets the same bytes be uploaded again.
        if self._known.etag:
            same = now.etag == self._known.etag
        else:
            same = now.modified_ns // tick == self.times[0] // tick
        if not same or now.size != self.size:
            raise changed(self)
        self._known.etag = now.etag
        return now.handle


def joined(ranges: Iterable[Range], gap: int = 0) -> list[Range]:
    """Sorts ranges, drops empty ones, and joins those that are at most `gap` apart."""
    spans: list[Range] = []
    for start, size in sorted(ranges):
        if spans and size > 0 and start <= sum(spans[-1]) + gap:
            spans[-1] = spans[-1][0], max(spans[-1][1], start + size - spans[-1][0])
        elif size > 0:
            spans.append((start, size))
    return spans


def pieces(ranges: Iterable[Range]) -> list[Range]:
    """Cuts each range into equal pieces of at most `PIECE_BYTES`."""
    found = []
    for start, size in ranges:
        count = -(-size // PIECE_BYTES)
        for i in range(count):
            found.append((start + size * i // count, size * (i + 1) // count - size * i // count))
    return found
