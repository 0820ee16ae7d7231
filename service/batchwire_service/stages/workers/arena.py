"""The shared memory in which workers leave their results."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections import deque

import numpy as np

from batchwire_proto.frames import LARGEST_BODY
from batchwire_proto.nesting import Array
from batchwire_service.cache import pages

# A result that does not fit goes through the worker's socket.
SLOT_BYTES = LARGEST_BODY


class Arena:
    """A sparse file without a name, cut into slots that each hold one result.

    A slot is free again once no array refers to it. That may happen on any thread, at any moment,
    so the arena takes no lock.

    Args:
        spares: How many free slots keep their pages, which saves faulting them in again.
    """

    def __init__(self, slots: int, spares: int) -> None:
        self.descriptor = _unnamed_file()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, slots * SLOT_BYTES)
        self._memory = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        self._spares = spares
        self._warm = deque[int]()
        self._cold = deque(range(0, len(self._memory), SLOT_BYTES))

    def lease(self) -> tuple[int, Array] | None:
        """A slot's offset and its memory, if one is free."""
        for free in (self._warm, self._cold):
            with contextlib.suppress(IndexError):
                offset = free.pop()
                # Every view of `slot` refers to it, because its own base is not an array.
                slot = np.frombuffer(self._memory[offset : offset + SLOT_BYTES].data, np.uint8)
                weakref.finalize(slot, self._free, offset).atexit = False
                return offset, slot
        return None

    def _free(self, offset: int) -> None:
        if len(self._warm) < self._spares:
            self._warm.append(offset)
            return
        pages.release(self._memory[offset : offset + SLOT_BYTES])
        self._cold.append(offset)


def _unnamed_file() -> int:
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("batchwire-workers")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
