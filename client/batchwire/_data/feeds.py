"""`Feed`: where a fetch gets its picks, a block at a time."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

from batchwire._net.options import ReadOptions
from batchwire_proto import steps
from batchwire_proto.order.picks import Picks, Plan
from batchwire_proto.steps import Runs

# Gives the next block, or None at the end. Unless told to wait, it may give None before that.
Feed = Callable[[bool], Picks | None]

# A call for more rows would save nothing, and is too large a request.
_MAX_BLOCK_ROWS = 225_000
# The arrays that say where a row is and where it goes.
PICK_BYTES = 64

# The first block is small, so that the first batch comes soon.
_FIRST_BLOCK_ROWS = 16_384
# A plan that takes longer for a block is worth a thread.
_QUICK_SECONDS = 0.01


def given(picks: Picks) -> Feed:
    """The feed of just these picks."""
    left = [picks]
    return lambda _: left.pop() if left else None


class Planner:
    """The feed of a plan's rows at some positions, in blocks of at most `most`.

    If planning is slow, or asks servers for lengths, the next block is planned on another thread
    while this one is fetched.
    """

    def __init__(
        self, plan: Plan, runs: list[Runs], options: ReadOptions, most: int = _MAX_BLOCK_ROWS
    ) -> None:
        fitting = max(_FIRST_BLOCK_ROWS // 2, options.buffers.plan // PICK_BYTES)
        self._plan, self._blocks = plan, _blocks(runs, min(most, fitting, _MAX_BLOCK_ROWS))
        self._next = next(self._blocks, None)
        self._is_grouped, self._seconds = bool(options.request.order.group_by), 0.0
        self._ahead: Future[Picks | None] | None = None

    def __call__(self, wait: bool) -> Picks | None:
        if self._next is None:
            return None
        if self._ahead and not wait and not (self._ahead.done() and self._ahead.result()):
            return None
        # What failed ahead of its turn, as at a full server, is tried again once it is needed.
        picks = (self._ahead and self._ahead.result()) or self._planned(self._next)
        self._next, self._ahead = next(self._blocks, None), None
        if self._next and (self._is_grouped or self._seconds > _QUICK_SECONDS):
            self._ahead = Future()
            work = partial(self._plan_ahead, self._next, self._ahead)
            threading.Thread(target=work, name="batchwire-plan", daemon=True).start()
        return picks

    def _planned(self, block: list[Runs]) -> Picks:
        began = time.thread_time()
        picks = self._plan(steps.positions(block))
        self._seconds = time.thread_time() - began
        return picks

    def _plan_ahead(self, block: list[Runs], result: "Future[Picks | None]") -> None:
        try:
            result.set_result(self._planned(block))
        except Exception:
            result.set_result(None)


def _blocks(runs: list[Runs], most: int) -> Iterator[list[Runs]]:
    runs, rows = [run for run in runs if run.length], min(_FIRST_BLOCK_ROWS, most)
    while runs:
        yield (block := steps.first(runs, rows))
        runs, rows = steps.skip(runs, steps.total(block)), most
