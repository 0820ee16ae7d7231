"""`Backend`: the stream and memory operations that a transfer needs, and torch's version."""

import contextlib
import ctypes
from typing import Any, Protocol

from batchwire._core import lazy_torch

_CU_STREAM_CAPTURE_MODE_RELAXED = 2


class Event(Protocol):
    """A point in a stream's work, which can be waited for."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Backend(Protocol):
    """An asynchronous device. The tests run the device path against a simulated one."""

    def bind_thread(self) -> None:
        """Makes this device current on a loader's background thread, which may then pin memory."""

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Makes this device current within a `with`. Leaving must not start the earlier device."""

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> Any: ...

    def pinned_like(self, tensor: Any) -> Any:
        """An empty pinned tensor with the shape, type and memory format of `tensor`."""

    def is_pinned(self, tensor: Any) -> bool: ...

    def side_stream(self) -> Any: ...

    def current_stream(self) -> Any:
        """The calling thread's stream on this device."""

    def copy(self, tensor: Any, stream: Any, non_blocking: bool) -> Any:
        """Allocates a device tensor on `stream`, and queues the copy of `tensor` on that stream."""

    def record(self, stream: Any) -> Event:
        """An event that completes once the work now queued on `stream` has."""

    def wait(self, stream: Any, event: Event) -> None:
        """Hold back later work on `stream` until `event` completes. The host goes on."""

    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Once `tensor` is freed, keep its memory until `stream` has done its queued work."""


class TorchBackend:
    """The backend of CUDA, ROCm and XPU."""

    def __init__(self, device: Any) -> None:
        self._torch = lazy_torch.load()
        self._module = self._torch.get_device_module(device.type)
        self._device = device
        self._side: Any = None

    def bind_thread(self) -> None:
        self._module.set_device(self._device.index)
        if self._device.type == "cuda" and self._torch.version.cuda:
            _allow_pinning_during_captures()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        guard: contextlib.AbstractContextManager[object] = self._module.device(self._device.index)
        return guard

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def pinned_like(self, tensor: Any) -> Any:
        return self._torch.empty_like(tensor, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: Any) -> bool:
        return bool(tensor.is_pinned())

    def side_stream(self) -> Any:
        # The allocator caches blocks by stream, so a new one each epoch would strand the last's.
        if self._side is None:
            self._side = self._module.Stream(self._device)
        return self._side

    def current_stream(self) -> Any:
        return self._module.current_stream(self._device)

    def copy(self, tensor: Any, stream: Any, non_blocking: bool) -> Any:
        with self._module.stream(stream):
            return tensor.to(self._device, non_blocking=non_blocking)

    def record(self, stream: Any) -> Event:
        event: Event = stream.record_event()
        return event

    def wait(self, stream: Any, event: Event) -> None:
        stream.wait_event(event)

    def record_stream(self, tensor: Any, stream: Any) -> None:
        tensor.record_stream(stream)


def _allow_pinning_during_captures() -> None:
    """Exempts the calling thread from the checks of a CUDA graph capture on another.

    To pin, torch calls `cudaHostAlloc` and `cudaEventQuery`. During a capture in the default mode,
    either one fails on any thread and ruins the capture, in case the graph depends on it. No graph
    depends on a batch that is yet to be handed over. Torch has no call for this, so the driver is
    asked.
    """
    with contextlib.suppress(OSError):  # Only Linux has the driver under this name.
        mode = ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
