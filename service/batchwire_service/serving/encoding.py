"""Making a frame by overwriting the values of an earlier one.

If every column is dense and has no nulls, two frames with as many rows differ only in their
values. Gathering those straight into the earlier frame saves two copies and all Arrow objects.

gRPC sends only `bytes`, which a `BytesIO` can lend for writing and then give out without a copy.
It copies first if anything else still holds them, so a frame in flight is never overwritten.
"""

import io
import time
from collections import deque
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import frames
from batchwire_service.datasets.view import Cut, View

# gRPC holds a frame until it has the next, and a run's frames come in two sizes.
_KEPT = 3


class _Spare(NamedTuple):
    rows: int
    frame: io.BytesIO
    spans: list[slice]


class Refiller:
    def __init__(self, view: View) -> None:
        self._view = view
        # The newest is last.
        self._spares: deque[_Spare] = deque(maxlen=_KEPT)
        self._last: _Spare | None = None

    def keep(self, frame: bytes, rows: int) -> None:
        """Take a whole frame of this view, about to be sent, as a pattern for later ones."""
        message = pa.py_buffer(frame)
        batch = pa.ipc.read_record_batch(message[frames.HEADER_BYTES :], self._view.schema)
        values = [column.buffers()[-1] for column in batch.columns]
        starts = [buffer.address - message.address for buffer in values]
        spans = [
            slice(a, a + rows * size)
            for a, size in zip(starts, self._view.dense_bytes or (), strict=True)
        ]
        if all(0 < span.start <= span.stop <= len(frame) for span in spans):
            self._last = _Spare(rows, io.BytesIO(frame), spans)
            self._spares.append(self._last)

    def make(self, cut: Cut, began: float) -> bytes | None:
        """The frame of `cut`, if there is a spare one of that size."""
        rows = len(cut.rows)
        spare = next((s for s in self._spares if s.rows == rows and s is not self._last), None)
        if spare is None:
            return None
        with spare.frame.getbuffer() as memory:
            whole = np.frombuffer(memory, np.uint8)
            self._view.take_into(cut, [whole[span] for span in spare.spans])
            del whole
            frames.stamp(memory, time.perf_counter() - began)
        self._last = spare
        return spare.frame.getvalue()
