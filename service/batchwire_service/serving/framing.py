"""Cutting the requested runs of positions into the rows of each frame.

Many small runs share a frame, and a large run is spread evenly over several. No frame mixes the
end of one run with part of the next, so the client can cut a small batch from a single frame.
A streamed dataset's frames also end where its windows do.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from batchwire_proto import nesting, steps
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import FRAME_BYTES, LARGE_FRAME_BYTES, LARGEST_BODY
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs
from batchwire_service.datasets.view import View
from batchwire_service.tables.base import Gather, Locate

# Positions become rows a block at a time, which spreads the permutation's fixed cost.
_BLOCK_ROWS = (8192, 65_536)


class FrameRows(NamedTuple):
    """The rows of one frame, their positions, about how many bytes they are, and their gather."""

    rows: Indices
    positions: Indices
    size: int
    gather: Gather


def check(runs: Iterable[Runs], rows: int, *, run_on: bool) -> None:
    end = 2**62 if run_on and rows else rows
    for start, length, stride, repeats in runs:
        if not length or not repeats or start + (repeats - 1) * stride + length > end:
            raise OptionError(
                f"{repeats} runs of {length} from position {start}, {stride} apart, "
                f"do not lie within the epoch's {rows} rows."
            )


def cut(
    view: View, locate: Locate, runs: Iterable[Runs], largest: int = LARGE_FRAME_BYTES
) -> Iterator[FrameRows]:
    block_rows = int(np.clip(2 * FRAME_BYTES / max(1, view.row_bytes), *_BLOCK_ROWS))
    for starts, lengths in steps.blocks(runs, block_rows, block_rows):
        positions, ends = nesting.expand(starts, lengths), np.cumsum(lengths)
        for rows, gather in locate(positions):
            copier = (view.staging and view.staging.in_worker) or gather
            sizes = np.maximum(copier.sizes(rows) + 8 * view.row_ids, view.min_row_bytes)
            filled, start = nesting.offsets_of(np.broadcast_to(sizes, len(rows))), 0
            for stop in _stops(filled, np.append(ends[ends < len(rows)], len(rows)), largest):
                size = int(filled[stop] - filled[start])
                yield FrameRows(rows[start:stop], positions[start:stop], size, gather)
                start = stop
            positions, ends = positions[len(rows) :], ends[ends > len(rows)] - len(rows)


def trim(part: FrameRows, row_bytes: float, largest: int = LARGE_FRAME_BYTES) -> list[FrameRows]:
    """As much of `part` as fits a frame if its rows come to `row_bytes` each, then any rest."""
    rows, positions, size, gather = part
    expected = max(size, int(len(rows) * row_bytes))
    if expected <= largest * LARGEST_BODY // LARGE_FRAME_BYTES or len(rows) == 1:
        return [part._replace(size=expected)]
    kept = max(1, len(rows) // -(-expected // largest))
    return [
        FrameRows(rows[:kept], positions[:kept], expected * kept // len(rows), gather),
        FrameRows(rows[kept:], positions[kept:], size - size * kept // len(rows), gather),
    ]


def _stops(filled: Indices, ends: Indices, largest: int = LARGE_FRAME_BYTES) -> Iterator[int]:
    """Where frames end, given the bytes before each row and where the runs end."""
    filled_at_ends, stops = filled[ends].tolist(), ends.tolist()
    start = run = 0
    while run < len(ends):
        before = int(filled[start])
        left = filled_at_ends[run] - before
        pieces = -(-left // largest)
        if pieces > 1:
            start = max(start + 1, int(filled.searchsorted(before + left // pieces, "right")) - 1)
            run += start == stops[run]
        else:
            fitting = bisect_right(filled_at_ends, before + FRAME_BYTES)
            run = min(max(fitting, run + 1), run + steps.MAX_RUNS_IN_FRAME)
            start = stops[run - 1]
        yield start
