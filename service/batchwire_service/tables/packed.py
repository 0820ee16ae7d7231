"""Serving documents as rows of one length.

The cache holds each document with its end token. Row r is tokens `r * length` onwards of the
chosen documents, joined, so any row is found by a binary search.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import layout, pages
from batchwire_service.cache.rows import CachedRows
from batchwire_service.config.dataset import PackSettings
from batchwire_service.core.budget import Budget
from batchwire_service.order.sequence import EpochOrder
from batchwire_service.tables import base
from batchwire_service.tables.base import (
    Check,
    Fingerprint,
    Locate,
    Masks,
    Projection,
    Sampling,
    Table,
)
from batchwire_service.tables.cached import kept_rows

POSITIONS = "position_ids"

_DOCUMENTS_AT_ONCE = 2**17


class PackedTable(Table):
    """Rows of one length, cut from cached documents: all of them, or those in `kept`.

    Attributes:
        offsets: Where each stored document begins in `tokens`, in bytes.
        starts: Where each chosen one begins once they are joined, in bytes.
    """

    stored: CachedRows
    kept: Array | None

    def __init__(
        self,
        name: str,
        stored: CachedRows,
        settings: PackSettings,
        subset: tuple[Array, Indices] | None = None,
    ) -> None:
        self.stored, self._name, self._settings = stored, name, settings
        self.length, self.end_token = settings.length, stored.notes["end_token"]
        self.offsets, self.tokens = stored.spans(settings.column)
        self.kept, self.starts = subset or (None, self.offsets)
        kind = stored.schema.field(settings.column).type.value_type
        self.dtype = np.dtype(kind.to_pandas_dtype())
        self.row_size = self.length * self.dtype.itemsize
        self.rows = -(-int(self.starts[-1]) // self.row_size)
        described = [settings.column, self.length, self.end_token]
        self.fingerprint = Fingerprint(stored.fingerprint, {"pack": described})
        stats = ColumnStats(length=self.length, children=(ColumnStats(int64=True),))
        counts = pa.from_numpy_dtype(_counting(self.length).dtype)
        items = {settings.column: kind, POSITIONS: counts}
        fields = (pa.field(column, pa.list_(item, self.length)) for column, item in items.items())
        self.schema = pa.schema(map(stats.attach, fields))

    def subset(self, masks: Masks, budget: Budget) -> Table:
        kept = kept_rows(masks, self.stored.rows, budget)
        starts = budget.array(len(kept) + 1, np.int64, base.SELECTION)
        for at in range(0, len(kept), _DOCUMENTS_AT_ONCE):
            rows = kept[at : at + _DOCUMENTS_AT_ONCE].astype(np.int64)
            ends = np.cumsum(self.offsets[rows + 1] - self.offsets[rows]) + starts[at]
            starts[at + 1 : at + 1 + len(rows)] = ends
        return PackedTable(self._name, self.stored, self._settings, (kept, starts))

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        raise OptionError(
            f"Dataset {self._name!r} is packed, so a row joins several documents and has no one "
            f"value for {sampling.option}. Draw from a Mixture of filtered datasets, by weight."
        )

    def project(self, names: Sequence[str]) -> Projection:
        return _PackedColumns(self, names)

    def order(self, asked: pb.Order, columns: Projection, check: Check) -> Locate:
        if asked.group_by:
            raise OptionError(
                f"Dataset {self._name!r} is packed, so group_by_length has nothing to do."
            )
        order = EpochOrder(self.rows, asked, None, check)
        return lambda positions: [(order(positions), columns)]


@functools.cache
def _counting(length: int) -> Array:
    """The positions of a document that fills a row."""
    return np.arange(length, dtype=np.uint16 if length <= 2**16 else np.int32)


class _PackedColumns(Projection):
    def __init__(self, table: PackedTable, names: Sequence[str]) -> None:
        self._table = table
        self._bytes = np.frombuffer(table.tokens, np.uint8)
        self._missing = -int(table.starts[-1]) % table.row_size // table.dtype.itemsize
        self.fields = [table.schema.field(name) for name in names]
        self.dense_bytes = [layout.dense_bytes(f.type, stats_of(f)) for f in self.fields]
        self.row_bytes = sum(self.dense_bytes)

    def sizes(self, rows: Indices) -> int:
        return int(self.row_bytes)

    def prefetch(self, rows: Indices) -> None:
        sources, sizes = self._pieces(rows)
        spans = pages.spans(self._bytes, sources, sources + sizes)
        pages.request([spans], self._table.stored.piece)

    def take(self, rows: Indices) -> list[pa.Array]:
        targets = [np.empty(len(rows) * size, np.uint8) for size in self.dense_bytes]
        self.take_into(rows, targets)
        return [
            pa.FixedSizeListArray.from_arrays(
                pa.array(target.view(field.type.value_type.to_pandas_dtype())), type=field.type
            )
            for field, target in zip(self.fields, targets, strict=True)
        ]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        table, size = self._table, self._table.row_size
        sources, sizes = self._pieces(rows)
        gaps = self._gaps(rows)
        for field, target in zip(self.fields, targets, strict=False):
            if field.name == POSITIONS:
                counting = _counting(table.length)
                dtype, filler = counting.dtype, 0
                counts = sizes // table.dtype.itemsize * dtype.itemsize
                joined = nesting.join_spans(pa.py_buffer(counting), 0 * counts, counts)
            elif table.kept is None and gaps is None:
                # With every document chosen, the rows lie in the cache as they are.
                whole_rows = self._bytes[: len(self._bytes) // size * size].reshape(-1, size)
                whole_rows.take(rows, 0, target.reshape(len(rows), size), "clip")
                continue
            else:
                dtype, filler = table.dtype, table.end_token
                joined = nesting.join_spans(table.tokens, sources, sizes)
            values = np.frombuffer(joined, dtype)
            target.view(dtype)[:] = values if gaps is None else np.insert(values, gaps, filler)

    def _gaps(self, rows: Indices) -> Indices | None:
        """Only the last row can be short. It is filled with end tokens, each at position 0."""
        if not self._missing or not len(short := np.flatnonzero(rows == self._table.rows - 1)):
            return None
        ends = (short + 1) * self._table.length - self._missing * np.arange(1, len(short) + 1)
        return np.repeat(ends, self._missing)

    def _pieces(self, rows: Indices) -> tuple[Indices, Indices]:
        """Where in the cache each piece of a document lies, and its size, in bytes."""
        table, starts = self._table, self._table.starts
        low = rows * table.row_size
        high = np.minimum(low + table.row_size, starts[-1])
        first = starts.searchsorted(low, "right") - 1
        counts = starts.searchsorted(high, "left") - first
        members = nesting.expand(first, counts)
        begins = starts[members]
        cut = np.maximum(begins, np.repeat(low, counts))
        sizes = np.minimum(starts[members + 1], np.repeat(high, counts)) - cut
        if table.kept is not None:
            cut += table.offsets[table.kept[members]] - begins
        return cut, sizes
