"""Cutting the requested runs of positions into the rows of each frame.

Many small runs share a frame, and a large run is spread evenly over several. No frame mixes the
end of one run with part of the next, so the client can cut a small batch from a single frame.
A streamed dataset's frames also end where its windows do.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import numpy as np

from batchwire_proto import nesting, steps
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import FRAME_BYTES, LARGE_FRAME_BYTES, LARGEST_BODY
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs
from batchwire_service.serving.reading import FrameRows, Reading

# Positions become rows a block at a time, which spreads the fixed costs of that.
_BLOCK_ROWS = (8192, 65_536)
# Each run becomes Python objects in the trainer, which outweigh very small rows.
_MAX_RUNS_IN_FRAME = 256


def check(runs: Iterable[Runs], rows: int, *, run_on: bool) -> None:
    """Raises unless the runs lie within an epoch of `rows`. With `run_on` they may go past it."""
    end = 2**62 if run_on and rows else rows
    for start, length, stride, repeats in runs:
        if not length or not repeats or start + (repeats - 1) * stride + length > end:
            raise OptionError(
                f"{repeats} runs of {length} from position {start}, {stride} apart, "
                f"do not lie within the epoch's {rows} rows."
            )


def cut(reading: Reading, runs: Iterable[Runs]) -> Iterator[FrameRows]:
    """The rows of each frame, cut by their real sizes."""
    view, block_bytes = reading.view, max(2 * FRAME_BYTES, reading.slab_bytes)
    block_rows = int(np.clip(block_bytes / max(1, view.row_bytes), *_BLOCK_ROWS))
    least = view.min_row_bytes(reading.frame_bytes)
    for starts, lengths in steps.blocks(runs, block_rows):
        picks, ends = reading.picks_at(starts, lengths), np.cumsum(lengths)
        for whole in reading.locate(picks):
            count = len(whole.rows)
            copier = (view.staging and view.staging.in_worker) or whole.gather
            sizes = np.maximum(copier.sizes(whole.rows) + 8 * view.row_ids, least)
            filled = nesting.offsets_of(sizes) if sizes.ndim else sizes * np.arange(count + 1)
            start = 0
            for stop in _stops(filled, np.append(ends[ends < count], count), reading.frame_bytes):
                yield whole.part(start, stop, int(filled[stop] - filled[start]))
                start = stop
            ends = ends[ends > count] - count


def trim(frame: FrameRows, row_bytes: float, largest: int) -> list[FrameRows]:
    """Cuts a frame in two if it would pass `largest` once its rows have `row_bytes` each."""
    rows = len(frame.rows)
    expected = max(frame.size, int(rows * row_bytes))
    if expected <= largest * LARGEST_BODY // LARGE_FRAME_BYTES or rows == 1:
        return [frame._replace(size=expected)]
    kept = max(1, rows // -(-expected // largest))
    return [
        frame.part(0, kept, expected * kept // rows),
        frame.part(kept, rows, frame.size - frame.size * kept // rows),
    ]


def _stops(filled: Indices, ends: Indices, largest: int) -> Iterator[int]:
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
            fitting = bisect_right(filled_at_ends, before + min(FRAME_BYTES, largest))
            run = min(max(fitting, run + 1), run + _MAX_RUNS_IN_FRAME)
            start = stops[run - 1]
        yield start
