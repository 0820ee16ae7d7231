"""Encoding rows as frames: a record batch as one IPC message, compressed if the trainer asked.

If every column is dense, two frames with as many rows differ only in their values. Gathering those
straight into an earlier frame saves two copies and all Arrow objects. gRPC sends only `bytes`,
which a `BytesIO` can lend for writing and then give out without a copy. It copies first if anything
else still holds them, so a frame in flight is never overwritten.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import frames
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Array

# Takes the seconds that the rows were waited for, and gives their frames.
Encoded = Callable[[float], Iterator[bytes]]

# gRPC holds a frame until it has the next, and a run's frames come in two sizes.
_SPARES_KEPT = 3


class _Spare(NamedTuple):
    rows: int
    frame: io.BytesIO
    spans: list[slice]


class FrameEncoder:
    """Encodes the frames of one stream. `dense_bytes` are those of its columns, or empty."""

    def __init__(self, schema: pa.Schema, codec: str, dense_bytes: list[int]) -> None:
        if codec and codec not in frames.CODECS:
            known = choices(codec, frames.CODECS)
            raise OptionError(f"This server has no compression {codec!r}. {known}")
        # The stats may hold whole vocabularies, and compressing writes the schema for every frame.
        self._schema = pa.schema(field.remove_metadata() for field in schema) if codec else schema
        self._codec = codec
        self._dense_bytes = dense_bytes if all(dense_bytes) and not codec else []
        # The newest is last.
        self._spares: deque[_Spare] = deque(maxlen=_SPARES_KEPT)
        self._last: _Spare | None = None

    def encode(self, batch: pa.RecordBatch) -> Encoded:
        """Any thread may call it."""
        # Arrow's own pool keeps freed messages of mixed sizes, to many times those in use.
        pool = pa.system_memory_pool()
        message = self._compressed(batch) if self._codec else batch.serialize(pool)
        return partial(self._frames, message, len(batch))

    def refill(self, rows: int, take_into: Callable[[list[Array]], None]) -> Encoded | None:
        """Has the values of an earlier frame overwritten, if a spare one has as many rows."""
        spare = next((s for s in self._spares if s.rows == rows and s is not self._last), None)
        if spare is None:
            return None
        with spare.frame.getbuffer() as memory:
            whole = np.frombuffer(memory, np.uint8)
            take_into([whole[span] for span in spare.spans])
            del whole
        self._last = spare
        return partial(_stamped, spare.frame)

    def _compressed(self, batch: pa.RecordBatch) -> pa.Buffer:
        """Only a stream writer compresses. Its schema message and its end marker are cut off."""
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression=self._codec, use_threads=False)
        with pa.ipc.new_stream(sink, self._schema, options=options) as writer:
            writer.write_batch(batch)
            end = sink.tell()
        stream = sink.getvalue()
        return stream[8 + int.from_bytes(stream[4:8], "little") : end]

    def _frames(self, message: pa.Buffer, rows: int, seconds: float) -> Iterator[bytes]:
        for frame in frames.encode(message, rows, seconds):
            if self._dense_bytes and len(message) <= frames.LARGEST_BODY:
                self._keep(frame, rows)
            yield frame

    def _keep(self, frame: bytes, rows: int) -> None:
        """Takes a whole frame that is about to be sent as a pattern for later ones."""
        message = pa.py_buffer(frame)
        batch = pa.ipc.read_record_batch(message[frames.HEADER_BYTES :], self._schema)
        starts = [column.buffers()[-1].address - message.address for column in batch.columns]
        spans = [slice(a, a + rows * n) for a, n in zip(starts, self._dense_bytes, strict=True)]
        if all(0 < span.start <= span.stop <= len(frame) for span in spans):
            self._last = _Spare(rows, io.BytesIO(frame), spans)
            self._spares.append(self._last)


def _stamped(frame: io.BytesIO, seconds: float) -> Iterator[bytes]:
    with frame.getbuffer() as memory:
        frames.stamp(memory, seconds)
    yield frame.getvalue()
