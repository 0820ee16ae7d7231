"""Waiting for a server, and calling that off."""

import logging
import threading
import time
import weakref
from typing import Any

from batchwire_proto.errors import BatchwireError

log = logging.getLogger("batchwire")

_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.5


class CancelledError(BatchwireError):
    """The work was called off by its own `Cancellation`."""


class Cancellation:
    """Lets one thread end whatever calls or pause another is in."""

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


class Backoff:
    """Backs off between tries, and gives up after `timeout` seconds without progress."""

    def __init__(self, timeout: float, cancellation: Cancellation | None = None) -> None:
        self.cancellation = cancellation or Cancellation()
        self._timeout = timeout
        self._logged: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def left(self) -> float:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        return self._deadline - time.monotonic()

    def wait(self, problem: str, detail: str, remedy: str) -> None:
        self.cancellation.pause(max(0, min(self._pause, self.left())))
        if self.left() <= 0:
            raise BatchwireError(
                f"{problem} ({detail}). Gave up after {self._timeout:g} s. {remedy}"
            )
        if problem not in self._logged:
            self._logged.add(problem)
            log.warning("%s (%s). Waiting for it.", problem, detail)
        self._pause = min(2 * self._pause, _MAX_PAUSE)
