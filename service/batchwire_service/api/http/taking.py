"""Taking rows for an HTTP answer, a frame's worth at a time and within the budget."""

import contextlib
from collections.abc import Generator
from concurrent.futures import CancelledError

import pyarrow as pa

from batchwire_proto.steps import Runs
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import NotReadyError
from batchwire_service.datasets.view import Cut, View
from batchwire_service.order.sequence import EpochOrder
from batchwire_service.serving import framing
from batchwire_service.stages.image import Seeds

# Rows exist as they are gathered, and twice more while their small values are picked out.
_COPIES = 3


def pieces(
    view: View, sequence: EpochOrder, run: Runs, budget: Budget
) -> contextlib.closing[Generator[pa.RecordBatch, None, None]]:
    """The rows of `run`. Each piece is claimed until the next is asked for, or the block ends."""

    def generate() -> Generator[pa.RecordBatch, None, None]:
        for cut in framing.cut(view, sequence, [run] if run.length else []):
            with budget.claim(_COPIES * cut.size, f"Showing row {cut.rows[0]} of {view.name!r}"):
                yield _take(view, cut, view.seeds(sequence, cut.positions, cut.rows))

    return contextlib.closing(generate())


def _take(view: View, cut: Cut, seeds: Seeds | None) -> pa.RecordBatch:
    """Stages run on their own pool, whose size is what a transform was promised."""
    if not (view.staged and view.source.pool):
        return view.take(cut, seeds)
    # A pool that has shut down refuses with RuntimeError.
    try:
        future = view.source.pool.submit(view.take, cut, seeds)
    except RuntimeError:
        raise NotReadyError("The server is stopping.") from None
    try:
        return future.result()
    except CancelledError:
        raise NotReadyError("The server is stopping.") from None
