"""Reading the trainer's memory, in one shape for every backend."""

import sys
from collections.abc import Callable
from typing import Any

import psutil


def memory_stats(device: Any = None) -> dict[str, Any]:
    """The memory of a device and of this process. It never raises, and never starts a device.

    Args:
        device: A torch device. The default is the current accelerator if it has been started, and
            otherwise the CPU.

    Returns:
        A dict of `device`, `allocated_bytes`, `peak_allocated_bytes`, `reserved_bytes`,
        `total_bytes`, `pinned_bytes` and `host_rss_bytes`. A figure that cannot be read is None.
    """
    # If torch has not been imported, it holds no memory.
    torch: Any = sys.modules.get("torch")
    # A call into torch while another thread is importing it can deadlock the process.
    if _attempt(lambda: torch.__spec__._initializing):
        torch = None
    if device is None or (isinstance(device, str) and device == "auto"):
        device = _attempt(lambda: _started_accelerator(torch)) or "cpu"
    device = _attempt(lambda: torch.device(device)) or device
    name = _attempt(lambda: str(device))
    module = _attempt(lambda: getattr(torch, device.type))
    readers: dict[str, Callable[[], Any]] = {}
    if name and name.partition(":")[0] == "cpu":
        readers["total_bytes"] = lambda: psutil.virtual_memory().total
    elif name and name.partition(":")[0] == "mps":
        readers["allocated_bytes"] = lambda: module.current_allocated_memory()
        readers["reserved_bytes"] = lambda: module.driver_allocated_memory()
        readers["total_bytes"] = lambda: module.recommended_max_memory()
    elif _attempt(lambda: module.is_initialized()):
        stats = _attempt(lambda: module.memory_stats(device))
        host = _attempt(lambda: module.host_memory_stats())
        readers["allocated_bytes"] = lambda: stats["allocated_bytes.all.current"]
        readers["peak_allocated_bytes"] = lambda: stats["allocated_bytes.all.peak"]
        readers["reserved_bytes"] = lambda: stats["reserved_bytes.all.current"]
        readers["total_bytes"] = lambda: module.get_device_properties(device).total_memory
        # Versions of torch that have no "reserved" figure count cached blocks as allocated.
        readers["pinned_bytes"] = lambda: host.get(
            "reserved_bytes.current", host.get("allocated_bytes.current")
        )
    readers["host_rss_bytes"] = lambda: psutil.Process().memory_info().rss
    return {"device": name} | {key: _figure(readers.get(key)) for key in _FIGURES}


_FIGURES = (
    "allocated_bytes",
    "peak_allocated_bytes",
    "reserved_bytes",
    "total_bytes",
    "pinned_bytes",
    "host_rss_bytes",
)


def _started_accelerator(torch: Any) -> Any:
    """The current accelerator, if it is started. CUDA's `is_available` would start the driver."""
    kind = torch.accelerator.current_accelerator().type
    module = getattr(torch, kind)
    if kind == "mps":
        return kind if module.is_available() else None
    return torch.device(kind, module.current_device()) if module.is_initialized() else None


def _figure(read: Callable[[], Any] | None) -> int | None:
    figure: int | None = None if read is None else _attempt(lambda: int(read()))
    return figure


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:
        return None
