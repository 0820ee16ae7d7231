"""The stages of one pass, wired together: receive, assemble, prefetch, transfer."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

import pyarrow as pa

from batchwire._convert import assemble
from batchwire._convert.assemble import Chunk
from batchwire._convert.collate import Arrays, Converter, Tensors
from batchwire._convert.memory import Memory, PinnedMemory, Pool
from batchwire._core.meter import Meter
from batchwire._data.dataset import Dataset
from batchwire._data.interleave import Frame
from batchwire._data.mixture import Mixture
from batchwire._device.placement import Placement
from batchwire._device.send import send
from batchwire._device.transfer import Transfer
from batchwire._loader.prefetch import Prefetcher
from batchwire_proto import channel
from batchwire_proto.frames import FRAME_BYTES

Collate = Callable[[pa.RecordBatch], Any]

_MAX_CHUNK_BYTES = 4 * FRAME_BYTES


def built_in(collate: Collate) -> Converter | None:
    """A subclass may override `__call__`, so it is called like any other function."""
    return (
        collate if isinstance(collate, Converter) and type(collate) in (Tensors, Arrays) else None
    )


class _HostFeed:
    """Single batches from the prefetcher's chunks. It keeps none that it has handed on."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self._prefetcher = prefetcher
        self._batches: list[Any] = []

    def next(self) -> Any:
        if not self._batches:
            self._batches = self._prefetcher.take()
            self._batches.reverse()
        return self._batches.pop()

    def ready(self) -> bool:
        return bool(self._batches) or self._prefetcher.ready()

    def close(self) -> None:
        self._batches.clear()
        self._prefetcher.close()


class Pipeline:
    """Gives the batches of `chunks` from `next`, made ahead within `limit` bytes."""

    def __init__(
        self,
        chunks: Generator[Chunk, None, None],
        cancel: Callable[[], None],
        limit: int,
        placement: Placement,
        meter: Meter,
    ) -> None:
        channel.keep_freed_memory()
        self.meter = meter
        self._stages = contextlib.ExitStack()
        self._stages.callback(meter.stop)
        feed = _HostFeed(Prefetcher(chunks, cancel, limit, meter))
        self._stages.callback(feed.close)
        self.next: Callable[[], Any] = feed.next
        if placement.backend is not None:
            transfer = Transfer(feed, placement, placement.backend, meter.waits)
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
    began = time.perf_counter()
    batch = send(batch, placement.device, False, placement.skip_keys)
    meter.waits.transfer += time.perf_counter() - began
    return batch


def followed_by(
    chunks: Generator[Chunk, None, None], work: Callable[[], None]
) -> Generator[Chunk, None, None]:
    yield from chunks
    work()


def make_chunks(
    frames: Generator[Frame, None, None],
    sizes: Iterable[int],
    data: Dataset | Mixture,
    collate: Collate,
    placement: Placement,
    pool: Pool,
    limit: int,
) -> Generator[Chunk, None, None]:
    """Runs on the background thread."""
    if backend := placement.backend or placement.pinner:
        backend.bind_thread()
    with contextlib.closing(frames):
        if converter := built_in(collate):
            plan = converter._plan(data._wire_schema)
            memory = Memory(converter._wrapper(), pool)
            if placement.pinner:
                memory = PinnedMemory(placement.pinned_empty)
            yield from assemble.convert(
                frames, sizes, plan, memory, min(limit // 4, _MAX_CHUNK_BYTES)
            )
        else:
            pin = placement.pin if placement.pinner else None
            yield from assemble.collate(frames, sizes, data.schema, collate, pin)
