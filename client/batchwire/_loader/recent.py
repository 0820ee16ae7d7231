"""A loader's rates and waits over the last few seconds, across the ends of passes."""

import math
import threading
import time
from collections import deque

from batchwire._core.meter import Meter
from batchwire._core.verdict import STALL_SECONDS, Tally, Wait

# Long enough to hold several steps of a large model, so that a steady rate reads steady.
_WINDOW_SECONDS = 8.0


class RecentFigures:
    """Samples a loader's running totals, and gives their growth in the last few seconds.

    Time between passes counts as the trainer's, since the step on an epoch's last batch is in it.
    """

    def __init__(self, meter: Meter) -> None:
        self._first = self._meter = meter
        self._began = time.perf_counter()
        self._earlier_passes = Tally()
        self._samples = deque([Tally()])
        self._lock = threading.Lock()

    def follow(self, meter: Meter) -> None:
        """Adds the pass that has ended to the totals, and goes on with the next pass's `meter`."""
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
        """The totals to leave out: the wait for the very first batch, unless that was a stall."""
        start_up = self._first.start_up._replace(batches=0, rows=0, bytes=0)
        if start_up.seconds >= STALL_SECONDS:
            return Tally()
        # The little time that may be left would make a rate look huge.
        return start_up if total.seconds > 2 * start_up.seconds else start_up._replace(seconds=0.0)
