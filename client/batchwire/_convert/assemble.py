"""Cutting received record batches into the trainer's batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire._convert.conversion import Conversion
from batchwire._convert.decoder import FrameDecoder
from batchwire._convert.memory import OBJECT_BYTES, Allocator, pinned_size
from batchwire._convert.outputs import Decoded
from batchwire._core import arrow
from batchwire._core.frames import Frame, FrameReader
from batchwire._core.structure import map_leaves
from batchwire_proto.errors import BatchwireError

# Up to here a batch takes microseconds to cut, which is less than its objects cost in crossing from
# one thread's core to another's.
_DEFERRED_BYTES, _DEFERRED_KEYS = 2**15, 8


class Deferred(partial[Any]):
    """Stands for each of some batches that are still in their frame. A call cuts out the next."""


class Chunk(NamedTuple):
    """Batches that cross to the trainer's thread together, and the memory that they hold."""

    batches: list[Any]
    size: int


def convert(
    frames: Iterator[Frame],
    sizes: Iterable[int],
    conversion: Conversion,
    memory: Allocator,
    most: int,
    later: Allocator | None = None,
) -> Iterator[Chunk]:
    """Makes batches by a built-in `collate_fn`. A chunk ends with its frame, or at `most` bytes.

    Args:
        later: If given, very small dense batches are `Deferred`, and get their memory from it.
    """
    decoder, batches = FrameDecoder(conversion), list[Any]()
    # For the frame being read: what stands for its deferred batches, and where those lie.
    deferred, starts, stops = None, list[int](), list[int]()

    def decode(frame: Frame) -> Decoded:
        nonlocal deferred, starts, stops
        is_small = size * frame.nbytes <= _DEFERRED_BYTES * frame.rows
        if not (later and conversion.dense and is_small and len(frame.schema) <= _DEFERRED_KEYS):
            deferred = None
            return decoder(frame)
        decoded, starts, stops = decoder(frame.owned()), [], []
        deferred = Deferred(
            next, map(conversion.cut, repeat(decoded), starts, stops, repeat(later))
        )
        memory.used += frame.nbytes
        return decoded

    rows, memory.used = FrameReader(frames, decode), 0
    for size in sizes:
        rows.advance()
        if (stop := rows.start + size) > rows.end:
            batches.append(conversion.join(size, rows.pieces(size), memory))
        elif deferred:
            batches.append(deferred)
            starts.append(rows.start)
            stops.append(stop)
            rows.start = stop
        else:
            batches.append(conversion.cut(rows.frame, rows.start, stop, memory))
            rows.start = stop
        if rows.start == rows.end or (memory.used >= most and not deferred):
            yield Chunk(batches, memory.used)
            batches, memory.used = [], 0


def collate(
    frames: Iterator[Frame],
    sizes: Iterable[int],
    schema: pa.Schema,
    function: Callable[[pa.RecordBatch], Any],
    pin: Callable[[Any], Any] | None,
) -> Iterator[Chunk]:
    """Makes batches by the user's `collate_fn`, one to a chunk, since it may be slow."""

    def decode(frame: Frame) -> tuple[pa.RecordBatch, float]:
        batch = frame.owned().batch()
        batch = batch if batch.schema == schema else batch.cast(schema)
        return batch, batch.get_total_buffer_size() / frame.rows

    rows = FrameReader(frames, decode)
    for size in sizes:
        pieces = list(rows.pieces(size))
        received = sum(int(row_bytes * (stop - start)) for (_, row_bytes), start, stop in pieces)
        batch = _join([frame.slice(start, stop - start) for (frame, _), start, stop in pieces])
        del pieces
        try:
            batch = function(batch)
        except StopIteration as error:
            raise BatchwireError("collate_fn raised StopIteration.") from error
        if pin:
            batch = pin(batch)
        yield Chunk([batch], max(received, _size(batch, pinned=bool(pin))) + OBJECT_BYTES)


def _join(slices: list[pa.RecordBatch]) -> pa.RecordBatch:
    try:
        return slices[0] if len(slices) == 1 else arrow.concat_batches(slices)
    except pa.ArrowInvalid as error:
        raise BatchwireError(
            f"This batch does not fit one pyarrow.RecordBatch ({error}). Lower batch_size."
        ) from error


def _size(batch: Any, *, pinned: bool) -> int:
    total = 0

    def count(leaf: Any) -> Any:
        nonlocal total
        try:
            size = int(leaf.nbytes)
        except (AttributeError, RuntimeError, TypeError):  # A sparse tensor has no such size.
            size = 0
        total += (pinned_size(size) if pinned else size) + OBJECT_BYTES
        return leaf

    map_leaves(count, batch)
    return total
