"""Receiving the start of the next epoch while the trainer finishes this one.

It is one short call that ends with the pass, so no stream outlives a loop. The frames are kept as
they came: `collate_fn` never runs for an epoch that is not asked for.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Generator

from batchwire._interleave import Frame
from batchwire._meter import Meter
from batchwire_proto import steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.steps import Runs

# Gives the frames of some runs of an epoch, and counts them in the meter.
Receive = Callable[[int, list[Runs], Meter], Generator[Frame, None, None]]


class HeadStart:
    """Holds for one seed and one blend, so a loader that loads a state takes a new one."""

    def __init__(self) -> None:
        self._kept: tuple[int, list[Runs], deque[Frame], Meter] | None = None

    def gain(self, receive: Receive, epoch: int, runs: list[Runs], rows: int) -> None:
        """Keeps about the first `rows` of `runs`. A failure is left for that epoch to meet."""
        meter = Meter()
        with contextlib.suppress(BatchwireError):
            self._kept = epoch, runs, deque(receive(epoch, steps.first(runs, rows), meter)), meter

    def frames(
        self, receive: Receive, epoch: int, runs: list[Runs], meter: Meter
    ) -> Generator[Frame, None, None]:
        """All the frames of `runs`, beginning with any that were kept for just these."""
        kept, self._kept = self._kept, None
        if kept and kept[:2] == (epoch, runs):
            frames, counted = kept[2:]
            meter.received_rows += counted.received_rows
            meter.received_bytes += counted.received_bytes
            runs = steps.skip(runs, sum(frame.rows for frame in frames))
            while frames:
                yield frames.popleft()
        del kept
        yield from receive(epoch, runs, meter)
