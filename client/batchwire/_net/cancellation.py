"""Cancelling a pass's gRPC calls and pauses from another thread."""

import threading
import weakref
from typing import Any

from batchwire_proto.errors import BatchwireError


class CancelledError(BatchwireError):
    """The work was called off by its own `Cancellation`."""


class Cancellation:
    """Lets one thread cancel the calls that other threads have registered, and end their pauses."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def cancel(self) -> None:
        self._event.set()
        with self._lock:
            calls = list(self._calls)
        for call in calls:
            call.cancel()

    def watch(self, call: Any) -> None:
        with self._lock:
            self._calls.add(call)
        if self._event.is_set():
            call.cancel()

    def pause(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    def check(self) -> None:
        if self._event.is_set():
            raise CancelledError("The loader was closed.")
