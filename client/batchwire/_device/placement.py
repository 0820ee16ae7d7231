"""Choosing the device, and whether to pin."""

import functools
import importlib.util
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from batchwire._core import checks, launchers, lazy_torch
from batchwire._core.memory_stats import memory_stats
from batchwire._device.backend import Backend
from batchwire_proto.errors import OptionError

# Below this, a pageable copy is about as quick, and cheaper to set up. Ray Data measured a loss
# from pinning at batch size 32.
PIN_FROM_BYTES = 256 * 2**10
# The kinds of device whose streams `Backend` can drive. ROCm is "cuda" too.
_WITH_STREAMS = "cuda", "xpu"


@dataclass(frozen=True)
class Placement:
    """Where one pass puts its batches.

    Attributes:
        device: A `torch.device` with its index, or None to leave batches on the host.
        backend: The device's stream operations, or None if the device has no streams.
        pinner: The backend that pins the batches, or None if batches are not pinned.
    """

    device: Any
    backend: Backend | None
    pinner: Backend | None
    non_blocking: bool
    skip_keys: Collection[str]


class DeviceOptions:
    """A loader's device arguments. Checking them starts no accelerator."""

    def __init__(
        self, device: Any, pin_memory: Any, non_blocking: Any, skip_keys: Any, *, numpy: bool
    ) -> None:
        if pin_memory not in ("auto", True, False):
            raise OptionError(f"pin_memory must be 'auto', True or False, not {pin_memory!r}.")
        self._pin_memory = pin_memory
        self._non_blocking = checks.flag("non_blocking", non_blocking)
        self._skip_keys = [] if skip_keys is None else checks.names("skip_keys", skip_keys)
        on_host = device is None or str(device) == "cpu"
        if numpy and not on_host and device != "auto":
            raise OptionError(f"Arrays gives NumPy, which cannot go to {device!r}. Use Tensors.")
        self._has_torch = not numpy and importlib.util.find_spec("torch") is not None
        self._device = None if on_host else device if device == "auto" else parse(device)
        self._warned = False

    def place(self, batch_bytes: float) -> Placement:
        """Chooses a pass's device and pinning. Call it on the trainer's thread, for its device."""
        device = self._accelerator() if isinstance(self._device, str) else self._device
        device = None if device is None or device.type == "cpu" else indexed(device)
        backend = None if device is None else backend_for(device)
        pinner = None
        if self._pin_memory == "auto":
            pinner = backend if batch_bytes >= PIN_FROM_BYTES else None
        elif self._pin_memory:
            pinner = backend or self._host_pinner()
        return Placement(device, backend, pinner, self._non_blocking, self._skip_keys)

    def _accelerator(self) -> Any:
        return automatic() if self._has_torch else None

    def _host_pinner(self) -> Backend | None:
        device = self._accelerator()
        pinner = None if device is None else backend_for(indexed(device))
        if pinner is None and not self._warned:
            self._warned = True
            warnings.warn(
                "pin_memory=True has no effect: there is no accelerator to pin tensors for.",
                stacklevel=2,
            )
        return pinner


def accelerator() -> Any:
    torch = lazy_torch.load()
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def automatic() -> Any:
    """The device that "auto" means, or None: the one that the user chose, or the local rank's.

    The current device is 0 until another is set, so that alone shows no choice. GPU 0 counts as
    chosen if this process has tensors there, and none on its local rank's GPU.
    """
    device, rank = accelerator(), launchers.local_rank()
    if not rank or device is None or device.type not in _WITH_STREAMS or indexed(device).index:
        return device
    torch = lazy_torch.load()
    # A launcher may show each process only its own GPU, or start more processes than GPUs.
    own = torch.device(device.type, rank % getattr(torch, device.type).device_count())
    in_use = (each for each in (own, indexed(device)) if memory_stats(each)["reserved_bytes"])
    return next(in_use, own)


def parse(device: Any) -> Any:
    torch = lazy_torch.load()
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(
            f"device must be 'auto', 'cpu' or a torch device such as 'cuda:0', not {device!r}."
        ) from error
    module = getattr(torch, parsed.type, None)
    if parsed.type != "cpu" and hasattr(module, "device_count"):
        count = module.device_count()  # type: ignore[union-attr]
        if (parsed.index or 0) >= count:
            raise OptionError(
                f"device is {device!r}, but torch finds {count} {parsed.type} devices here. "
                "Use device='auto' to take what there is."
            )
    return parsed


def indexed(device: Any) -> Any:
    torch = lazy_torch.load()
    current = getattr(getattr(torch, device.type, None), "current_device", None)
    if device.index is None and current is not None and device.type != "cpu":
        return torch.device(device.type, current())
    return device


@functools.cache
def backend_for(device: Any) -> Backend | None:
    """A device's backend, or None for a kind such as MPS, to which copies block."""
    return Backend(device) if device.type in _WITH_STREAMS else None
