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
from batchwire_proto.steps import Runs
from batchwire_service import framing
from batchwire_service.budget import Budget
from batchwire_service.errors import LimitError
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
                began = time.perf_counter()
                for rows, size in framing.cut(view, ordering, runs):
                    extra = max(0, _COPIES * size - _STREAM_BYTES)
                    with self._budget.claim(extra, f"Row {rows[0]} of {view.name!r}"):
                        message = view.take(rows).serialize()
                        yield from frames.encode([message], len(rows), time.perf_counter() - began)
                    stream.rows_sent += len(rows)
                    stream.bytes_sent += len(message)
                    del message
                    began = time.perf_counter()
        finally:
            with self._lock:
                del self._open[stream.id]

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
