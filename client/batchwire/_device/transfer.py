"""Copying batches to the device while the trainer computes.

Copies run on a side stream, one batch ahead. Four rules keep that safe. Breaking any of the first
three gives wrong values and no error.

1. The trainer's stream waits for the batch's own event before it may use the batch. Waiting for
   the whole side stream would wait for the next batch's copy too.
2. Each tensor is recorded on the trainer's stream. It was allocated on the side stream, so the
   allocator would otherwise hand its memory to the next copy while queued kernels still read it.
3. The source of a copy is held until its event completes, also on `break`, error and `close`.
   Torch guards only its own pinned blocks, and only against being freed.
4. The host stays at most one step ahead of the device. Otherwise a trainer that never
   synchronises would queue steps, each with its batch, until the device is full.

Everything here runs on the trainer's thread, with the loader's device selected. That thread's own
device is GPU 0 unless it has set another. Leaving a stream's context would switch back to it, and
so create a context there, of hundreds of MiB for each rank. Leaving a device's context does not.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

from batchwire._core import lazy_torch
from batchwire._core.meter import Meter
from batchwire._core.structure import map_leaves
from batchwire._device.backend import Backend, Event
from batchwire._device.placement import Placement
from batchwire._device.send import send


class Feed(Protocol):
    def next(self) -> Any: ...

    def ready(self) -> bool:
        """Whether `next` would return at once."""


@dataclass
class _Copy:
    batch: Any
    tensors: list[Any]
    event: Event
    has_objects: bool


class Transfer:
    """Copies the batches of a feed to the device, one ahead of the trainer."""

    def __init__(self, feed: Feed, placement: Placement, backend: Backend, meter: Meter) -> None:
        self._feed = feed
        self._placement = placement
        self._backend = backend
        self._meter = meter
        self._tensor_type = lazy_torch.load().Tensor
        self._stream = backend.side_stream()
        self._ahead: _Copy | Exception | None = None
        self._held: deque[tuple[Event, list[Any]]] = deque()
        self._handed: Event | None = None
        # For a step that the trainer has queued: the events of its batch's copy and of its end.
        self._step: tuple[Event | None, Event] | None = None

    def next(self) -> Any:
        with self._backend.selected():
            return self._next()

    def _next(self) -> Any:
        backend = self._backend
        consumer = backend.current_stream()
        self._keep_pace(backend.record(consumer))
        while self._held and self._held[0][0].query():
            self._held.popleft()

        copy, self._ahead = self._ahead, None
        if isinstance(copy, Exception):
            raise copy
        copy = copy or self._start(self._feed.next())
        if self._placement.non_blocking and self._feed.ready():
            try:
                self._ahead = self._start(self._feed.next())
            except Exception as error:  # It belongs to the next batch, and must not cost this one.
                self._ahead = error

        self._handed = copy.event
        backend.wait(consumer, copy.event)
        for tensor in copy.tensors:
            backend.record_stream(tensor, consumer)
        if copy.has_objects:
            # The tensors inside an object cannot be recorded, so it moves on the trainer's stream.
            return send(copy.batch, self._placement.device, False, self._placement.skip_keys)
        return copy.batch

    def close(self) -> None:
        self._ahead = None
        while self._held:
            with self._backend.selected():
                self._held[0][0].synchronize()
            self._held.popleft()

    def _keep_pace(self, step_ended: Event) -> None:
        """Waits for the step before the one just queued. Only its copy counts as a data wait."""
        earlier, self._step = self._step, (self._handed, step_ended)
        if earlier is not None:
            copied, ended = earlier
            if copied is not None:
                self._meter.begin_transfer()
                copied.synchronize()
                self._meter.end_transfer()
            ended.synchronize()

    def _start(self, batch: Any) -> _Copy:
        self._meter.begin_transfer()
        sources: list[Any] = []
        tensors: list[Any] = []
        has_objects = False

        def copy(leaf: Any) -> Any:
            nonlocal has_objects
            if not self._is_plain(leaf) or not leaf.is_cpu:
                has_objects |= hasattr(leaf, "to")
                return leaf
            sources.append(leaf)
            tensors.append(self._backend.copy(leaf, self._stream, self._placement.non_blocking))
            return tensors[-1]

        try:
            moved = map_leaves(copy, batch, self._placement.skip_keys)
        finally:
            event = self._backend.record(self._stream)
            self._held.append((event, sources))
            self._meter.end_transfer()
        return _Copy(moved, tensors, event, has_objects)

    def _is_plain(self, leaf: Any) -> bool:
        """Whether `record_stream` covers all of a value's memory."""
        is_tensor = type(leaf) is self._tensor_type
        return is_tensor and leaf.layout == lazy_torch.load().strided and not leaf.is_nested
