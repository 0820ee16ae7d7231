"""Encoding rows as frames: a record batch as one IPC message, compressed if the trainer asked.

If every column is dense, two messages with as many rows differ only in their values. So later ones
are gathered straight into the memory that a transport sends from, around the other bytes of the
first. That saves two copies and all Arrow objects.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import frames
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Array

# Writes each column's values as bytes.
TakeInto = Callable[[list[Array]], None]

# Each batch size has frames of three sizes or so, and a Read's last frame is of another.
_LAYOUTS_KEPT = 16


@dataclass(slots=True)
class Message:
    """One record batch as an IPC message of `size` bytes, which may be still to be gathered.

    Attributes:
        data: The message's bytes, if they have been made.
        fill: Otherwise, a function that writes the message into an array of `size` bytes.
        seconds: The time spent on making the message so far.
    """

    rows: int
    size: int
    data: Array | None = None
    fill: Callable[[Array], None] = lambda _: None
    seconds: float = 0.0

    @classmethod
    def of(cls, rows: int, data: pa.Buffer) -> "Message":
        return cls(rows, len(data), np.frombuffer(data, np.uint8))

    def write(self, target: Array) -> None:
        began = time.perf_counter()
        if self.data is None:
            self.fill(target)
        else:
            target[:] = self.data
        self.seconds += time.perf_counter() - began


def check_codec(codec: str) -> None:
    if codec and codec not in frames.CODECS:
        known = choices(codec, frames.CODECS)
        raise OptionError(f"This server has no compression {codec!r}. {known}")


def serialize(batch: pa.RecordBatch, codec: str) -> pa.Buffer:
    if not codec:
        # Arrow's own pool keeps freed messages of mixed sizes, to many times those in use.
        return batch.serialize(pa.system_memory_pool())
    # Only a stream writer compresses. Its schema message, in which the stats may hold whole
    # vocabularies, and its end marker are cut off.
    schema = pa.schema(field.remove_metadata() for field in batch.schema)
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with pa.ipc.new_stream(sink, schema, options=options) as writer:
        writer.write_batch(batch)
        end = sink.tell()
    stream = sink.getvalue()
    return stream[8 + int.from_bytes(stream[4:8], "little") : end]


class _Layout(NamedTuple):
    """Where each column's values lie in a message, and the bytes between them."""

    size: int
    values: list[slice]
    others: list[tuple[slice, Array]]

    def fill(self, take_into: TakeInto, target: Array) -> None:
        for span, constant in self.others:
            target[span] = constant
        take_into([target[span] for span in self.values])


class FrameEncoder:
    """Encodes frames of one schema.

    Args:
        dense_bytes: For each column, the bytes of a row if it is dense, or else 0.
        layouts: The layouts of earlier frames, by their row counts. A view's streams share them.
    """

    def __init__(
        self, schema: pa.Schema, codec: str, dense_bytes: list[int], layouts: dict[int, Any]
    ) -> None:
        self._schema = schema
        self._codec = codec
        self._dense_bytes = dense_bytes if all(dense_bytes) and not codec else []
        self._layouts: dict[int, _Layout] = layouts if self._dense_bytes else {}

    def encode(self, batch: pa.RecordBatch) -> Message:
        data = serialize(batch, self._codec)
        if self._dense_bytes and len(data) <= frames.LARGEST_BODY:
            self._learn(data, len(batch))
        return Message.of(len(batch), data)

    def like_earlier(self, rows: int, take_into: TakeInto) -> Message | None:
        """Makes a message that gathers as it is written. None if no earlier one had `rows` rows."""
        if (layout := self._layouts.get(rows)) is None:
            return None
        return Message(rows, layout.size, fill=partial(layout.fill, take_into))

    def _learn(self, data: pa.Buffer, rows: int) -> None:
        batch = pa.ipc.read_record_batch(data, self._schema)
        starts = [column.buffers()[-1].address - data.address for column in batch.columns]
        values = [slice(a, a + rows * n) for a, n in zip(starts, self._dense_bytes, strict=True)]
        gaps = list(map(slice, [0, *(span.stop for span in values)], [*starts, len(data)]))
        if all(gap.start <= gap.stop for gap in gaps):
            whole = np.frombuffer(data, np.uint8)
            others = [(gap, whole[gap].copy()) for gap in gaps if gap.start < gap.stop]
            if len(self._layouts) >= _LAYOUTS_KEPT:
                self._layouts.clear()
            self._layouts[rows] = _Layout(len(data), values, others)
