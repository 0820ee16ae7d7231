"""The one way in which rows are received, whatever chose them and wherever they lie.

A feed gives blocks of picks. Each block is cut into *rounds*, each round is divided among the
routes, and the scheduler has their rows sent. They are then put back in the order of the picks.
"""

import contextlib
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwire._core.frames import Frame, Frames, MixedFrame, ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._data import feeds
from batchwire._data.feeds import PICK_BYTES, Feed
from batchwire._data.interleaving import FrameQueue, interleave
from batchwire._data.routing import Routing
from batchwire._net.options import ReadOptions
from batchwire._net.route import Allowance
from batchwire._net.scheduler import Scheduler
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks
from batchwire_proto.order.plan import ORDER_VERSION
from batchwire_proto.scatter import Scatter
from batchwire_proto.steps import Runs

# Enough to hide the cost of a call, and little to wait for when a replica fails.
_TASK_BYTES, _SEGMENTS_FOR_A_TASK = 4 * FRAME_BYTES, 16
# The only server gets calls that are so many times as long, since it need not be waited out.
_LONG_CALL = 128
# A second call to a server hides the start of the next. Each further route there may add two.
_LANES, _MAX_LANES = 2, 8


class _Pace(NamedTuple):
    """How rows are asked for.

    Attributes:
        rows: The rows of one round.
        rounds: How many rounds may be under way.
        lead: The next round is asked for only once so few rows are still to be read.
        lanes: How many calls each server may get at once.
        is_direct: There is only one server, so no frame need pass through a lane.
    """

    rows: int
    rounds: int
    lead: int
    lanes: int
    allowance: Allowance
    is_direct: bool


class _Round(NamedTuple):
    """Some picks that have been asked for.

    Attributes:
        slots: The places of each route's rows. Empty if one route has all.
    """

    picks: Picks
    slots: dict[int, Indices]
    frames: dict[int, Iterator[ReceivedFrame]]


class Fetch:
    """Receives the rows that are picked from the sources of a `Routing`.

    Args:
        orders: The order of each source, which keys its rows' seeds. They differ only in `seed`.
        follows_order: The picks come from those orders, and not from a user.
    """

    def __init__(
        self,
        routing: Routing,
        orders: Sequence[pb.Order],
        options: ReadOptions,
        *,
        follows_order: bool = True,
    ) -> None:
        common = pb.ReadRequest(order=orders[0], picks=pb.Picks(follow_order=follows_order))
        common.MergeFrom(options.request)
        common.order.version = ORDER_VERSION
        self._routing, self._routes = routing, routing.routes([o.seed for o in orders], common)
        self._options, self._batch_size = options, common.batch_size
        self._row_bytes = routing.row_bytes
        self._max_rows = min(route.max_rows for route in self._routes)

    def frames(self, feed: Feed, meter: Meter) -> Frames:
        """The rows of every block, in order."""
        compressed = any(segment.compression for segment in self._routing.segments)
        decompress = compressed and len(self._routes) > 1
        meter.short_calls = len(self._routes) > _MAX_LANES
        ahead, left, coming = deque[_Round](), None, 0

        def ask_ahead() -> int:
            """Asks for the rounds that are due. Gives the `coming` at which to call it again."""
            nonlocal left, coming
            while True:
                pace = self._pace()
                if len(ahead) >= pace.rounds:
                    return -1
                if not (left := left or feed(not ahead)) or coming > pace.lead:
                    return pace.lead
                ahead.append(self._ask(scheduler, left[: pace.rows], pace))
                left, coming = left[pace.rows :], coming + len(ahead[-1].picks)

        scheduler = Scheduler(self._options, meter, decompress=decompress)
        with contextlib.closing(scheduler):
            lead = ask_ahead()
            while ahead:
                for frame in self._in_place(ahead[0], meter):
                    if (coming := coming - frame.rows) <= lead:
                        lead = ask_ahead()
                    yield frame
                    del frame
                ahead.popleft()
                lead = ask_ahead()

    def _pace(self) -> _Pace:
        """Chooses the pace, from the servers that are live and the size of the latest rows."""
        buffers, routes = self._options.buffers, self._routes
        row_bytes = self._row_bytes + PICK_BYTES
        task_rows = max(_TASK_BYTES, buffers.window // _LANES) / row_bytes
        wanted = sum(
            route.rows_at_once or task_rows * max(1, route.segments / _SEGMENTS_FOR_A_TASK)
            for route in routes
        )
        live = [route.live for route in routes]
        if len(routes) == 1 and len(live[0]) < 2:
            rows = self._whole_batches(min(wanted * _LONG_CALL, self._max_rows))
            # The next call should reach the server just before that has sent all of this one.
            lead = routes[0].rows_at_once or int(buffers.lead / self._row_bytes)
            return _Pace(
                rows, _LANES, lead, _LANES, Allowance(buffers.window, sys.maxsize, 0), True
            )
        # A round keeps one lane of each route busy, and one more round is being read.
        busy, fitting = _LANES * max(1, *map(len, live)), buffers.ahead / row_bytes
        rows = self._whole_batches(min(wanted, fitting / (busy + 1), self._max_rows))
        rounds = max(2, min(int(fitting / rows), 2 * busy - 1))
        routes_at = Counter(endpoint for each in live for endpoint in each)
        servers, useful = max(1, len(routes_at)), _LANES * max(routes_at.values(), default=1)
        lanes = max(1, min(useful, _MAX_LANES, buffers.connections // (FRAME_BYTES * servers)))
        connection = max(buffers.connections // (lanes * servers), FRAME_BYTES // 16)
        # Rows may be far larger than was guessed, and a frame of every route is held at once.
        frame = max(min(connection, buffers.ahead // len(routes)) // 2, FRAME_BYTES // 32)
        allowance = Allowance(min(connection, buffers.window), connection, frame)
        return _Pace(rows, rounds, sys.maxsize, lanes, allowance, False)

    def _whole_batches(self, most: float) -> int:
        """At most so many rows, in whole batches if any fit. Frames then end where those do."""
        rows = max(1, int(most))
        return rows - rows % self._batch_size if 0 < self._batch_size < rows else rows

    def _ask(self, scheduler: Scheduler, picks: Picks, pace: _Pace) -> _Round:
        asked = _Round(picks, {}, {})
        for number, slots, own in self._routing.divide(picks):
            if slots is not None:
                asked.slots[number] = slots
            asked.frames[number] = scheduler.submit(
                self._routes[number], own, pace.allowance, pace.lanes, is_direct=pace.is_direct
            )
        return asked

    def _in_place(self, asked: _Round, meter: Meter) -> Frames:
        """The frames of a round. Their size corrects the guess by which later rounds are cut."""
        routing, size = self._routing, 0
        if not asked.slots:
            (frames,) = asked.frames.values()
            size = yield from self._conformed(frames, asked.picks)
        else:
            most = self._options.buffers.ahead // (_LANES + 1)
            share = max(1, most // len(asked.frames))
            queues = {n: FrameQueue(own, share, meter) for n, own in asked.frames.items()}
            rows = self._whole_batches(_TASK_BYTES / self._row_bytes)
            start = 0
            for pieces, scatter in interleave(queues, asked.slots, rows, most):
                sources = asked.picks[start : (start := start + scatter.rows)].sources
                yield MixedFrame(pieces, scatter, sources, routing.schema, routing.is_alike)
                del pieces
            size = sum(queue.received_bytes for queue in queues.values())
        seen = size / len(asked.picks)
        self._row_bytes = max(1, seen, (self._row_bytes + seen) / 2)

    def _conformed(
        self, frames: Iterator[ReceivedFrame], picks: Picks
    ) -> Generator[Frame, None, int]:
        """Yields one route's frames under the routing's schema. Returns the sum of their bytes."""
        schema, rows, size = self._routing.schema, 0, 0
        for frame in frames:
            start, rows, size = rows, rows + frame.rows, size + frame.nbytes
            if self._routing.is_alike:
                yield frame._replace(schema=schema)
            else:
                in_order = Scatter([np.arange(frame.rows)])
                sources = picks[start:rows].sources
                yield MixedFrame([(0, frame, 0, frame.rows)], in_order, sources, schema, False)
            del frame
        return size


def stored_rows(routing: Routing, picks: Picks | None = None) -> Frames:
    """Receives some rows of one source outside a pass, or else all in their stored order."""
    options = ReadOptions.without_loader(routing.count)
    runs = [Runs(0, sum(segment.description.rows for segment in routing.segments))]
    feed = feeds.planned(Picks, runs, options) if picks is None else feeds.given(picks)
    fetching = Fetch(routing, [pb.Order()], options, follows_order=False)
    with contextlib.closing(options.idle):
        yield from fetching.frames(feed, Meter())
