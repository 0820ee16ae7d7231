"""An asynchronous device that is as unkind as a real one is allowed to be.

Work is queued on streams and runs late, in an order that a seeded schedule picks. Freed device
blocks are poisoned and reused at once, unless `record_stream` protects them. A copy whose source
has been freed delivers poison. A call from a thread on which the device is not current is noted,
since on CUDA it could start GPU 0.
"""

import contextlib
import random
import threading
import weakref
from collections import deque

import numpy as np
import torch

POISON = 0xEE


class Event:
    def __init__(self, stream):
        self.stream = stream
        self.done = False

    def query(self):
        self.stream.note_call("query")
        return self.done

    def synchronize(self):
        self.stream.note_call("synchronize")
        self.finish()

    def finish(self):
        while not self.done:
            self.stream.queue.popleft()()


class Stream:
    def __init__(self, note_call):
        self.queue = deque()
        self.note_call = note_call

    def record(self):
        event = Event(self)
        self.queue.append(lambda: setattr(event, "done", True))
        return event


class Block:
    def __init__(self, size):
        self.memory = np.full(size, POISON, np.uint8)
        self.users = set()
        self.pending = []


class SimulatedDevice:
    """Stands for `Backend`. `eagerness` is the chance that the side stream runs when it could."""

    def __init__(self, eagerness, seed=0):
        self.side, self.compute = Stream(self._note_call), Stream(self._note_call)
        self.blocks, self.bound, self.blocking = [], [], set()
        self.copies = self.lost_sources = self.pageable_copies = 0
        self.fail_at_copy = None
        self.selecting, self.stray_calls = [], set()
        self._eagerness = eagerness
        self._random = random.Random(seed)
        self._free = []
        self._live = {}
        self._pinned = set()

    def bind_thread(self):
        self.bound.append(threading.current_thread())

    @contextlib.contextmanager
    def selected(self):
        self.selecting.append(threading.current_thread())
        try:
            yield
        finally:
            self.selecting.remove(threading.current_thread())

    def _note_call(self, name):
        if threading.current_thread() not in self.bound + self.selecting:
            self.stray_calls.add(name)

    def pinned_empty(self, shape, dtype):
        return self._pin(torch.empty(shape, dtype=dtype))

    def pinned_like(self, tensor):
        return self._pin(torch.empty_like(tensor))

    def _pin(self, tensor):
        self._note_call("pin")
        self._pinned.add(id(tensor))
        weakref.finalize(tensor, self._pinned.discard, id(tensor))
        return tensor

    def is_pinned(self, tensor):
        self._note_call("is_pinned")
        return id(tensor) in self._pinned

    def side_stream(self):
        return self.side

    def current_stream(self):
        return self.compute

    def copy(self, tensor, stream, non_blocking):
        self._note_call("copy")
        self.copies += 1
        if self.copies == self.fail_at_copy:
            raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
        self.pageable_copies += not self.is_pinned(tensor)
        self.blocking.add(not non_blocking)
        result, block = self._allocate(tensor)
        source, strides = weakref.ref(tensor), result.stride()

        def run():
            if (alive := source()) is None:
                self.lost_sources += 1
                block.memory.fill(POISON)
            else:
                flat = torch.from_numpy(block.memory).view(alive.dtype)
                flat.as_strided(alive.shape, strides).copy_(alive)

        stream.queue.append(run)
        if not non_blocking:
            stream.record().finish()
        self._run_some()
        return result

    def record(self, stream):
        self._note_call("record")
        return stream.record()

    def wait(self, stream, event):
        self._note_call("wait")
        stream.queue.append(event.finish)

    def record_stream(self, tensor, stream):
        self._live[tensor.data_ptr()].users.add(stream)

    def holds(self, tensor):
        return tensor.data_ptr() in self._live

    def launch(self, tensor, results):
        """Queue a kernel that reads `tensor`. Like a real one, it has only the address."""
        memory = self._live[tensor.data_ptr()].memory.view(tensor.numpy().dtype)
        self.compute.queue.append(lambda: results.append(memory.copy()))
        self._run_some()

    def synchronize(self):
        self.compute.record().finish()
        self.side.record().finish()

    def _run_some(self):
        while self.side.queue and self._random.random() < self._eagerness:
            self.side.queue.popleft()()

    def _allocate(self, like):
        for block in self._free:
            if len(block.memory) == like.nbytes and all(event.done for event in block.pending):
                self._free.remove(block)
                self.side.queue.append(lambda block=block: block.memory.fill(POISON))
                break
        else:
            block = Block(like.nbytes)
            self.blocks.append(block)
        lease = np.frombuffer(block.memory.data, np.uint8)
        strides = torch.empty_like(like).stride()
        tensor = torch.from_numpy(lease).view(like.dtype).as_strided(like.shape, strides)
        self._live[tensor.data_ptr()] = block
        weakref.finalize(lease, self._release, tensor.data_ptr())
        return tensor, block

    def _release(self, address):
        block = self._live.pop(address)
        block.pending, block.users = [stream.record() for stream in block.users], set()
        self._free.append(block)
