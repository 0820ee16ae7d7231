"""Serving documents as rows of one length.

The cache holds each document with its end token. Row r is tokens `r * length` onwards of the
chosen documents, joined, so any row is found by a binary search.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import pages
from batchwire_service.cache.rows import CachedRows
from batchwire_service.config.dataset import PackSettings
from batchwire_service.datasets.selections import Chosen

POSITIONS = "position_ids"


class Documents:
    def __init__(self, table: CachedRows, settings: PackSettings) -> None:
        self.length = settings.length
        self.piece = table.piece
        self.end_token: int = table.notes["end_token"]
        self.offsets, self.tokens = table.spans(settings.column)
        kind = table.schema.field(settings.column).type.value_type
        self.dtype = np.dtype(kind.to_pandas_dtype())
        row_size = self.length * self.dtype.itemsize
        whole = np.frombuffer(self.tokens, np.uint8, len(self.tokens) // row_size * row_size)
        self.whole_rows = whole.reshape(-1, row_size)
        self.counting = np.arange(
            self.length, dtype=np.uint16 if self.length <= 2**16 else np.int32
        )
        stats = ColumnStats(length=self.length, children=(ColumnStats(int64=True),))
        kinds = {settings.column: kind, POSITIONS: pa.from_numpy_dtype(self.counting.dtype)}
        self.schema = pa.schema(
            stats.attach(pa.field(name, pa.list_(item, self.length)))
            for name, item in kinds.items()
        )


class Packed:
    """Gathers like a `Projection`."""

    def __init__(self, documents: Documents, chosen: Chosen | None, names: Sequence[str]) -> None:
        self._documents = documents
        self._chosen = chosen
        self._starts = (
            documents.offsets if chosen is None or chosen.starts is None else chosen.starts
        )
        self._row_size = documents.length * documents.dtype.itemsize
        self.rows = -(-int(self._starts[-1]) // self._row_size)
        self._missing = -int(self._starts[-1]) % self._row_size // documents.dtype.itemsize
        self.fields = [documents.schema.field(name) for name in names]
        self.dense_bytes = [documents.length * f.type.value_type.byte_width for f in self.fields]
        self.row_bytes = sum(self.dense_bytes)

    def sizes(self, rows: Indices) -> int:
        return self.row_bytes

    def request(self, rows: Indices) -> None:
        sources, sizes = self._pieces(rows)
        tokens = np.frombuffer(self._documents.tokens, np.uint8)
        pages.request([pages.spans(tokens, sources, sources + sizes)], self._documents.piece)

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
        documents = self._documents
        sources, sizes = self._pieces(rows)
        gaps = self._gaps(rows)
        for field, target in zip(self.fields, targets, strict=False):
            if field.name == POSITIONS:
                dtype, filler = documents.counting.dtype, 0
                counts = sizes // documents.dtype.itemsize * dtype.itemsize
                joined = nesting.join_spans(pa.py_buffer(documents.counting), 0 * counts, counts)
            elif self._chosen is None and gaps is None:
                # With every document chosen, the rows lie in the cache as they are.
                documents.whole_rows.take(
                    rows, 0, target.reshape(len(rows), self._row_size), "clip"
                )
                continue
            else:
                dtype, filler = documents.dtype, documents.end_token
                joined = nesting.join_spans(documents.tokens, sources, sizes)
            values = np.frombuffer(joined, dtype)
            target.view(dtype)[:] = values if gaps is None else np.insert(values, gaps, filler)

    def _gaps(self, rows: Indices) -> Indices | None:
        """Only the last row can be short. It is filled with end tokens, each at position 0."""
        if not self._missing or not len(short := np.flatnonzero(rows == self.rows - 1)):
            return None
        ends = (short + 1) * self._documents.length - self._missing * np.arange(1, len(short) + 1)
        return np.repeat(ends, self._missing)

    def _pieces(self, rows: Indices) -> tuple[Indices, Indices]:
        """Where in the cache each piece of a document lies, and its size, in bytes."""
        starts = self._starts
        low = rows * self._row_size
        high = np.minimum(low + self._row_size, starts[-1])
        first = starts.searchsorted(low, "right") - 1
        counts = starts.searchsorted(high, "left") - first
        members = nesting.expand(first, counts)
        begins = starts[members]
        cut = np.maximum(begins, np.repeat(low, counts))
        sizes = np.minimum(starts[members + 1], np.repeat(high, counts)) - cut
        if self._chosen is not None:
            cut += self._documents.offsets[self._chosen.rows[members]] - begins
        return cut, sizes
