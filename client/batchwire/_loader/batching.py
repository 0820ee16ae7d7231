"""`Batching`: the rule that cuts a pass into batches, by the loader's own order or by a sampler."""

import queue
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import NamedTuple, Protocol, cast

import numpy as np

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import feeds, fetch, reading
from batchwire._data.course import RankBatch
from batchwire._data.cursor import Cursor
from batchwire._data.drawing import Drawing
from batchwire._data.sampler_cursor import SamplerCursor
from batchwire._loader.head_start import HeadStart
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.order.picks import Picks
from batchwire_proto.steps import Steps

# A stretch of a sampler's items takes about this share of the prefetch budget. So many are drawn
# beyond the one that the trainer is in.
_STRETCH_SHARE, _STRETCHES_AHEAD = 1 / 16, 2
_MAX_STRETCH_BATCHES, _MAX_STRETCH_ROWS = 256, 65_536
# The places that key a sampler's seeds: each rank has a range, and within it each list of indices.
_RANK_BITS, _LIST_BITS = 44, 20


class PassStep(NamedTuple):
    """One step of a pass.

    Attributes:
        stride: How far it moves the cursor.
        repeats: Its batch only repeats a row, because the step has fewer rows than ranks.
    """

    rows: int
    stride: int
    is_last: bool = False
    repeats: bool = False


class Batching(Protocol):
    """The batches of one pass, from a cursor's position on.

    Attributes:
        batch_size: The rows of most batches, or 0 if they vary.
        typical_rows: About the rows of a batch, once the first turn has been taken.
    """

    cursor: Cursor
    epoch: int
    batch_size: int
    typical_rows: int

    def turns(self) -> Iterator[PassStep | Callable[[], PassStep]]:
        """Each step in turn, on the trainer's thread.

        A step that is known only once its batch has come is a function, to be called then.
        """

    def spans(self) -> Iterator[tuple[int, int]]:
        """The first position and the rows of each batch, on the background thread."""

    def frames(self, options: ReadOptions, meter: Meter) -> Frames:
        """The rows of all the batches, on the background thread."""


class ByOrder(Batching):
    """Batches of one size, from the cursor on.

    Args:
        head_start: May hold the first frames.
    """

    def __init__(self, cursor: Cursor, steps: Steps, head_start: HeadStart) -> None:
        self.cursor, self.epoch = cursor, cursor.epoch
        self._steps, self._runs, self._head_start = steps, steps.runs(), head_start
        self.batch_size = self.typical_rows = min(steps.batch_size, steps.rows)

    def turns(self) -> Iterator[PassStep]:
        steps = self._steps
        if not len(steps):
            return iter(())
        last = PassStep(steps.run(len(steps) - 1).length, steps.stride, True, steps.repeats_last)
        return chain(repeat(PassStep(steps.batch_size, steps.stride), len(steps) - 1), [last])

    def spans(self) -> Iterator[tuple[int, int]]:
        return chain.from_iterable(
            zip(range(start, start + max(1, stride * repeats), stride or 1), repeat(length))
            for start, length, stride, repeats in self._runs
        )

    def frames(self, options: ReadOptions, meter: Meter) -> Frames:
        return self._head_start.frames(self.cursor, options, self.epoch, self._runs, meter)

    def fetch_head_start(self, options: ReadOptions) -> None:
        """Receives the first rows of the next epoch, unless that may be of another snapshot."""
        if self.cursor.last_earlier_epoch is None:
            runs = replace(self._steps, start=0).runs()
            self._head_start.fetch(self.cursor, options, self.epoch + 1, runs)


class OneBatch(Batching):
    """The one batch that `batch_at` makes."""

    def __init__(self, batch: RankBatch) -> None:
        self.cursor, self.epoch, self._start, self._picks = batch
        self.batch_size = self.typical_rows = len(self._picks)

    def turns(self) -> Iterator[PassStep]:
        yield PassStep(self.batch_size, 0, is_last=True)

    def spans(self) -> Iterator[tuple[int, int]]:
        yield self._start, self.batch_size

    def frames(self, options: ReadOptions, meter: Meter) -> Frames:
        return reading.picked(self.cursor, options, self.epoch, feeds.given(self._picks), meter)


class BySampler(Batching):
    """The batches of a user's sampler.

    The sampler runs on the trainer's thread, a fixed way ahead, so that nothing it reads or draws
    depends on timing. Whole batches are handed from there to the background thread.

    Args:
        batch_size: None for a batch sampler.
    """

    def __init__(
        self, cursor: SamplerCursor, batch_size: int | None, drop_last: bool, prefetch_bytes: int
    ) -> None:
        self.cursor, self.epoch, self._drop_last = cursor, cursor.epoch, drop_last
        self._drawing = cast(Drawing, cursor.drawing)
        self.batch_size, self._position = batch_size or 0, cursor.position
        # A sampler is taken to shuffle, so that a map's draws vary by epoch.
        self._orders = [pb.Order(shuffle=True, seed=cursor.seed, epoch=cursor.epoch)]
        self._first_place = cursor.sampler.ranks(cursor.ranks)[0] << _RANK_BITS
        fitting = int(prefetch_bytes * _STRETCH_SHARE / cursor.source.routing.row_bytes)
        self._stretch_rows = min(fitting, _MAX_STRETCH_ROWS)
        # What the background thread is to fetch and to cut. None ends each queue.
        self._blocks = queue.SimpleQueue[Picks | None]()
        self._spans = queue.SimpleQueue[list[tuple[int, int]] | None]()

    def turns(self) -> Iterator[PassStep]:
        drawing, items = self._drawing, self.batch_size or 1
        position = sent = self._position
        coming = deque[PassStep]()
        while True:
            self._draw_ahead(position, items)
            whole = drawing.drawn - (drawing.drawn - sent) % items
            has_tail = drawing.has_ended and not (self._drop_last or drawing.error)
            if (stop := drawing.drawn if has_tail else whole) > sent:
                coming += self._hand_over(sent, stop)
                sent = stop
            # Nothing more is drawn until the trainer has left the first stretch.
            due = drawing.drawn + 1 if drawing.has_ended else drawing.stretches[0].stop
            while coming and position < due:
                turn = coming.popleft()
                is_last = not coming and drawing.has_ended and not drawing.error
                drawing.forget(position)
                position += turn.stride
                yield turn._replace(is_last=True) if is_last else turn
            if drawing.has_ended and not coming:
                if drawing.error:
                    raise drawing.error
                return

    def _draw_ahead(self, position: int, items: int) -> None:
        """Draws until there are enough stretches, and two batches, beyond the one at `position`."""
        drawing = self._drawing
        drawing.forget(position)
        while not drawing.has_ended and (
            len(drawing.stretches) <= _STRETCHES_AHEAD
            or drawing.drawn < drawing.stretches[0].stop + 2 * items
        ):
            # The first stretch is one batch. That shows the size of a batch sampler's batches, and
            # lets the sampler set up its epoch before the states that a resume starts from.
            batches = 1
            if drawing.stretches:
                rows = self.batch_size or np.diff(drawing.stretches[-1].bounds).max(initial=1)
                batches = int(np.clip(self._stretch_rows // rows, 1, _MAX_STRETCH_BATCHES))
            drawing.draw(batches * items)

    def _hand_over(self, start: int, stop: int) -> list[PassStep]:
        """Has the background thread make the batches of these items."""
        indices, sizes = self._drawing.between(start, stop)
        if self.batch_size:
            firsts = np.arange(start, stop, self.batch_size)
            strides = sizes = np.diff(firsts, append=stop)
        else:
            firsts, strides = np.arange(start, stop) << _LIST_BITS, np.ones_like(sizes)
        firsts += self._first_place
        self.typical_rows = int(sizes[0])
        self._blocks.put(Picks(indices, places=nesting.expand(firsts, sizes)))
        self._spans.put(list(zip(firsts.tolist(), sizes.tolist(), strict=True)))
        return list(map(PassStep, sizes.tolist(), strides.tolist()))

    def cancel(self) -> None:
        """Wakes the background thread, if it is waiting for the sampler."""
        self._blocks.put(None)
        self._spans.put(None)

    def spans(self) -> Iterator[tuple[int, int]]:
        return chain.from_iterable(iter(self._spans.get, None))

    def frames(self, options: ReadOptions, meter: Meter) -> Frames:
        def feed(wait: bool) -> Picks | None:
            options.cancellation.check()
            return self._blocks.get() if wait or not self._blocks.empty() else None

        options.cancellation.watch(self)
        routing = self.cursor.source.routing
        return fetch.Fetch(routing, self._orders, options, follows_order=False).frames(feed, meter)
