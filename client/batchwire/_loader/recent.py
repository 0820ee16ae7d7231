"""A loader's figures over the last few seconds, whichever passes those fell in."""

import math
import threading
import time
from collections import deque

from batchwire._core.meter import Meter
from batchwire._core.verdict import STALL_SECONDS, Tally, Wait

# Long enough to hold several steps of a large model, so that a steady rate reads steady.
_WINDOW_SECONDS = 8.0


class RecentFigures:
    """Samples a loader's running totals, and gives what they gained in the last few seconds.

    Time between passes counts as the trainer's own: it holds the step on each epoch's last batch.
    """

    def __init__(self, meter: Meter) -> None:
        self._first = self._meter = meter
        self._began = time.perf_counter()
        self._earlier_passes = Tally()
        self._samples = deque([Tally()])
        self._lock = threading.Lock()

    def follow(self, meter: Meter) -> None:
        """The last pass has ended, and `meter` counts the next."""
        with self._lock:
            total, _ = self._total()
            self._earlier_passes, self._meter = total, meter
            # Nothing was sampled in a long pause, and the window now begins within it.
            if (start := total.seconds - _WINDOW_SECONDS) > self._samples[-1].seconds:
                moments = (start + second for second in range(math.ceil(_WINDOW_SECONDS)))
                self._samples = deque(total._replace(seconds=moment) for moment in moments)

    def sample(self) -> tuple[Tally, Wait | None, bool]:
        """The recent figures, the wait under way, and whether any batch was ever delivered."""
        with self._lock:
            (total, wait), samples = self._total(), self._samples
            while len(samples) > 1 and samples[1].seconds <= total.seconds - _WINDOW_SECONDS:
                samples.popleft()
            base = samples[0] if samples[0].seconds else self._excused(total)
            samples.append(total)
            return total.minus(base), wait, bool(total.batches)

    def _total(self) -> tuple[Tally, Wait | None]:
        tally, wait = self._meter.read()
        total = self._earlier_passes.plus(tally)
        return total._replace(seconds=time.perf_counter() - self._began), wait

    def _excused(self, total: Tally) -> Tally:
        """Every loader waits for its very first batch. Unless that is a stall, it is left out."""
        start_up = self._first.start_up._replace(batches=0, rows=0, bytes=0)
        if start_up.seconds >= STALL_SECONDS:
            return Tally()
        # The little time that may be left would make a rate look huge.
        return start_up if total.seconds > 2 * start_up.seconds else start_up._replace(seconds=0.0)
