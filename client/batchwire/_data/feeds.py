"""`Feed`: where a fetch gets its picks, a block at a time."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from batchwire._net.options import ReadOptions
from batchwire_proto import steps
from batchwire_proto.order.picks import Picks, Plan
from batchwire_proto.steps import Runs

T = TypeVar("T")

# Gives the next block, or None at the end. Unless told to wait, it may give None before that.
Feed = Callable[[bool], Picks | None]

# A call for fewer rows would cost too much, and one for more is too large a request.
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 8192, 225_000
# The bytes for each row of the arrays that say where it is and where it goes.
PICK_BYTES = 64

# The first block is small, so that the first batch comes soon.
_FIRST_BLOCK_ROWS = 16_384
# A plan that takes longer for a block is worth a thread.
_QUICK_SECONDS = 0.01


def given(picks: Picks) -> Feed:
    """The feed of just these picks."""
    left = [picks]
    return lambda _: left.pop() if left else None


class Lookahead(Generic[T]):
    """Gives the results of calls of `make` in turn, with None at the end.

    If `make` is slow, or asks servers, it runs on another thread while its last result is fetched.
    A call of it that fails must be safe to repeat.
    """

    def __init__(self, make: Callable[[], T | None], *, asks_servers: bool) -> None:
        self._make, self._asks_servers, self._seconds = make, asks_servers, 0.0
        self._ahead: Future[T | None] | None = None

    def __call__(self, wait: bool) -> T | None:
        if self._ahead and not wait and not (self._ahead.done() and self._ahead.result()):
            return None
        # What failed ahead of its turn, as at a full server, is tried again once it is needed.
        made, self._ahead = (self._ahead and self._ahead.result()) or self._timed(), None
        if made and (self._asks_servers or self._seconds > _QUICK_SECONDS):
            self._ahead = Future()
            work = partial(self._make_ahead, self._ahead)
            threading.Thread(target=work, name="batchwire-plan", daemon=True).start()
        return made

    def _timed(self) -> T | None:
        began = time.thread_time()
        made = self._make()
        self._seconds = time.thread_time() - began
        return made

    def _make_ahead(self, result: "Future[T | None]") -> None:
        try:
            result.set_result(self._timed())
        except Exception:
            result.set_result(None)


def planned(
    plan: Plan, runs: list[Runs], options: ReadOptions, grouped_rows: int | None = None
) -> Feed:
    """The feed of a plan's rows at some positions.

    Args:
        grouped_rows: If the plan asks the servers for lengths, the most rows in a block.
    """
    most = min(max(_MIN_BLOCK_ROWS, options.buffers.plan // PICK_BYTES), _MAX_BLOCK_ROWS)
    blocks = _blocks(runs, min(most, grouped_rows or most))
    block = next(blocks, None)

    def make() -> Picks | None:
        nonlocal block
        if block is None:
            return None
        picks, block = plan(steps.positions(block)), next(blocks, None)
        return picks

    return Lookahead(make, asks_servers=grouped_rows is not None)


def _blocks(runs: list[Runs], most: int) -> Iterator[list[Runs]]:
    runs, rows = [run for run in runs if run.length], min(_FIRST_BLOCK_ROWS, most)
    while runs:
        yield (block := steps.first(runs, rows))
        runs, rows = steps.skip(runs, steps.total(block)), most
