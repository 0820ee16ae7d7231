"""Putting the frames of several routes into one order."""

from collections import deque
from collections.abc import Iterator, Mapping

from batchwire._core.frames import FrameReader, Piece, ReceivedFrame
from batchwire._core.meter import Meter
from batchwire_proto.nesting import Indices
from batchwire_proto.scatter import Scatter


class FrameQueue:
    """The rows of one route that are at hand, up to about `limit` bytes of them.

    Attributes:
        row_bytes: The mean size of a row in the latest frame.
    """

    def __init__(self, coming: Iterator[ReceivedFrame], limit: int, meter: Meter) -> None:
        self._coming, self._limit, self._meter = coming, limit, meter
        self._queued: deque[ReceivedFrame] = deque()
        self._reader = FrameReader(iter(self._queued.popleft, None), lambda frame: frame)
        self._rows = self.received_bytes = 0
        self.row_bytes = 1

    def fill(self, rows: int) -> int:
        """Receives up to this many rows, and one at least. Gives how many are at hand."""
        queued = self._queued
        while self._rows < rows and sum(frame.nbytes for frame in queued) < self._limit:
            queued.append(next(self._coming))
            self._rows += queued[-1].rows
            self.received_bytes += queued[-1].nbytes
            self._meter.note_progress()
            self.row_bytes = queued[-1].nbytes // queued[-1].rows + 1
        return self._rows

    def take(self, rows: int) -> Iterator[tuple[ReceivedFrame, int, int]]:
        self._rows -= rows
        yield from self._reader.pieces(rows)
        if rows and self._reader.start == self._reader.end:
            del self._reader.frame


def interleave(
    queues: Mapping[int, FrameQueue], slots: Mapping[int, Indices], rows: int, most_bytes: int
) -> Iterator[tuple[list[Piece], Scatter]]:
    """Yields the pieces of `rows` rows at a time, or of fewer if a queue cannot hold its part.

    Args:
        slots: For each route, the places of its rows, which rise. Together they count from 0.
        most_bytes: Ends a frame early, so that large rows are not taken from all queues at once.
    """
    left = dict(slots)
    start, total = 0, sum(map(len, slots.values()))
    while start < total:
        end = min(start + rows, total)
        for route, own in left.items():
            wanted = len(own) if end == total else int(own.searchsorted(end))
            if (ready := queues[route].fill(wanted)) < wanted:
                end = int(own[ready])
            if wanted:
                end = min(end, start + max(1, most_bytes // queues[route].row_bytes))
        pieces, places = [], []
        for route, own in left.items():
            count = len(own) if end == total else int(own.searchsorted(end))
            for frame, first, stop in queues[route].take(count):
                pieces.append((route, frame, first, stop))
                places.append(own[: stop - first] - start)
                left[route] = own = own[stop - first :]
        yield pieces, Scatter(places)
        start = end
