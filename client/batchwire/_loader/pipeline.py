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
from batchwire._loader.prefetch import Prefetcher
from batchwire_proto import column_stats
from batchwire_proto.frames import FRAME_BYTES

Collate = Callable[..., Any]

_MAX_CHUNK_BYTES = 4 * FRAME_BYTES


def built_in(collate: Collate) -> Converter | None:
    """The `collate_fn`, if it is `Tensors` or `Arrays`. A subclass may override `__call__`."""
    return cast(Converter, collate) if type(collate) in (Tensors, Arrays) else None


class Pipeline(contextlib.ExitStack):
    """Gives a prefetcher's batches from `next`, on their device. Closing it ends every stage."""

    def __init__(
        self,
        feed: Prefetcher,
        placement: Placement,
        meter: Meter,
        normalize: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__()
        self.callback(meter.stop)
        self.callback(feed.close)
        placed: Callable[[], Any] = feed.next
        if placement.backend is not None:
            transfer = Transfer(feed, placement, placement.backend, meter)
            self.callback(transfer.close)
            placed = transfer.next
        elif placement.device is not None:
            placed = partial(_send_blocking, feed, placement, meter)
        self.next: Callable[[], Any] = (lambda: normalize(placed())) if normalize else placed


def _send_blocking(feed: Prefetcher, placement: Placement, meter: Meter) -> Any:
    batch = feed.next()
    meter.begin_transfer()
    batch = send(batch, placement.device, False, placement.skip_keys)
    meter.end_transfer()
    return batch


def timed(frames: Frames, meter: Meter) -> Frames:
    """Passes frames on, and times each wait for one. A wait that ends in an error stays open."""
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
