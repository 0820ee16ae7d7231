"""Trying again after a passing error, until the attempts run out or the server stops."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from batchwire_service.core.errors import NotReadyError, UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")

# The pauses between ten attempts add up to about 16 s, which outlasts a store's restart.
_ATTEMPTS = 10
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 5
# A few 503s are a store's normal way to pace its clients, and not worth a line in the log.
_QUIET_ATTEMPTS = 3
_SECONDS_BETWEEN_WARNINGS = 10

_stopping = threading.Event()
_next_warning = 0.0


def give_up_when(stopping: threading.Event) -> None:
    """Once `stopping` is set, no request of this process starts, and no pause goes on."""
    global _stopping
    _stopping = stopping


def pause(seconds: float) -> None:
    if _stopping.wait(max(0, seconds)):
        raise NotReadyError("The server is stopping.")


def attempts() -> int:
    given = os.environ.get("AWS_MAX_ATTEMPTS", "")
    return max(1, int(given)) if given.isdecimal() else _ATTEMPTS


def retried(request: Callable[[], T]) -> T:
    """Calls `request` again for as long as it raises `UnreachableError`."""
    seconds = _FIRST_PAUSE_SECONDS
    for attempt in count(1):
        pause(0)
        try:
            result = request()
            break
        except UnreachableError as error:
            if attempt >= attempts():
                raise
            if attempt > _QUIET_ATTEMPTS:
                _warn(error)
        # Requests that failed together must not all come back together.
        pause(seconds * random.uniform(0.5, 1))
        seconds = min(2 * seconds, _MAX_PAUSE_SECONDS)
    return result


def _warn(error: UnreachableError) -> None:
    global _next_warning
    if time.monotonic() >= _next_warning:
        _next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
        log.warning("%s Trying again.", error)
