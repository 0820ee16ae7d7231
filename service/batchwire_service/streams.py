"""Serving the frames of a Read, and keeping track of those under way.

A stream makes its next frame only when gRPC has taken the last, so it holds one frame however slow
its trainer is. It claims that much of the budget when it opens, and cannot be starved later.
"""

import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import frames
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs
from batchwire_service import framing
from batchwire_service.budget import Budget
from batchwire_service.errors import LimitError
from batchwire_service.refill import Refiller
from batchwire_service.view import View

MOST_STREAMS = 256

# A frame exists as gathered arrays, as one message and in gRPC's buffers.
_COPIES = 3
_STREAM_BYTES = _COPIES * frames.LARGEST_BODY


@dataclass
class Stream:
    id: int
    dataset: str
    peer: str
    trainer: str
    rank: int
    world_size: int
    epoch: int
    started: float
    rows_sent: int = 0
    bytes_sent: int = 0


class Streams:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._open: dict[int, Stream] = {}
        self._ids = itertools.count(1)
        self._lock = threading.Lock()

    def snapshot(self) -> list[Stream]:
        with self._lock:
            return list(self._open.values())

    def serve(self, view: View, request: pb.ReadRequest, peer: str) -> Iterator[bytes]:
        runs = [Runs(r.start, r.length, r.stride, r.count) for r in request.runs]
        framing.check(runs, view.rows)
        ordering = view.ordering(request.order)
        stream = self._admit(view, request, peer)
        try:
            with self._budget.claim(_STREAM_BYTES, "A new stream"):
                for frame, rows in self._frames(view, framing.cut(view, ordering, runs)):
                    yield frame
                    stream.rows_sent += rows
                    stream.bytes_sent += len(frame)
        finally:
            with self._lock:
                del self._open[stream.id]

    def _frames(
        self, view: View, cuts: Iterator[tuple[Indices, int]]
    ) -> Iterator[tuple[bytes, int]]:
        """Each frame, and the rows that it begins."""
        refiller = Refiller(view) if view.dense_bytes else None
        began = time.perf_counter()
        for rows, size in cuts:
            if refiller and (frame := refiller.make(rows, began)):
                yield frame, len(rows)
            else:
                extra = max(0, _COPIES * size - _STREAM_BYTES)
                with self._budget.claim(extra, f"Row {rows[0]} of {view.name!r}"):
                    message = view.take(rows).serialize()
                    pieces = frames.encode([message], len(rows), time.perf_counter() - began)
                    whole = len(message) <= frames.LARGEST_BODY
                    del message
                    for index, frame in enumerate(pieces):
                        if refiller and whole:
                            refiller.keep(frame, len(rows))
                        yield frame, 0 if index else len(rows)
            began = time.perf_counter()

    def _admit(self, view: View, request: pb.ReadRequest, peer: str) -> Stream:
        who = request.trainer
        with self._lock:
            if len(self._open) >= MOST_STREAMS:
                raise LimitError(
                    f"The server is at its {MOST_STREAMS} streams. Close loaders or add a server."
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
            )
            self._open[stream.id] = stream
        return stream
