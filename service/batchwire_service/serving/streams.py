"""Serving the frames of a Read, and keeping track of those under way.

A stream makes its next frame only when the last has been sent, so it holds one frame however slow
its trainer is. It claims that much of the budget when it opens, and cannot be starved later.
"""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import steps
from batchwire_proto.nesting import Array
from batchwire_proto.order.picks import Picks
from batchwire_proto.steps import Runs
from batchwire_service.cache import mapping
from batchwire_service.config.server import Settings
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import FullError, LimitError, StoppingError
from batchwire_service.datasets.view import View
from batchwire_service.serving import framing
from batchwire_service.serving.encoding import Message
from batchwire_service.serving.producer import STREAM_BYTES, Producer
from batchwire_service.serving.reading import Reading
from batchwire_service.serving.senders.base import Sender


@dataclass
class Stream:
    """One open Read, as `/memory` shows it."""

    id: int
    dataset: str
    peer: str
    trainer: str
    rank: int
    world_size: int
    epoch: int
    started: float
    transport: str
    rows_sent: int = 0
    bytes_sent: int = 0


@dataclass
class Totals:
    """What has been sent of one dataset, since the server started."""

    streams: int = 0
    rows: int = 0
    bytes: int = 0


class StreamRegistry:
    """Admits Reads within the server's limits, and counts what each one sends."""

    def __init__(self, budget: Budget, settings: Settings, stopping: threading.Event) -> None:
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._settings = settings
        self._stopping = stopping
        self._budget = budget
        self._open: dict[int, Stream] = {}
        self._ids = itertools.count(1)
        self._lock = threading.Lock()

    def snapshot(self) -> list[Stream]:
        with self._lock:
            return list(self._open.values())

    def serve(
        self,
        views: dict[int, View],
        request: pb.ReadRequest,
        picks: Picks | None,
        sender: Sender,
        peer: str,
        is_active: Callable[[], bool],
    ) -> Iterator[bytes]:
        """Serves one Read through `sender`, and yields whatever that leaves for gRPC to send.

        Args:
            views: The view of each source that the request picks from, by the source's number.
        """
        thread = threading.get_ident()

        def check() -> None:
            if self._stopping.is_set() or not is_active():
                raise StoppingError
            # The stages' threads check too, while they wait for a window or a worker.
            if threading.get_ident() == thread:
                sender.keep_alive()

        if request.batch_size > self._settings.max_batch_size:
            raise LimitError(
                f"batch_size is {request.batch_size}, but the server allows "
                f"{self._settings.max_batch_size}. Lower it, or raise --max-batch-size."
            )
        view = next(iter(views.values()))
        if picks is None:
            runs = [Runs(r.start, r.length, r.stride, r.count) for r in request.runs]
            framing.check(runs, view.table.rows, run_on=request.order.run_on)
            request.order.seed = request.sources[0].seed
            reading = Reading.in_order(view, request.order, check)
        else:
            runs = steps.batches(len(picks), request.batch_size)
            reading = Reading.of_picks(request, picks, views, self._budget.limit, check)
        made = Producer(reading, self._budget, check).frames(runs, request.compression)
        guard = mapping.Guard(reading.is_intact)
        with (
            self._admitted(view, request, peer, sender.name) as stream,
            self._budget.claim(STREAM_BYTES + reading.working_bytes, "A new stream"),
            contextlib.closing(made),
        ):
            try:
                while message := self._load_next(made, sender, guard):
                    self._count(views, picks, stream.rows_sent, message)
                    stream.rows_sent += message.rows
                    stream.bytes_sent += message.size
                    del message
                    yield from sender.send()
            except Exception as error:
                view.dataset.errors.add(view.name, error)
                raise

    def _count(
        self, views: dict[int, View], picks: Picks | None, before: int, message: Message
    ) -> None:
        """Adds a frame to the totals of its datasets. Its bytes are divided as its rows are."""
        counts = dict.fromkeys(views, message.rows)
        if len(views) > 1 and picks is not None and picks.sources is not None:
            each = np.bincount(picks.sources[before : before + message.rows])
            counts = dict(zip(each.nonzero()[0].tolist(), each[each > 0].tolist(), strict=True))
        with self._lock:
            for source, rows in counts.items():
                totals = self.totals[views[source].name]
                totals.rows += rows
                totals.bytes += message.size * rows // message.rows

    def _load_next(
        self, made: Iterator[Message], sender: Sender, guard: mapping.Guard
    ) -> Message | None:
        """Makes the next frame and gives it to `sender`. Raises unless it is fit to be sent."""
        with guard:
            if message := next(made, None):
                gather = message.fill

                def fill(target: Array) -> None:
                    # The sender may have waited for the client to make room.
                    guard.check_after_wait()
                    gather(target)

                message.fill = fill
                sender.load(message)
        if message and self._stopping.is_set():
            raise StoppingError
        return message

    @contextlib.contextmanager
    def _admitted(
        self, view: View, request: pb.ReadRequest, peer: str, transport: str
    ) -> Iterator[Stream]:
        who = request.trainer
        with self._lock:
            if len(self._open) >= self._settings.max_streams:
                raise FullError(
                    f"The server is at its {self._settings.max_streams} streams. "
                    "Close loaders, add a replica or raise --max-streams."
                )
            stream = Stream(
                id=next(self._ids),
                dataset=view.name,
                peer=peer,
                trainer=who.id,
                rank=who.rank,
                world_size=who.world_size,
                epoch=request.order.epoch,
                started=time.time(),
                transport=transport,
            )
            self._open[stream.id] = stream
            self.totals[view.name].streams += 1
        try:
            yield stream
        finally:
            with self._lock:
                del self._open[stream.id]
