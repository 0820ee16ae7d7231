"""Receiving a mixture: one stream from each source, dealt into frames in the blend's order."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._data.blend import Blend
from batchwire._data.mixture import Mixture
from batchwire._net.receiver import Received, Receiver
from batchwire_proto import nesting, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs

# A rank's share of a source is irregular, so it is asked for run by run, this many to a call.
_RUNS_IN_CALL = 2048
_MAX_FRAME_ROWS, _MAX_FRAME_BYTES = 65_536, 4 * FRAME_BYTES


class Mixed(NamedTuple):
    """A frame of a mixture, not yet put together.

    Attributes:
        pieces: Each is a source, one of its frames, and a range of that frame's rows.
        places: Where the pieces' rows go, end to end.
        alike: The sources' frames have the mixture's own columns and types.
    """

    rows: int
    pieces: list[tuple[int, Received, int, int]]
    places: Indices
    schema: pa.Schema
    alike: bool

    def batch(self) -> pa.RecordBatch:
        slices = [frame.batch().slice(start, stop - start) for _, frame, start, stop in self.pieces]
        arrays = [
            _deal([piece.column(field.name) for piece in slices], field.type, self.places)
            for field in list(self.schema)[: slices[0].num_columns]
        ]
        if len(arrays) < len(self.schema):
            sources = np.empty(self.rows, np.int64)
            sources[self.places] = np.repeat(
                [piece[0] for piece in self.pieces], list(map(len, slices))
            )
            arrays.append(pa.array(sources))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


Frame = Received | Mixed


class _Supply:
    def __init__(self, source: int, frames: Iterator[Received]) -> None:
        self._source = source
        self._frames = frames
        self._start = self._end = 0

    def take(self, count: int) -> Iterator[tuple[int, Received, int, int]]:
        while count:
            if self._start == self._end:
                self._frame = next(self._frames)
                self._start, self._end = 0, self._frame.rows
            start, self._start = self._start, min(self._end, self._start + count)
            count -= self._start - start
            yield self._source, self._frame, start, self._start


def interleave(
    mixture: Mixture, receivers: Sequence[Receiver], blend: Blend, runs: list[Runs]
) -> Generator[Mixed, None, None]:
    """`runs` count from the start of the whole run, not of an epoch."""
    if runs and min(blend.used(runs[0].start)) < 0:
        raise BatchwireError("That position is before the mixture's weights last changed.")
    schema = mixture._wire_schema
    alike = all(
        (source._wire_schema.names, source._wire_schema.types) == (schema.names, schema.types)
        for source in mixture._sources
    )
    frame_rows = _frame_rows(mixture, receivers)
    with contextlib.ExitStack() as stack:
        supplies = [
            _Supply(
                source,
                stack.enter_context(contextlib.closing(_stream(receiver, blend, source, runs))),
            )
            for source, receiver in enumerate(receivers)
        ]
        for block in steps.blocks(runs, frame_rows, steps.MAX_RUNS_IN_FRAME):
            slots = blend.slots(nesting.expand(*block))
            pieces = [
                piece
                for supply, own in zip(supplies, slots, strict=True)
                for piece in supply.take(len(own))
            ]
            places = np.concatenate(slots)
            yield Mixed(len(places), pieces, places, schema, alike)


def _frame_rows(mixture: Mixture, receivers: Sequence[Receiver]) -> int:
    """Dealing has a cost for each frame, so frames grow with the prefetch budget."""
    windows = sum(receiver.buffers.window for receiver in receivers)
    size = np.clip(windows // 2, FRAME_BYTES, _MAX_FRAME_BYTES)
    rows = min(int(size / max(1, mixture._row_bytes)), mixture._rows_at_once or _MAX_FRAME_ROWS)
    return max(1, rows)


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
