"""Checks that need a fresh process, or may ruin theirs: `scenarios.py NAME ADDRESS`."""

import itertools
import sys
import threading
from unittest import mock

import psutil
import torch

import batchwire
from batchwire._device import backend
from batchwire._device.pinning import pinned_copy
from batchwire._loader.report import Reporter

SECONDS = 20


def use_gpu_1(address):
    """Without `set_device`, through every part that calls CUDA."""
    reported, send = threading.Event(), Reporter._send

    def note_report(*arguments):
        send(*arguments)
        reported.set()

    dataset = batchwire.Dataset(address)
    tensors, normalize = batchwire.Tensors(), {"x": (500, 300)}
    for options in ({}, {"pin_memory": False}, {"collate_fn": lambda batch: tensors(batch)}):
        reported.clear()
        with mock.patch.object(Reporter, "_send", note_report):
            loader = batchwire.Loader(dataset, 64, device="cuda:1", normalize=normalize, **options)
            batches = iter(loader)
            for batch in itertools.islice(batches, 8):
                assert batch["x"].device == torch.device("cuda:1")
                assert torch.cuda.current_device() == 0
            assert reported.wait(SECONDS)
        assert loader.stats()["batches"] == 8
        assert batchwire.memory_stats("cuda:1")["allocated_bytes"]
        assert batchwire.memory_stats()["device"] == "cuda:0"
        closer = threading.Thread(target=loader.close)
        closer.start()
        closer.join()
        assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [False, True]


def count_threads(_):
    """A parallel copy starts three, beside the caller's."""
    torch.set_num_threads(4)
    pinner = backend.Backend(torch.device("cuda:0"))
    pinner.bind_thread()
    image = torch.empty(64, 3, 224, 224, dtype=torch.bfloat16, memory_format=torch.channels_last)
    pinner.pinned_like(image).is_pinned()  # The driver starts its own threads.
    before = psutil.Process().num_threads()
    assert pinned_copy(pinner, (), image).is_pinned()
    assert psutil.Process().num_threads() < before + 3
    image.clone()
    assert psutil.Process().num_threads() >= before + 3, "torch's own copy starts none either"


class Gate:
    """A `collate_fn` that makes a batch only when told to, each too large for a cached block."""

    def __init__(self):
        self._waiting, self._go = threading.Semaphore(0), threading.Semaphore(0)
        self._size, self._is_open = 2**18, False

    def __call__(self, _):
        if not self._is_open:
            self._waiting.release()
            self._go.acquire(timeout=SECONDS)
            self._size *= 2
        return torch.full((self._size,), 7, dtype=torch.uint8)

    def let_one_pass(self):
        self._go.release()

    def await_next(self):
        """Whether the thread is back for another batch, and so has pinned the last."""
        return self._waiting.acquire(timeout=5)

    def open(self):
        self._is_open = True
        self._go.release()


def capture(address):
    """The loader pins a new block in the middle of each capture, which has the default mode."""
    dataset, gate, pinned = batchwire.Dataset(address), Gate(), []

    def double(x):
        if torch.cuda.is_current_stream_capturing():
            gate.let_one_pass()
            pinned.append(gate.await_next())
        return x * 2

    x = torch.ones(8, device="cuda")
    double(x)
    with batchwire.Loader(dataset, 1, collate_fn=gate, pin_memory=True) as loader:
        batches = iter(loader)
        gate.let_one_pass()
        next(batches)
        assert gate.await_next() and gate.await_next()

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = double(x)
        x.copy_(next(batches)[:8])
        graph.replay()
        assert y.tolist() == [14] * 8

        graphed = torch.cuda.make_graphed_callables(double, (x.clone().requires_grad_(),))
        assert graphed(next(batches)[:8].float().requires_grad_()).tolist() == [14] * 8
        gate.open()
    assert pinned == [True, True]


def capture_without_exemption(address):
    with mock.patch.object(backend, "_allow_pinning_during_captures"):
        capture(address)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
