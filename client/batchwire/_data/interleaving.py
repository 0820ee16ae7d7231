"""Putting the frames of several sources into one order, for mixtures and for shards."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchwire._core.frames import FrameReader, Frames, MixedFrame, ReceivedFrame
from batchwire._core.scatter import Scatter
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Indices

MAX_FRAME_ROWS, MAX_FRAME_BYTES = 65_536, 4 * FRAME_BYTES


class FrameQueue:
    """The rows of one source that are at hand, up to about `limit` bytes of them.

    Attributes:
        row_bytes: The mean of the latest frame.
    """

    def __init__(self, coming: Iterator[ReceivedFrame], limit: int) -> None:
        self._coming, self._limit = coming, limit
        self._queued: deque[ReceivedFrame] = deque()
        self._reader = FrameReader(iter(self._queued.popleft, None), lambda frame: frame)
        self._rows = 0
        self.row_bytes = 1

    def fill(self, rows: int) -> int:
        """Receives up to this many rows, and one at least. Gives how many are at hand."""
        queued = self._queued
        while self._rows < rows and sum(frame.nbytes for frame in queued) < self._limit:
            queued.append(next(self._coming))
            self._rows += queued[-1].rows
            self.row_bytes = queued[-1].nbytes // queued[-1].rows + 1
        return self._rows

    def take(self, rows: int) -> Iterator[tuple[ReceivedFrame, int, int]]:
        self._rows -= rows
        yield from self._reader.pieces(rows)
        if rows and self._reader.start == self._reader.end:
            del self._reader.frame


def interleave(
    queues: Sequence[FrameQueue],
    slots: Sequence[Indices],
    rows: int,
    schema: pa.Schema,
    *,
    alike: bool,
    most_bytes: int = sys.maxsize,
) -> Frames:
    """Frames of `rows`, or of fewer if they are so large that some queue cannot hold its part.

    Args:
        slots: For each source, the places of its rows, which rise. Together they count from 0.
        most_bytes: Ends a frame early, so that large rows are not taken from all queues at once.
    """
    left = {source: own for source, own in enumerate(slots) if len(own)}
    start, total = 0, sum(map(len, slots))
    while start < total:
        end = min(start + rows, total)
        for source, own in left.items():
            wanted = len(own) if end == total else int(own.searchsorted(end))
            if (ready := queues[source].fill(wanted)) < wanted:
                end = int(own[ready])
            if wanted:
                end = min(end, start + max(1, most_bytes // queues[source].row_bytes))
        pieces, places = [], []
        for source, own in left.items():
            count = len(own) if end == total else int(own.searchsorted(end))
            for frame, first, stop in queues[source].take(count):
                pieces.append((source, frame, first, stop))
                places.append(own[: stop - first] - start)
                left[source] = own = own[stop - first :]
        yield MixedFrame(end - start, pieces, Scatter(places), schema, alike)
        start = end
