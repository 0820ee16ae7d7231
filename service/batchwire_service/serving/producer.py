"""Making a stream's frames: on its own thread, or for staged rows ahead of time on a pool."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Executor, Future
from functools import partial

from batchwire_proto import frames
from batchwire_service.cache import pages
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import NotReadyError
from batchwire_service.datasets.dataset import ServedDataset
from batchwire_service.datasets.view import Cut, View
from batchwire_service.order.sequence import EpochOrder
from batchwire_service.serving.compression import serializer
from batchwire_service.serving.encoding import Refiller

# A frame exists as gathered arrays, as one message and in gRPC's buffers.
_COPIES = 3
_FRAMES_AHEAD = 4
STREAM_BYTES = _COPIES * frames.LARGEST_BODY

# A serialized frame, and the rows that it begins.
Made = tuple[bytes, int]


def read_ahead(cuts: Iterator[Cut], source: ServedDataset) -> Iterator[Cut]:
    """While the source's rows are not in memory, asks the disk for them a few frames early."""
    coming: deque[Cut] = deque()
    for count, cut in enumerate(cuts):
        before = pages.disk_reads()
        coming.append(cut)
        if source.is_cold:
            cut.gather.request(cut.rows)
        while len(coming) > min(_FRAMES_AHEAD, count // 2) * source.is_cold:
            yield coming.popleft()
        source.warmth = 0 if pages.disk_reads() != before else source.warmth + 1
    yield from coming


def gathered(
    view: View, cuts: Iterator[Cut], budget: Budget, codec: str
) -> Generator[Made, None, None]:
    serialize = serializer(view.schema, codec)
    refiller = Refiller(view) if view.dense_bytes and not codec else None
    began = time.perf_counter()
    for cut in cuts:
        count = len(cut.rows)
        if refiller and (frame := refiller.make(cut, began)):
            yield frame, count
        else:
            with budget.claim(_beyond_own(cut.size), f"Row {cut.rows[0]} of {view.name!r}"):
                message = serialize(view.take(cut))
                pieces = frames.encode([message], count, time.perf_counter() - began)
                whole = len(message) <= frames.LARGEST_BODY
                del message
                for index, frame in enumerate(pieces):
                    if refiller and whole:
                        refiller.keep(frame, count)
                    yield frame, 0 if index else count
        began = time.perf_counter()


def staged(
    view: View,
    sequence: EpochOrder,
    cuts: Iterator[Cut],
    budget: Budget,
    pool: Executor,
    codec: str,
) -> Generator[Made, None, None]:
    """The stream's own claim covers the next frame. Later ones are made only with spare memory."""
    serialize = serializer(view.schema, codec)

    def make(cut: Cut) -> object:
        return serialize(view.take(cut, view.seeds(sequence, cut.positions, cut.rows)))

    pending: deque[tuple[Future[object], int, int]] = deque()
    cut = next(cuts, None)
    try:
        while cut is not None or pending:
            began = time.perf_counter()
            while cut is not None and len(pending) < 2 * view.source.workers:
                claimed = 2 * cut.size if pending else _beyond_own(cut.size)
                if not pending:
                    budget.take(claimed, f"Row {cut.rows[0]} of {view.name!r}")
                elif not budget.take_spare(claimed):
                    break
                pending.append((_submit(pool, partial(make, cut)), len(cut.rows), claimed))
                cut = next(cuts, None)
            future, count, claimed = pending[0]
            try:
                pieces = frames.encode([future.result()], count, time.perf_counter() - began)
            except CancelledError:
                raise NotReadyError("The server is stopping.") from None
            for index, frame in enumerate(pieces):
                yield frame, 0 if index else count
            pending.popleft()
            budget.give(claimed)
    finally:
        for future, _, claimed in pending:
            future.cancel()
            future.add_done_callback(lambda _, size=claimed: budget.give(size))  # type: ignore[misc]


def _submit(pool: Executor, work: Callable[[], object]) -> Future[object]:
    """A pool that has been shut down cancels new work, as it did what was waiting."""
    try:
        return pool.submit(work)
    except RuntimeError:
        refused = Future[object]()
        refused.cancel()
        return refused


def _beyond_own(size: int) -> int:
    return max(0, _COPIES * size - STREAM_BYTES)
