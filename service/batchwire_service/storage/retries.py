"""Trying again after a transient error, until the attempts run out or the server stops."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from batchwire_service.core.errors import StoppingError, UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")

# The pauses between ten attempts add up to about 16 s, which outlasts a store's restart.
_ATTEMPTS = 10
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 5
# A few 503s are a store's normal way to pace its clients, and not worth a line in the log.
_QUIET_ATTEMPTS = 3
_SECONDS_BETWEEN_WARNINGS = 10
# The Hugging Face Hub counts requests in windows of five minutes.
_MAX_RATE_LIMIT_SECONDS = 300


class RateLimitedError(UnreachableError):
    """A store has refused a request as one too many, and asks for a pause of `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = min(seconds, _MAX_RATE_LIMIT_SECONDS)


class Retries:
    """The retry policy of one store. Once `stopping` is set, no request starts and pauses end."""

    def __init__(self, stopping: threading.Event) -> None:
        self.stopping = stopping
        self._next_warning = 0.0

    def run(self, request: Callable[[], T]) -> T:
        """Calls `request`, and again after each `UnreachableError` until the attempts run out."""
        attempt, seconds = 1, _FIRST_PAUSE_SECONDS
        while True:
            self.pause(0)
            try:
                return request()
            except UnreachableError as error:
                if attempt >= attempts():
                    raise
                asked = error.seconds if isinstance(error, RateLimitedError) else 0
                is_notable = attempt > _QUIET_ATTEMPTS or asked > _MAX_PAUSE_SECONDS
                if is_notable and time.monotonic() >= self._next_warning:
                    self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                    log.warning("%s Trying again.", error)
            # Requests that failed together must not all come back together.
            self.pause(asked + seconds * random.uniform(0.5, 1))
            attempt, seconds = attempt + 1, min(2 * seconds, _MAX_PAUSE_SECONDS)

    def pause(self, seconds: float) -> None:
        """Sleeps, and raises `StoppingError` as soon as the server stops."""
        if self.stopping.wait(max(0, seconds)):
            raise StoppingError


def attempts() -> int:
    """How often a request is tried in all. `AWS_MAX_ATTEMPTS` sets it for every store."""
    given = os.environ.get("AWS_MAX_ATTEMPTS", "")
    return max(1, int(given)) if given.isdecimal() else _ATTEMPTS
