"""Rows as they travel from the network to the conversion, which know nothing of each other."""

from collections.abc import Callable, Generator, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from batchwire._core.scatter import Scatter


class ReceivedFrame(NamedTuple):
    """One record batch from a server, as its IPC message.

    Attributes:
        transport: The name of the one that brought it.
        borrowed: The body lies in the transport's own memory, and takes room there while it or any
            view of it lives.
    """

    rows: int
    body: memoryview
    schema: pa.Schema
    server_seconds: float
    transport: str
    borrowed: bool = False

    def batch(self) -> pa.RecordBatch:
        return pa.ipc.read_record_batch(pa.py_buffer(self.body), self.schema)

    @property
    def nbytes(self) -> int:
        return len(self.body)

    def owned(self) -> "ReceivedFrame":
        """The same frame, for keeping or for users' code, which may keep views of it."""
        if not self.borrowed:
            return self
        return self._replace(body=np.array(self.body).data.toreadonly(), borrowed=False)

    def whole(self) -> "ReceivedFrame":
        return self

    def decompressed(self) -> "ReceivedFrame":
        return self._replace(body=_message(self.batch()), borrowed=False)


class MixedFrame(NamedTuple):
    """A frame of a mixture or of several shards, not yet put together.

    Attributes:
        pieces: Each is a source, one of its frames, and a range of that frame's rows.
        alike: The sources' frames have this one's own columns and types.
    """

    rows: int
    pieces: list[tuple[int, ReceivedFrame, int, int]]
    scatter: Scatter
    schema: pa.Schema
    alike: bool

    @property
    def nbytes(self) -> int:
        """Its rows' share of the sources' frames."""
        return sum(each.nbytes * (end - start) // each.rows for _, each, start, end in self.pieces)

    @property
    def transport(self) -> str:
        return self.pieces[0][1].transport

    def owned(self) -> "MixedFrame":
        """Putting it together copies its rows anyway."""
        return self

    def whole(self) -> ReceivedFrame:
        """Put together, as if one server had sent it."""
        return ReceivedFrame(self.rows, _message(self.batch()), self.schema, 0, self.transport)

    def batch(self) -> pa.RecordBatch:
        slices = [frame.batch().slice(start, stop - start) for _, frame, start, stop in self.pieces]
        arrays = [
            self.scatter.arrow([piece.column(field.name) for piece in slices], field.type)
            for field in list(self.schema)[: slices[0].num_columns]
        ]
        if len(arrays) < len(self.schema):
            ids = [np.full(stop - start, source) for source, _, start, stop in self.pieces]
            arrays.append(pa.array(self.scatter.numpy(ids, ids[0].dtype), pa.int64()))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def _message(batch: pa.RecordBatch) -> memoryview:
    # Arrow's own pool keeps freed messages of mixed sizes, to many times those in use.
    return memoryview(batch.serialize(pa.system_memory_pool())).toreadonly()


Frame = ReceivedFrame | MixedFrame
Frames = Generator[Frame, None, None]

F = TypeVar("F", bound=Frame)
T = TypeVar("T")


class FrameReader(Generic[F, T]):
    """A reading position in a series of frames, each decoded when it is reached."""

    def __init__(self, frames: Iterator[F], decode: Callable[[F], T]) -> None:
        self._frames = frames
        self._decode = decode
        self.frame: T
        self.start = self.end = 0

    def advance(self) -> None:
        if self.start == self.end:
            frame = next(self._frames)
            self.frame, self.start, self.end = self._decode(frame), 0, frame.rows

    def pieces(self, rows: int) -> Iterator[tuple[T, int, int]]:
        while rows:
            self.advance()
            start, self.start = self.start, min(self.end, self.start + rows)
            rows -= self.start - start
            yield self.frame, start, self.start
