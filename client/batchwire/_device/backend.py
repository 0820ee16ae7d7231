"""`Backend`: the stream and memory operations that a transfer needs."""

import contextlib
import ctypes
from typing import Any

from batchwire._core import lazy_torch

_CU_STREAM_CAPTURE_MODE_RELAXED = 2

# Torch's: a point in a stream's work, with `query` and `synchronize`.
Event = Any


class Backend:
    """A CUDA, ROCm or XPU device. The tests run the device path against a simulated one."""

    def __init__(self, device: Any) -> None:
        self._torch = lazy_torch.load()
        self._module = self._torch.get_device_module(device.type)
        self._device = device
        self._side: Any = None

    def bind_thread(self) -> None:
        """Makes this device current on a loader's background thread, which may then pin memory."""
        self._module.set_device(self._device.index)
        if self._device.type == "cuda" and self._torch.version.cuda:
            _allow_pinning_during_captures()

    def selected(self) -> Any:
        """Makes this device current within a `with`. Leaving does not start the earlier device."""
        return self._module.device(self._device.index)

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def pinned_like(self, tensor: Any) -> Any:
        """An empty pinned tensor with the shape, type and memory format of `tensor`."""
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
        """Allocates a device tensor on `stream`, and queues the copy of `tensor` on that stream."""
        with self._module.stream(stream):
            return tensor.to(self._device, non_blocking=non_blocking)

    def record(self, stream: Any) -> Event:
        """An event that completes once the work now queued on `stream` has."""
        return stream.record_event()

    def wait(self, stream: Any, event: Event) -> None:
        """Holds back later work on `stream` until `event` completes. The host goes on."""
        stream.wait_event(event)

    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Once `tensor` is freed, keeps its memory until `stream` has done its queued work."""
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
