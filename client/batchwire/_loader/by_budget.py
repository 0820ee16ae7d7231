"""The `Batching` of a loader that has `max_tokens`."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import cast

import numpy as np

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import reading
from batchwire._data.cursor import Cursor
from batchwire._data.dealing import Dealer
from batchwire._data.feeds import Lookahead
from batchwire._data.groups import Cutter
from batchwire._data.history import StepSize
from batchwire._loader.batching import Batching, PassStep
from batchwire._net.options import ReadOptions
from batchwire_proto import nesting
from batchwire_proto.errors import BatchwireError
from batchwire_proto.nesting import Indices
from batchwire_proto.order.budgeted import TokenBudget
from batchwire_proto.order.picks import Picks


class ByBudget(Batching):
    """Batches whose sizes follow their rows' lengths, and are planned in the background."""

    batch_size = 0

    def __init__(self, cursor: Cursor, size: StepSize, rank: int, options: ReadOptions) -> None:
        self.cursor, self.epoch = cursor, cursor.epoch
        self._column, self._budget = cursor.order.group_by, cast(TokenBudget, size.budget)
        cutter = Cutter(cursor, cursor.epoch, size, options, alone=False)
        self._hands = Lookahead(Dealer(cutter, rank, cursor.position), asks_servers=True)
        # Each hand goes into all of these, which are read at their own pace.
        self._steps, self._spans = deque[PassStep](), deque[Iterator[tuple[int, int]]]()
        self._picks, self._lengths = deque[Picks](), deque[Indices]()
        source = cursor.source
        has_stages = any(each.description.rows_at_once for each in source.routing.segments)
        self._is_checked = has_stages and self._column in source.routing.schema.names

    def turns(self) -> Iterator[Callable[[], PassStep]]:
        if not self._take(wait=True):
            return iter(())
        self.typical_rows = len(self._picks[0]) // len(self._steps)
        return repeat(self._steps.popleft)

    def spans(self) -> Iterator[tuple[int, int]]:
        while self._spans or self._take(wait=True):
            yield from self._spans.popleft()

    def frames(self, options: ReadOptions, meter: Meter) -> Frames:
        def feed(wait: bool) -> Picks | None:
            return self._picks.popleft() if self._picks or self._take(wait=wait) else None

        frames = reading.picked(self.cursor, options, self.epoch, feed, meter)
        return self._checked(frames) if self._is_checked else frames

    def _take(self, *, wait: bool) -> bool:
        """Takes the next hand, if there is one."""
        if (hand := self._hands(wait)) is None:
            return False
        starts, rows, strides = (each.tolist() for each in hand.turns[:3])
        *steps, last = map(PassStep, rows, strides)
        self._steps.extend(steps)
        self._steps.append(last._replace(is_last=hand.is_last, repeats=hand.turns.repeats_last))
        self._spans.append(zip(starts, rows, strict=True))
        self._picks.append(hand.picks)
        if self._is_checked:
            self._lengths.append(hand.lengths)
        return True

    def _checked(self, frames: Frames) -> Frames:
        """Passes frames on, and raises at a row that users' code has made longer than planned."""
        planned, sizes = np.empty(0, np.int64), self._budget.sizes
        with contextlib.closing(frames):
            for frame in frames:
                while len(planned) < frame.rows:
                    planned = np.append(planned, self._lengths.popleft())
                stored, planned = planned[: frame.rows], planned[frame.rows :]
                column = nesting.plain(frame.batch().column(self._column))
                served = nesting.unnest(column)[0] if nesting.is_list(column.type) else stored
                for at in np.flatnonzero(sizes(served) > sizes(stored))[:1]:
                    raise BatchwireError(
                        f"A row of {self._column!r} came with length {served[at]:,}, but is stored "
                        f"with {stored[at]:,}, which is what max_tokens counts. If a map or a "
                        "transform lengthens rows, store its result, or use batch_size."
                    )
                del column
                yield frame
