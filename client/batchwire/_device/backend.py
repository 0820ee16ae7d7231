"""The few things that the device path asks of an accelerator, and torch's way of doing them."""

from typing import Any, Protocol

from batchwire._core import lazy_torch


class Event(Protocol):
    """A point in a stream's work, which can be waited for."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Backend(Protocol):
    """An asynchronous device. The tests run the device path against a simulated one."""

    def bind_thread(self) -> None:
        """Make this device the calling thread's current one."""

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> Any: ...

    def is_pinned(self, tensor: Any) -> bool: ...

    def side_stream(self) -> Any: ...

    def current_stream(self) -> Any:
        """The calling thread's stream on this device."""

    def copy(self, tensor: Any, stream: Any, non_blocking: bool) -> Any:
        """Allocate on `stream`, and queue a copy to the device there."""

    def record(self, stream: Any) -> Event:
        """An event that completes once the work now queued on `stream` has."""

    def wait(self, stream: Any, event: Event) -> None:
        """Hold back later work on `stream` until `event` completes. The host goes on."""

    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Once `tensor` is freed, keep its memory until `stream` has done its queued work."""


class TorchBackend:
    """The backend of CUDA, ROCm, XPU and any other device whose torch module has streams."""

    def __init__(self, device: Any) -> None:
        self._torch = lazy_torch.load()
        self._module = self._torch.get_device_module(device.type)
        self._device = device
        self._side: Any = None

    def bind_thread(self) -> None:
        self._module.set_device(self._device.index)

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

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
