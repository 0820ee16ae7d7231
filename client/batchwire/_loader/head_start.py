"""Receiving the start of the next epoch while the trainer finishes this one.

It is one short call that ends with the pass, so no stream outlives a loop. The frames are kept as
they came: `collate_fn` never runs for an epoch that is not asked for.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from batchwire._core.frames import Frame, Frames
from batchwire._core.meter import Meter
from batchwire._data.source import Source
from batchwire_proto import steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import LARGEST_BODY
from batchwire_proto.steps import Runs

# Gives the frames of some runs of an epoch, and counts them in the meter.
Receive = Callable[[int, list[Runs], Meter], Frames]


class HeadStart:
    """Keeps the first frames of the next epoch. Those fit one seed, so a new state drops them."""

    def __init__(self, source: Source[Any]) -> None:
        self._row_bytes = source.routing.row_bytes
        at_once = (segment.description.rows_at_once for segment in source.routing.segments)
        self._min_rows = min(filter(None, at_once), default=0) or int(
            LARGEST_BODY / self._row_bytes
        )
        self._kept: tuple[int, list[Runs], deque[Frame], Meter] | None = None

    def fetch(self, receive: Receive, epoch: int, runs: list[Runs], limit: int) -> None:
        """Keeps the first batch, or a frame of small ones, as far as it comes and fits `limit`.

        A failure is left for that epoch to meet.
        """
        rows, meter, frames = max(runs[0].length, self._min_rows), Meter(), deque[Frame]()
        # The first rows may be far larger than the mean.
        room = min(limit, 2 * rows * self._row_bytes)
        coming = receive(epoch, steps.first(runs, rows), meter)
        with contextlib.suppress(BatchwireError), contextlib.closing(coming):
            while room > 0 and (frame := next(coming, None)) is not None:
                frames.append(frame.owned())
                room -= frame.nbytes
        self._kept = (epoch, runs, frames, meter) if frames else None

    def frames(self, receive: Receive, epoch: int, runs: list[Runs], meter: Meter) -> Frames:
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
