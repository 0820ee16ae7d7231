"""Waiting for a server that is down or full."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from batchwire._net.cancellation import Cancellation
from batchwire_proto.errors import BatchwireError

log = logging.getLogger("batchwire")

_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.5
_WARN_EVERY_SECONDS = 60


def pauses(longest: float = _MAX_PAUSE) -> Iterator[float]:
    """Seconds that double each time."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, longest)


class Backoff:
    """Backs off between tries, and gives up after `timeout` seconds without progress."""

    def __init__(self, timeout: float, cancellation: Cancellation | None = None) -> None:
        self.cancellation = cancellation or Cancellation()
        self._timeout = timeout
        self._logged: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._pauses = pauses()

    def left(self) -> float:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        return self._deadline - time.monotonic()

    def wait(self, problem: str, detail: str, remedy: str) -> None:
        self.cancellation.pause(max(0, min(next(self._pauses), self.left())))
        if self.left() <= 0:
            raise BatchwireError(
                f"{problem} ({detail}). Gave up after {self._timeout:g} s. {remedy}"
            )
        if problem not in self._logged:
            self._logged.add(problem)
            log.warning("%s (%s). Waiting for it.", problem, detail)

    def wait_for_preparing(self, server: str, dataset: str, fraction: float) -> None:
        remedy = "It made no progress in that time: see its log, or raise timeout=."
        self.wait(f"{server} is still preparing {dataset!r}", f"{fraction:.0%} done", remedy)


@dataclass
class Admission:
    """What all the Reads of one loader share about full servers.

    Attributes:
        granted: The loader has received some row, in this pass or an earlier one.
        quiet_until: The earliest time for another warning, since it may make hundreds of calls.
    """

    granted: bool = False
    quiet_until: float = 0.0


class FullServerWait:
    """Decides how long a loader waits when every server that it could read from is full.

    Unless it is `patient`, a loader that has never had a row does not wait. One that has may find
    its place taken between two calls.
    """

    def __init__(
        self, servers: str, timeout: float, admission: Admission, *, patient: bool
    ) -> None:
        self._servers, self._timeout, self._admission = servers, timeout, admission
        self._patient = patient
        self._since: float | None = None

    def admitted(self) -> None:
        self._since, self._admission.granted = None, True

    def refused(self, error: BatchwireError, *, several: bool) -> None:
        """Notes that there is still no room. Raises if it is time to give up."""
        who = f"{'Every replica' if several else 'The server'} at {self._servers}"
        if not self._patient and not self._admission.granted:
            raise error
        now = time.monotonic()
        self._since = self._since or now
        if now - self._since > self._timeout:
            raise BatchwireError(f"{who} was full for {self._timeout:g} s. {error}") from error
        if now >= self._admission.quiet_until:
            self._admission.quiet_until = now + _WARN_EVERY_SECONDS
            log.warning("%s is full. Waiting for room. %s", who, error)
