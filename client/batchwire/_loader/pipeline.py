"""The stages of one pass, wired together: receive, assemble, prefetch, transfer."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, cast

from batchwire._convert import assemble
from batchwire._convert.assemble import Chunk
from batchwire._convert.collate import Arrays, Converter, Tensors
from batchwire._convert.memory import Allocator, PinnedAllocator, Pool
from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data.source import Source
from batchwire._device.pinning import pinned_copy, pinned_empty
from batchwire._device.placement import Placement
from batchwire._device.send import send
from batchwire._device.transfer import Transfer
from batchwire._loader.prefetch import Prefetcher, Stall
from batchwire_proto import channel, column_stats
from batchwire_proto.frames import FRAME_BYTES

Collate = Callable[..., Any]

_MAX_CHUNK_BYTES = 4 * FRAME_BYTES


def built_in(collate: Collate) -> Converter | None:
    """The `collate_fn`, if it is `Tensors` or `Arrays`. A subclass may override `__call__`."""
    return cast(Converter, collate) if type(collate) in (Tensors, Arrays) else None


class Pipeline:
    """Gives the batches of `chunks` from `next`, made ahead within `limit` bytes."""

    def __init__(
        self,
        chunks: Generator[Chunk, None, None],
        cancel: Callable[[], None],
        limit: int,
        placement: Placement,
        meter: Meter,
        stall: Stall,
    ) -> None:
        channel.keep_freed_memory()
        self.meter = meter
        self._stages = contextlib.ExitStack()
        self._stages.callback(meter.stop)
        feed = Prefetcher(chunks, cancel, limit, meter, stall)
        self._stages.callback(feed.close)
        self.next: Callable[[], Any] = feed.next
        if placement.backend is not None:
            transfer = Transfer(feed, placement, placement.backend, meter)
            self._stages.callback(transfer.close)
            self.next = transfer.next
        elif placement.device is not None:
            self.next = lambda: _send_blocking(feed.next(), placement, meter)

    def finish_with(self, step: Callable[[Any], Any]) -> None:
        earlier = self.next
        self.next = lambda: step(earlier())

    def on_close(self, callback: Callable[[], None]) -> None:
        self._stages.callback(callback)

    def close(self) -> None:
        self._stages.close()


def _send_blocking(batch: Any, placement: Placement, meter: Meter) -> Any:
    meter.begin_transfer()
    batch = send(batch, placement.device, False, placement.skip_keys)
    meter.end_transfer()
    return batch


def timed(frames: Frames, meter: Meter) -> Frames:
    """Lets the meter tell a wait for rows from work on them. A wait that fails stays open."""
    with contextlib.closing(frames):
        meter.begin_frame()
        for frame in frames:
            meter.end_frame()
            meter.transport = frame.transport
            yield frame
            meter.begin_frame()
        meter.end_frame()


def followed_by(
    chunks: Generator[Chunk, None, None], work: Callable[[], None]
) -> Generator[Chunk, None, None]:
    yield from chunks
    work()


def make_chunks(
    frames: Frames,
    sizes: Iterable[int],
    source: Source,
    collate: Collate,
    placement: Placement,
    pool: Pool,
    limit: int,
) -> Generator[Chunk, None, None]:
    """Turns frames into chunks of batches, on the background thread."""
    pinner = placement.pinner
    if backend := placement.backend or pinner:
        backend.bind_thread()
    with contextlib.closing(frames):
        if converter := built_in(collate):
            conversion = converter._conversion(source.routing.schema)
            memory = Allocator(converter._wrapper(), pool)
            if pinner:
                memory = PinnedAllocator(partial(pinned_empty, pinner))
            most = min(limit // 4, _MAX_CHUNK_BYTES)
            later = None if pinner else Allocator(converter._wrapper())
            yield from assemble.convert(frames, sizes, conversion, memory, most, later)
        else:
            pin = partial(pinned_copy, pinner, placement.skip_keys) if pinner else None
            schema = column_stats.widened(source.routing.schema)
            yield from assemble.collate(frames, sizes, schema, collate, pin)
