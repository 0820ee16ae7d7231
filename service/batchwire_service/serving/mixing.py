"""Gathering the rows of several selections in one order, for a mixture whose sources are all here.

Each source's rows of a *slab* are gathered together, and frames are then taken from the slab. For
a few sources a slab is one frame, which stays in the CPU's cache. For hundreds it is many frames,
since every source costs some calls for each slab.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting, scatter
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.picks import Picks
from batchwire_service.cache import mapping
from batchwire_service.datasets.view import View
from batchwire_service.tables.base import Gather

_BYTES_FOR_A_SOURCE, _MAX_SLAB_BYTES = 2**15, 2**24
_SHARE_OF_MEMORY = 64


class ReadSource(NamedTuple):
    """One source of a Read. `first_row` is the whole dataset's number for this server's row 0."""

    view: View
    order: pb.Order
    first_row: int


def slab_bytes(sources: int, memory: int) -> int:
    return min(sources * _BYTES_FOR_A_SOURCE, _MAX_SLAB_BYTES, memory // _SHARE_OF_MEMORY)


def dense_bytes(views: Sequence[View]) -> list[int]:
    """The bytes of a row in each column, or zeros unless all are dense in one way in all views."""
    first = views[0].columns.dense_bytes
    are_alike = all(
        view.columns.dense_bytes == first and view.schema.equals(views[0].schema, True)
        for view in views
    )
    return first if are_alike and all(first) else [0] * len(first)


class MixedGather(Gather):
    """Gathers picks from several sources. The `rows` of its methods are places among the picks.

    Args:
        dense_bytes: What `dense_bytes` gives for the members.

    Attributes:
        ids: The picked rows' numbers in their own datasets.
    """

    def __init__(
        self, members: Mapping[int, ReadSource], picks: Picks, slab: int, dense_bytes: list[int]
    ) -> None:
        self._members, self._slab_bytes, self._dense_bytes = members, slab, dense_bytes
        self._sources = cast(Indices, picks.sources)
        self._rows, self._sizes, self.ids = np.empty((3, len(picks)), np.int64)
        for source, slots in scatter.slots_by_owner(self._sources):
            view, order, first_row = members[source]
            self._rows[slots] = rows = view.table.rows_at(order, picks[slots])
            self._sizes[slots], self.ids[slots] = view.columns.sizes(rows), rows + first_row
        self._filled = nesting.offsets_of(self._sizes)
        # The slab's first place, the slab's row for each place from there on, and its columns.
        self._slab: tuple[int, Indices, list[Array | pa.Array]] = 0, np.empty(0, np.int64), []

    def sizes(self, rows: Indices) -> Indices:
        return self._sizes[rows]

    def prefetch(self, rows: Indices) -> None:
        for view, slots in self._by_view(rows[0], rows[-1] + 1):
            view.columns.prefetch(self._rows[rows[0] + slots])

    def take(self, rows: Indices) -> list[pa.Array]:
        is_dense = all(self._dense_bytes)
        if not is_dense and len(rows) > 1:
            order, columns = self._from_slab(rows)
            return [nesting.take(column, order, compact=False) for column in columns]
        # One row may be huge, and needs no slab. Dense arrays of one length differ only in their
        # last buffer, so copies of the first row give those their form.
        ((view, _),) = self._by_view(rows[0], rows[0] + 1)
        with mapping.Guard(view.table.stored.is_intact):
            arrays = view.columns.take(self._rows[rows[:1]].repeat(len(rows)))
        if len(rows) > 1:
            self.take_into(rows, [np.frombuffer(a.buffers()[-1], np.uint8) for a in arrays])
        return arrays

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        order, columns = self._from_slab(rows)
        for column, target in zip(columns, targets, strict=False):
            column.take(order, 0, target.reshape(len(rows), -1), "clip")

    def _by_view(self, start: int, stop: int) -> Iterator[tuple[View, Indices]]:
        for source, slots in scatter.slots_by_owner(self._sources[start:stop]):
            yield self._members[source].view, slots

    def _from_slab(self, rows: Indices) -> tuple[Indices, list[Array | pa.Array]]:
        """Gives the slab's rows for these consecutive places, and the slab's columns."""
        if not self._slab[0] <= rows[0] <= rows[-1] < self._slab[0] + len(self._slab[1]):
            self._slab = 0, rows[:0], []
            full = self._filled.searchsorted(self._filled[rows[0]] + self._slab_bytes, "right")
            self._slab = self._gathered(rows[0], max(rows[-1] + 1, full - 1))
        start, order, columns = self._slab
        return order[rows[0] - start : rows[-1] + 1 - start], columns

    def _gathered(self, start: int, stop: int) -> tuple[int, Indices, list[Array | pa.Array]]:
        views, slots = zip(*self._by_view(start, stop), strict=True)
        by_source = np.concatenate(slots)
        rows = np.split(self._rows[start + by_source], np.cumsum(list(map(len, slots)))[:-1])
        order = np.empty(stop - start, np.int64)
        order[by_source] = np.arange(stop - start)
        with mapping.Guard(lambda: all(view.table.stored.is_intact() for view in views)):
            if all(self._dense_bytes):
                return start, order, self._dense_columns(views, rows)
            pieces = [view.columns.take(own) for view, own in zip(views, rows, strict=True)]
        return start, order, [pa.concat_arrays(own) for own in zip(*pieces, strict=True)]

    def _dense_columns(self, views: Sequence[View], rows: list[Indices]) -> list[Array]:
        total, at = sum(map(len, rows)), 0
        columns = [np.empty((total, size), np.uint8) for size in self._dense_bytes]
        for view, own in zip(views, rows, strict=True):
            targets = [column[at : at + len(own)].reshape(-1) for column in columns]
            view.columns.take_into(own, targets)
            at += len(own)
        return columns
