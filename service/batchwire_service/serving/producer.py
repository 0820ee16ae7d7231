"""The one way from a Read to its frames, for gRPC, HTTP and the command line alike.

    selection -> picks  ->  rows  -> stages -> frame
    `View`       `Reading`  `Gather` `Stage`   `FrameEncoder`

Rows that need no stage are made on the caller's thread, when they are asked for. The others are
made on the dataset's threads or in workers, and for a stream ahead as far as memory is spare.

Only its result tells how much a stage makes. Frames are therefore sized by the latest results, and
one that outgrows its claim is dropped and made again in smaller pieces.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from batchwire_proto import steps
from batchwire_proto.frames import LARGE_FRAME_BYTES, LARGEST_BODY
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.steps import Runs
from batchwire_service.cache import mapping, origins, pages
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import RowError, StoppingError
from batchwire_service.datasets import recipe
from batchwire_service.datasets.staging import Staging
from batchwire_service.serving import encoding, framing
from batchwire_service.serving.encoding import FrameEncoder, Message
from batchwire_service.serving.reading import FrameRows, Reading
from batchwire_service.serving.tasks import Task, TaskSizer, claim_ahead
from batchwire_service.tables.base import Check

T = TypeVar("T")
Make = Callable[[Task], list[T]]

# A frame exists as gathered arrays, as one message and in gRPC's buffers.
_COPIES = 3
# What a stream claims when it opens. It covers any frame but that of one very large row.
STREAM_BYTES = _COPIES * LARGEST_BODY
# Pages are asked for this many frames early, until so many frames have needed no disk.
_FRAMES_AHEAD, _WARM_FRAMES = 4, 8
# A stage's result needs only two of the `_COPIES`, so it may be this much larger than planned.
_TOLERANCE = _COPIES / 2
_CHECK_SECONDS = 0.1


class _Job(NamedTuple, Generic[T]):
    """A task, the bytes claimed for it and its future, which is None if no stage runs."""

    task: Task
    claim: int
    future: Future[list[T]] | None


class _RemakeError(Exception):
    """A task must be made again, and its first frame comes to `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size


class Producer:
    """Makes the rows at any positions of one `Reading`, a frame's worth at a time."""

    def __init__(self, reading: Reading, budget: Budget, check: Check = lambda: None) -> None:
        self._reading, self.view, self.budget, self._check = reading, reading.view, budget, check
        self._seeding = reading.order.SerializeToString()

    def row_ids(self, run: Runs) -> Indices:
        picks = self._reading.picks_at(np.array([run.start]), np.array([run.length]))
        return np.concatenate([located.ids for located in self._reading.locate(picks)])

    def batches(self, run: Runs) -> closing[Generator[pa.RecordBatch, None, None]]:
        """Gives a run as record batches. Each is claimed until the next or the block's end."""

        def make(task: Task) -> list[pa.RecordBatch]:
            with mapping.Guard(self._reading.is_intact):
                return self._batches(task)

        return closing(self._produce([run] if run.length else [], make, 0, 1))

    def frames(self, runs: list[Runs], codec: str) -> Generator[Message, None, None]:
        """The frames of `runs`. Claim `STREAM_BYTES` first, and write each before the next."""
        view = self.view
        encoding.check_codec(codec)
        dense_bytes = self._reading.dense_bytes or view.columns.dense_bytes
        encoder = FrameEncoder(view.schema, codec, dense_bytes + [8] * view.row_ids, view.layouts)
        serialize = partial(encoding.serialize, codec=codec)

        def make(task: Task) -> list[Message]:
            counts = [len(part.rows) for part in task]
            if view.staging:
                return list(map(Message.of, counts, self._staged(view.staging, task, serialize)))
            message = encoder.like_earlier(counts[0], partial(self._take_into, task[0]))
            return [message or encoder.encode(*self._batches(task))]

        depth = 2 * view.dataset.workers if view.staging else 1
        began = time.perf_counter()
        with closing(self._produce(runs, make, STREAM_BYTES, depth)) as made:
            for message in made:
                message.seconds = time.perf_counter() - began
                yield message
                del message
                began = time.perf_counter()

    def _produce(
        self, runs: list[Runs], make: Make[T], reserved: int, depth: int
    ) -> Generator[T, None, None]:
        """Yields each frame, from up to `depth` calls of `make` at once.

        Args:
            reserved: The bytes that the caller has claimed for a frame already.
        """
        parts = self._prefetched(framing.cut(self._reading, runs))
        waiting, pending = deque[FrameRows](), deque[_Job[T]]()
        sizer = TaskSizer(self.view.staging, steps.total(runs), depth, self.budget)
        try:
            while True:
                while len(pending) < depth and self._line_up(waiting, parts):
                    task = [waiting.popleft()]
                    while (
                        pending
                        and sizer.allows(task)
                        and self._line_up(waiting, parts)
                        and sizer.allows([*task, waiting[0]])
                    ):
                        task.append(waiting.popleft())
                    if (claim := self._claim(task, reserved, ahead=bool(pending))) is None:
                        waiting.extendleft(reversed(task))
                        break
                    sizer.begin(task)
                    pending.append(_Job(task, claim, self._submit(make, task)))
                if not pending:
                    return
                try:
                    made = self._result(pending[0], make)
                except _RemakeError as error:
                    first, *others = again = [part for job in pending for part in job.task]
                    size = error.size
                    if len(first.rows) > 1:
                        # Which of the rows are large is still a guess.
                        size = min(size, len(first.rows) * self._largest_guess())
                    waiting.extendleft(reversed([first._replace(size=size), *others]))
                    sizer.begin_anew(again)
                    self._abandon(pending)
                else:
                    while made:
                        yield made.pop(0)
                    self.budget.give(pending.popleft().claim)
        except CancelledError:
            raise StoppingError from None
        finally:
            self._abandon(pending)

    def _line_up(self, waiting: deque[FrameRows], parts: Iterator[FrameRows]) -> bool:
        """Puts the next frame's rows first in `waiting`, if there are any."""
        part = waiting.popleft() if waiting else next(parts, None)
        if part and self.view.staging:
            row_bytes = min(self.view.dataset.staged_row_bytes, self._largest_guess())
            waiting.extendleft(reversed(framing.trim(part, row_bytes, self._reading.frame_bytes)))
        elif part:
            waiting.appendleft(part)
        return part is not None

    def _largest_guess(self) -> int:
        """The most that a row's size is guessed at, so that no guess alone gets it refused."""
        return max(LARGEST_BODY, self.budget.free // _COPIES)

    def _claim(self, task: Task, reserved: int, *, ahead: bool) -> int | None:
        """Claims a task's bytes and gives their number, or None if `ahead` and none are spare."""
        if ahead:
            claim = claim_ahead(task)
            return claim if self.budget.take_spare(claim) else None
        (part,) = task
        if claim := max(0, _COPIES * part.size - reserved):
            self.budget.take(claim, f"Row {part.ids[0]} of {self.view.name!r}")
        return claim

    def _submit(self, make: Make[T], task: Task) -> Future[list[T]] | None:
        """Starts a staged task on the dataset's pool. If that has shut down, it is cancelled."""
        if not self.view.staging:
            return None
        # Cancelled work stays in the pool's queue while its threads hang, and must keep nothing.
        work = [partial(make, task)]
        try:
            future = self.view.dataset.pool.submit(lambda: work.pop()())
        except RuntimeError:
            future = Future[list[T]]()
            future.cancel()
        future.add_done_callback(lambda _: work.clear())
        return future

    def _result(self, job: _Job[T], make: Make[T]) -> list[T]:
        if job.future is None:
            return make(job.task)
        while not job.future.done():
            self._check()
            with suppress(TimeoutError):
                job.future.exception(_CHECK_SECONDS)
        if len(job.task) > 1 and job.future.exception():
            # Made singly, the frames before the one at fault are still served.
            raise _RemakeError(job.task[0].size)
        return job.future.result()

    def _abandon(self, pending: deque[_Job[T]]) -> None:
        """Cancels the pending jobs. One that has begun keeps its claim until it ends."""
        while pending:
            _, claim, future = pending.pop()
            if future is None or future.cancel():
                self.budget.give(claim)
            else:
                future.add_done_callback(self.budget.giver(claim))

    def _prefetched(self, parts: Iterator[FrameRows]) -> Iterator[FrameRows]:
        """While the dataset's rows are not in memory, asks the disk for them a few frames early."""
        dataset, coming = self.view.dataset, deque[FrameRows]()
        # A worker that gathers says itself whether it waited for the disk.
        staging, reads = self.view.staging, pages.disk_reads()
        for count, part in enumerate(parts):
            is_cold = dataset.frames_without_disk_reads < _WARM_FRAMES
            coming.append(part)
            if is_cold:
                part.gather.prefetch(part.rows)
            while len(coming) > min(_FRAMES_AHEAD, count // 2) * is_cold:
                yield coming.popleft()
            dataset.frames_without_disk_reads += 1
            if not (staging and staging.in_worker) and reads != (reads := pages.disk_reads()):
                dataset.frames_without_disk_reads = 0
        yield from coming

    def _batches(self, task: Task) -> list[pa.RecordBatch]:
        view = self.view
        if view.staging:
            return self._staged(view.staging, task, None)
        return [
            recipe.served(part.gather.take(part.rows), part.ids, view.schema, view.row_ids)
            for part in task
        ]

    def _staged(
        self, staging: Staging, task: Task, finish: Callable[[pa.RecordBatch], Any] | None
    ) -> list[Any]:
        def work(part: FrameRows) -> recipe.Work:
            most = max(_TOLERANCE * part.size, 2 * LARGE_FRAME_BYTES)
            return recipe.Work(
                part.rows, part.ids, part.picks, self._seeding, augment, most, finish
            )

        dataset, augment = self.view.dataset, self.view.augment
        try:
            results = staging.make([*map(work, task)], task[0].gather, self._check)
        except RowError as error:
            first = int(task[0].ids[0] - task[0].rows[0])
            where = origins.described(self.view.table.origins, error.row - first, first)
            raise error.located(where) from error
        for part, made in zip(task, results, strict=True):
            dataset.note_staged(made.staged_bytes / len(part.rows))
            if made.read_disk:
                dataset.frames_without_disk_reads = 0
            if made.result is None:
                raise _RemakeError(made.served_bytes)
        return [made.result for made in results]

    def _take_into(self, part: FrameRows, targets: list[Array]) -> None:
        part.gather.take_into(part.rows, targets)
        if self.view.row_ids:
            targets[-1].view(np.int64)[:] = part.ids
