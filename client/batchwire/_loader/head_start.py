"""Receiving the start of the next epoch while the trainer finishes this one.

It is one short call that ends with the pass, so no stream outlives a loop. The frames are kept as
they came: `collate_fn` never runs for an epoch that is not asked for.
"""

import contextlib
from collections import deque

from batchwire._core.frames import Frame, Frames
from batchwire._core.meter import Meter
from batchwire._data import reading
from batchwire._data.cursor import Cursor
from batchwire._data.source import Source
from batchwire._net.options import ReadOptions
from batchwire_proto import steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import LARGEST_BODY
from batchwire_proto.steps import Runs


class HeadStart:
    """Keeps the first frames of the next epoch. They fit only the cursor that asked for them."""

    def __init__(self) -> None:
        self._kept: tuple[Cursor, int, list[Runs], deque[Frame], Meter] | None = None

    def fetch(self, cursor: Cursor, options: ReadOptions, epoch: int, runs: list[Runs]) -> None:
        """Receives an epoch's first batch, or a frame of small ones, as far as the budget allows.

        A failure is left for that epoch to meet.
        """
        source: Source = cursor.source
        row_bytes, meter, frames = source.routing.row_bytes, Meter(), deque[Frame]()
        at_once = (segment.description.rows_at_once for segment in source.routing.segments)
        least = min(filter(None, at_once), default=0) or int(LARGEST_BODY / row_bytes)
        rows = max(runs[0].length, least)
        # The first rows may be far larger than the mean.
        room = min(options.buffers.batches, 2 * rows * row_bytes)
        coming = reading.frames(cursor, options, epoch, steps.first(runs, rows), meter)
        with contextlib.suppress(BatchwireError), contextlib.closing(coming):
            while room > 0 and (frame := next(coming, None)) is not None:
                frames.append(frame.owned())
                room -= frame.nbytes
        self._kept = (cursor, epoch, runs, frames, meter) if frames else None

    def frames(
        self, cursor: Cursor, options: ReadOptions, epoch: int, runs: list[Runs], meter: Meter
    ) -> Frames:
        """All the frames of `runs`, beginning with any that were kept for just these."""
        kept, self._kept = self._kept, None
        if kept and kept[:3] == (cursor, epoch, runs):
            frames, counted = kept[3:]
            meter.received_rows += counted.received_rows
            meter.received_bytes += counted.received_bytes
            runs = steps.skip(runs, sum(frame.rows for frame in frames))
            while frames:
                yield frames.popleft()
        del kept
        yield from reading.frames(cursor, options, epoch, runs, meter)
