"""Receiving a mixture: one stream from each source, dealt into frames in the blend's order."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire._blend import Blend
from batchwire._mixture import Mixture
from batchwire._receive import Received, Receiver
from batchwire_proto import nesting, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs

# A rank's share of a source is irregular, so it is asked for run by run, this many to a call.
_RUNS_IN_CALL = 2048
_MOST_FRAME_ROWS = 65_536


class _Supply:
    def __init__(self, frames: Iterator[Received]) -> None:
        self._frames = frames
        self._left: pa.RecordBatch | None = None

    def take(self, count: int) -> Iterator[pa.RecordBatch]:
        while count:
            batch = next(self._frames).batch() if self._left is None else self._left
            self._left = batch.slice(count) if count < len(batch) else None
            yield batch if self._left is None else batch.slice(0, count)
            count -= min(count, len(batch))


def interleave(
    mixture: Mixture, receivers: Sequence[Receiver], blend: Blend, runs: list[Runs]
) -> Generator[Received, None, None]:
    """`runs` count from the start of the whole run, not of an epoch."""
    if runs and min(blend.used(runs[0].start)) < 0:
        raise BatchwireError("That position is before the mixture's weights last changed.")
    schema = mixture._wire_schema
    names = mixture._sources[0].schema.names
    frame_rows = int(np.clip(FRAME_BYTES / max(1, mixture._row_bytes), 1, _MOST_FRAME_ROWS))
    with contextlib.ExitStack() as stack:
        supplies = [
            _Supply(stack.enter_context(contextlib.closing(_stream(receiver, blend, source, runs))))
            for source, receiver in enumerate(receivers)
        ]
        for starts, lengths in steps.blocks(runs, frame_rows, steps.MOST_RUNS_IN_FRAME):
            slots = blend.slots(nesting.expand(starts, lengths))
            pieces = [
                p
                for supply, own in zip(supplies, slots, strict=True)
                for p in supply.take(len(own))
            ]
            places = np.concatenate(slots)
            arrays = [
                _deal([p.column(name) for p in pieces], schema.field(name).type, places)
                for name in names
            ]
            if len(schema) > len(names):
                sources = np.empty(len(places), np.int64)
                sources[places] = np.repeat(np.arange(len(slots)), list(map(len, slots)))
                arrays.append(pa.array(sources))
            yield Received(len(places), None, pa.RecordBatch.from_arrays(arrays, schema=schema))


def _stream(
    receiver: Receiver, blend: Blend, source: int, runs: list[Runs]
) -> Generator[Received, None, None]:
    for start, length, stride, repeats in runs:
        if stride == length:
            length, repeats = length * repeats, 1
        for first in range(0, repeats, _RUNS_IN_CALL):
            starts = start + stride * np.arange(first, min(repeats, first + _RUNS_IN_CALL))
            bounds = (
                blend.used_by(source, starts).tolist(),
                blend.used_by(source, starts + length).tolist(),
            )
            yield from receiver.receive(
                [Runs(a, b - a) for a, b in zip(*bounds, strict=True) if b > a]
            )


def _deal(pieces: list[pa.Array], kind: pa.DataType, places: Indices) -> pa.Array:
    """The pieces' rows, end to end, go to `places`."""
    pieces = [piece if piece.type == kind else piece.cast(kind) for piece in pieces]
    views = [view for piece in pieces if (view := nesting.dense_rows(piece)) is not None]
    if len(views) < len(pieces):
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
        return nesting.take(pa.concat_arrays(pieces), order, compact=False)
    rows, done = np.empty(len(places), views[0].dtype), 0
    for view in views:
        rows[places[done : done + len(view)]] = view
        done += len(view)
    return nesting.from_dense(kind, len(rows), pa.py_buffer(rows.view(np.uint8)))
