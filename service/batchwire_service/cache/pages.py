"""Asking the kernel for mapped pages before they are touched.

A page fault waits for one read. Hints let the disk work on all of a frame's rows at once. They cost
a system call each, so they are given only while gathering is seen to reach the disk.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import numpy as np
import psutil

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_service.core import machine

# The addresses at which some spans of memory begin and end.
Spans = tuple[Indices, Indices]

# A table that fits in memory will all be needed, so it is read in pieces that suit a disk.
_LARGE_PIECE = 2**17
# A longer span is left to the kernel's own read-ahead. It may be a video, of which little is read.
_LONGEST_SPAN = 2**24

if sys.platform == "linux":
    import resource

    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def disk_reads() -> tuple[int, int]:
        """Counters: the process's faults that waited for the disk, and this thread's reads."""
        everyone, thread = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
        return everyone.ru_majflt, thread.ru_inblock

    def _hint(address: int, size: int) -> None:
        _madvise(address, size, mmap.MADV_WILLNEED)

    def release(memory: Array) -> None:
        """Frees the pages of some shared memory, without holding the GIL meanwhile."""
        _madvise(memory.ctypes.data, memory.nbytes, mmap.MADV_REMOVE)

else:

    def disk_reads() -> tuple[int, int]:
        return 0, 0

    def _hint(address: int, size: int) -> None:
        pass

    def release(memory: Array) -> None:
        pass


def spans(values: Array, starts: Indices, stops: Indices) -> Spans:
    """The addresses of these ranges along the first axis of `values`."""
    address, size = values.ctypes.data, values.strides[0]
    return address + starts * size, address + stops * size


def piece_for(table_bytes: int) -> int:
    """The unit in which `request` asks for a table of this size."""
    memory = min(psutil.virtual_memory().available, machine.cgroup_limit() or 2**62)
    return _LARGE_PIECE if 2 * table_bytes < memory else mmap.PAGESIZE


def request(wanted: Iterable[Spans], piece: int) -> None:
    """Asks the kernel to read these spans ahead, in whole pieces of `piece` bytes."""
    for starts, stops in wanted:
        firsts, ends = starts // piece, -(-stops // piece)
        asked = (stops > starts) & (stops - starts <= _LONGEST_SPAN)
        # The kernel reads only so much for one hint, so a long span is asked for in parts.
        pieces = np.unique(nesting.expand(firsts[asked], (ends - firsts)[asked]))
        apart = np.diff(pieces, prepend=-2) > 1
        begins = np.flatnonzero(apart | (pieces * piece % _LARGE_PIECE == 0))
        sizes = np.diff(begins, append=len(pieces)) * piece
        for address, size in zip((pieces[begins] * piece).tolist(), sizes.tolist(), strict=True):
            _hint(address, size)
