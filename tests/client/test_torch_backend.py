"""`Backend` under torch's own context managers, with a stand-in for the CUDA runtime."""

import ctypes
import types

import pytest
import torch

from batchwire._core.meter import Meter
from batchwire._device import placement
from batchwire._device.backend import Backend
from batchwire._device.placement import DeviceOptions, Placement
from batchwire._device.transfer import Transfer

SECOND = torch.device("cuda:1")


class Runtime:
    """Follows c10/cuda/CUDAFunctions.cpp on CUDA 12: switching to a device creates its context.

    Only the way back out of a device guard creates none.
    """

    def __init__(self):
        self.current, self.contexts = 0, set()

    def exchange(self, index):
        self.contexts.add(index)
        return self.maybe_exchange(index)

    def maybe_exchange(self, index):
        earlier, self.current = self.current, index
        return earlier

    def set_stream(self, stream):
        if stream.device.index != self.current:
            self.exchange(stream.device.index)

    def stream(self, device=None):
        event = types.SimpleNamespace(query=lambda: True, synchronize=lambda: None)
        return types.SimpleNamespace(
            device=device or torch.device("cuda", self.current),
            record_event=lambda: event,
            wait_event=lambda _: None,
        )


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    for name, stand_in in {
        "_exchange_device": runtime.exchange,
        "_maybe_exchange_device": runtime.maybe_exchange,
        "set_device": runtime.exchange,
        "set_stream": runtime.set_stream,
        "current_stream": runtime.stream,
        "Stream": runtime.stream,
        "is_available": lambda: True,
        "current_device": lambda: runtime.current,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    return runtime


def test_a_bare_stream_context_starts_gpu_0(runtime):
    with torch.cuda.stream(runtime.stream(SECOND)):
        pass
    assert runtime.contexts == {0, 1}


def test_a_transfer_to_gpu_1_leaves_gpu_0_current_and_unstarted(runtime):
    backend = Backend(SECOND)
    feed = types.SimpleNamespace(next=lambda: torch.ones(1), ready=lambda: True)
    transfer = Transfer(feed, Placement(SECOND, backend, None, True, ()), backend, Meter())
    for call in (transfer.next, transfer.next, transfer.next, transfer.close):
        call()
        assert (runtime.current, runtime.contexts) == (0, {1})


@pytest.mark.parametrize(("cuda", "expected"), [("12.4", [2]), (None, [])], ids=["CUDA", "ROCm"])
def test_the_pinning_thread_asks_for_relaxed_capture_mode(runtime, monkeypatch, cuda, expected):
    modes = []
    prototype = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int))
    exchange = prototype(lambda mode: modes.append(mode[0]))
    driver = types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.__getitem__)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    Backend(SECOND).bind_thread()
    assert (runtime.current, modes) == (1, expected)


def test_a_driver_under_another_name_is_no_error(runtime, monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(f"no-{name}"))
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    Backend(SECOND).bind_thread()
    assert runtime.current == 1


def placed(device):
    return DeviceOptions(device, "auto", True, None, numpy=False).place(2**20)


@pytest.mark.parametrize(
    ("variable", "gpus", "current", "in_use", "given", "expected"),
    [
        ("LOCAL_RANK", 4, 0, [], "auto", 2),
        ("SLURM_LOCALID", 4, 0, [], "auto", 2),
        ("OMPI_COMM_WORLD_LOCAL_RANK", 4, 0, [0, 2], "auto", 2),
        ("LOCAL_RANK", 1, 0, [], "auto", 0),
        ("LOCAL_RANK", 4, 3, [], "auto", 3),
        ("LOCAL_RANK", 4, 0, [0], "auto", 0),
        ("LOCAL_RANK", 4, 0, [], "cuda:0", 0),
        ("NO_LAUNCHER", 4, 0, [], "auto", 0),
    ],
)
def test_auto_is_the_local_ranks_gpu_unless_one_was_chosen(
    runtime, monkeypatch, variable, gpus, current, in_use, given, expected
):
    def stats(device):
        return {"reserved_bytes.all.current": 512 * (device.index in in_use)}

    monkeypatch.setenv(variable, "2")
    monkeypatch.setattr(placement, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_stats", stats)
    runtime.current = current
    assert placed(given).device == torch.device("cuda", expected)
    assert (runtime.current, runtime.contexts) == (current, set())


def test_mps_gets_blocking_copies_even_if_its_module_has_streams(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(placement, "accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "Stream", object, raising=False)
    found = placed("auto")
    assert (found.device.type, found.backend, found.pinner) == ("mps", None, None)
