"""Rows as they travel from the network to the conversion, which know nothing of each other."""

from collections.abc import Callable, Generator, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Indices
from batchwire_proto.scatter import Scatter


class ReceivedFrame(NamedTuple):
    """One record batch from a server, as its IPC message.

    Attributes:
        transport: The name of the transport that brought it.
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
        """Copies a borrowed frame, so that it or views of it may be kept, also by users' code."""
        if not self.borrowed:
            return self
        return self._replace(body=np.array(self.body).data.toreadonly(), borrowed=False)

    def decompressed(self) -> "ReceivedFrame":
        # Arrow's own pool keeps freed messages of mixed sizes, to many times those in use.
        message = self.batch().serialize(pa.system_memory_pool())
        return self._replace(body=memoryview(message).toreadonly(), borrowed=False)


# The number of a route, one of its frames, and a range of that frame's rows.
Piece = tuple[int, ReceivedFrame, int, int]


class MixedFrame(NamedTuple):
    """Rows that are still to be put in order, or under the schema of a whole mixture.

    Attributes:
        sources: In a mixture, the source of each row.
        alike: The pieces have this frame's own columns and types.
    """

    pieces: list[Piece]
    scatter: Scatter
    sources: Indices | None
    schema: pa.Schema
    alike: bool

    @property
    def rows(self) -> int:
        return self.scatter.rows

    @property
    def nbytes(self) -> int:
        """The rows' share of the bytes of the frames that they came in."""
        return sum(each.nbytes * (end - start) // each.rows for _, each, start, end in self.pieces)

    @property
    def transport(self) -> str:
        return self.pieces[0][1].transport

    def owned(self) -> "MixedFrame":
        """Like `ReceivedFrame.owned`. Several pieces need no copy, since `batch` makes one."""
        if len(self.pieces) > 1:
            return self
        ((route, frame, start, stop),) = self.pieces
        return self._replace(pieces=[(route, frame.owned(), start, stop)])

    def batch(self) -> pa.RecordBatch:
        slices = [frame.batch().slice(start, stop - start) for _, frame, start, stop in self.pieces]
        arrays = [
            self.scatter.arrow([piece.column(field.name) for piece in slices], field.type)
            for field in list(self.schema)[: slices[0].num_columns]
        ]
        if len(arrays) < len(self.schema):
            arrays.append(pa.array(self.sources, pa.int64()))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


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
