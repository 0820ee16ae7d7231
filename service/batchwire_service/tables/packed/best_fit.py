"""Whole documents in rows, by best fit decreasing.

The longest document goes first, into the fullest row that has room for it, or else a new one.
Documents of one size are interchangeable, and so are rows that hold the same sizes. So the packing
is worked out on the histogram of sizes, in runs of such rows, at a cost that does not depend on the
number of documents. All that is kept for a document is its place in a list that is sorted by size.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import Check
from batchwire_service.tables.packed.base import DOCUMENTS_AT_ONCE, Packing

_PURPOSE = "Packing whole documents"

_Chunks = Iterator[tuple[Indices, Indices]]


class _Assignment(NamedTuple):
    """`each` documents of one size go into each of some consecutive rows.

    The n-th of them in row r is at `base + r + n * stride` in the sorted list, so that those in a
    row lie far apart in the dataset.
    """

    base: int
    stride: int
    each: int
    size: int
    before: "_Assignment | None"


class _RowRun(NamedTuple):
    """Consecutive rows that hold the same sizes."""

    start: int
    stop: int
    last: _Assignment | None


class BestFit(Packing):
    """Packs whole documents, the longest first, each into the fullest row that has room for it.

    No document may be larger than a row. Empty ones are in none.
    """

    def __init__(
        self,
        offsets: Indices,
        kept: Array | None,
        row_size: int,
        budget: Budget,
        check: Check,
        groups: Indices,
    ) -> None:
        self._offsets, self.rows = offsets, 0
        bounds = groups.tolist()
        dtype = np.uint32 if len(offsets) <= 2**32 else np.int64
        self._sorted = budget.array(bounds[-1], dtype, _PURPOSE)
        empty = np.empty(0, np.int64)
        parts = [(empty, empty, empty.reshape(2, 0))]
        for start, stop in itertools.pairwise(bounds):
            documents = partial(_chunks, offsets, kept, range(start, stop), check)
            sizes, counts = _histogram(documents())
            firsts = nesting.offsets_of(counts)[:-1] + start
            _sort_into(self._sorted, documents(), sizes, firsts.copy())
            rows = _OpenRows(row_size, self.rows)
            for size, count, first in np.array([sizes, counts, firsts]).T[::-1].tolist():
                check()
                rows.place(size, count if size else 0, first)
            self.rows = rows.count
            parts.append(_tabulated(rows.runs(), budget))
        run_starts, run_counts, slots = zip(*parts, strict=True)
        self._run_starts, self._counts = np.concatenate(run_starts), np.concatenate(run_counts)
        self._firsts = nesting.offsets_of(self._counts)
        self._slots = slots[-1]
        if len(bounds) > 2:
            self._slots = budget.array(2 * int(self._firsts[-1]), np.int64, _PURPOSE).reshape(2, -1)
            np.concatenate(slots, 1, out=self._slots)

    def pieces(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        run = self._run_starts.searchsorted(rows, "right") - 1
        counts = self._counts[run]
        places, sizes = self._slots.take(nesting.expand(self._firsts[run], counts), 1)
        return counts, self._offsets.take(self._sorted.take(places + rows.repeat(counts))), sizes


class _OpenRows:
    """The rows so far, in runs, by the room that they have left."""

    def __init__(self, row_size: int, first: int) -> None:
        self.count, self._row_size = first, row_size
        self._by_room = defaultdict[int, list[_RowRun]](list)
        self._rooms: list[int] = []

    def place(self, size: int, count: int, first: int) -> None:
        """Places the `count` documents of one size, which begin at `first` in the sorted list."""
        while count:
            room, run = self._fullest(size, count)
            # A row that takes one is then the fullest again, for as long as it has room.
            each = min(room // size, count)
            rows = min(run.stop - run.start, count // each)
            placement = _Assignment(first - run.start, rows, each, size, run.last)
            self._keep(room - each * size, _RowRun(run.start, run.start + rows, placement))
            if run.start + rows < run.stop:
                self._keep(room, run._replace(start=run.start + rows))
            count, first = count - rows * each, first + rows * each

    def runs(self) -> list[_RowRun]:
        every = (run for runs in self._by_room.values() for run in runs)
        return sorted(every, key=lambda run: run.start)

    def _fullest(self, size: int, count: int) -> tuple[int, _RowRun]:
        """Takes out the run with the least room that is enough, or begins one."""
        at = bisect.bisect_left(self._rooms, size)
        if at == len(self._rooms):
            start = self.count
            self.count += -(-count // (self._row_size // size))
            return self._row_size, _RowRun(start, self.count, None)
        runs = self._by_room[room := self._rooms[at]]
        if len(runs) == 1:
            del self._rooms[at]
        return room, runs.pop()

    def _keep(self, room: int, run: _RowRun) -> None:
        if not self._by_room[room]:
            bisect.insort(self._rooms, room)
        self._by_room[room].append(run)


def _tabulated(runs: list[_RowRun], budget: Budget) -> tuple[Indices, Indices, Indices]:
    """Each run's first row, the documents in each of its rows, and a slot for each of those.

    A slot has the document's place in the sorted list less the row, and its size.
    """
    chains = [_chain(run.last) for run in runs]
    counts = np.array([sum(p.each for p in chain) for chain in chains], np.int64)
    slots, at = budget.array(2 * int(counts.sum()), np.int64, _PURPOSE).reshape(2, -1), 0
    for base, stride, each, size, _ in itertools.chain.from_iterable(chains):
        slots[0, at : at + each] = np.arange(base, base + each * stride, stride)
        slots[1, at : at + each] = size
        at += each
    return np.array([run.start for run in runs], np.int64), counts, slots


def _chain(placement: _Assignment | None) -> list[_Assignment]:
    found = []
    while placement:
        found.append(placement)
        placement = placement.before
    return found[::-1]


def _chunks(offsets: Indices, kept: Array | None, some: range, check: Check) -> _Chunks:
    """The numbers of some of the chosen documents, and their sizes."""
    for at in some[::DOCUMENTS_AT_ONCE]:
        check()
        stop = min(at + DOCUMENTS_AT_ONCE, some.stop)
        documents = np.arange(at, stop) if kept is None else kept[at:stop].astype(np.int64)
        yield documents, offsets[documents + 1] - offsets[documents]


def _histogram(chunks: _Chunks) -> tuple[Indices, Indices]:
    """The sizes that there are, in rising order, and how many documents have each."""
    sizes, counts = np.empty((2, 0), np.int64)
    for _, own in chunks:
        seen, times = np.unique(own, return_counts=True)
        sizes, places = np.unique(np.append(sizes, seen), return_inverse=True)
        counts = np.bincount(places, np.append(counts, times)).astype(np.int64)
    return sizes, counts


def _sort_into(target: Array, chunks: _Chunks, sizes: Indices, free: Indices) -> None:
    """Sorts documents by size, stably. `free` is the next place for each of `sizes`."""
    for documents, own in chunks:
        # With the index in its low bits, a plain sort is stable, and several times as fast.
        keys = np.sort(own * DOCUMENTS_AT_ONCE + np.arange(len(own)))
        ordered, order = np.divmod(keys, DOCUMENTS_AT_ONCE)
        begins = np.flatnonzero(np.diff(ordered, prepend=-1))
        times, kinds = np.diff(begins, append=len(own)), sizes.searchsorted(ordered[begins])
        target[nesting.expand(free[kinds], times)] = documents[order]
        free[kinds] += times
