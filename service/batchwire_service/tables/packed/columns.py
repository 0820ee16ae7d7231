"""Gathering the columns of packed rows.

Padding is a series of pieces of one token each. So every column is the same spans of its own
values, joined, after which only the first value of some pieces is changed.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import layout, pages
from batchwire_service.tables.base import Projection
from batchwire_service.tables.packed.base import Packing


class Column(NamedTuple):
    """One column of a packed table.

    Attributes:
        values: One for each cached token. None gives each token its position in its piece.
        padding: The value where there is no token.
        first: If given, the value for the first token of each piece.
    """

    field: pa.Field
    values: Array | None
    padding: int
    first: int | None = None

    @property
    def dtype(self) -> np.dtype:
        kind: type[np.generic] = self.field.type.value_type.to_pandas_dtype()
        return np.dtype(kind)


@functools.cache
def counting(length: int) -> Array:
    """The positions of a document that fills a row."""
    return np.arange(length, dtype=np.uint16 if length <= 2**16 else np.int32)


class _Pieces(NamedTuple):
    """Counted in tokens. `places` are where they begin in the gathered rows."""

    sources: Indices
    sizes: Indices
    places: Indices
    padding: Indices


class PackedColumns(Projection):
    """Some columns of rows of `length` tokens, each of which takes `width` bytes in the cache."""

    def __init__(
        self, columns: Sequence[Column], packing: Packing, length: int, width: int, piece: int
    ) -> None:
        self._columns, self._packing = columns, packing
        self._length, self._width, self._piece = length, width, piece
        self.fields = [column.field for column in columns]
        self.dense_bytes = [layout.dense_bytes(f.type, stats_of(f)) for f in self.fields]
        self.row_bytes = sum(length * column.dtype.itemsize for column in columns)

    def sizes(self, rows: Indices) -> int:
        return int(self.row_bytes)

    def prefetch(self, rows: Indices) -> None:
        _, starts, sizes = self._packing.pieces(rows)
        bounds = starts // self._width, (starts + sizes) // self._width
        stored = (column.values for column in self._columns if column.values is not None)
        pages.request((pages.spans(values, *bounds) for values in stored), self._piece)

    def take(self, rows: Indices) -> list[pa.Array]:
        targets = [np.empty(len(rows) * self._length, column.dtype) for column in self._columns]
        self.take_into(rows, targets)
        return [
            pa.FixedSizeListArray.from_arrays(pa.array(target), type=field.type)
            for field, target in zip(self.fields, targets, strict=True)
        ]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        sources, sizes, places, padding = self._pieces(rows)
        for column, raw in zip(self._columns, targets, strict=False):
            is_stored = column.values is not None
            values = counting(self._length) if column.values is None else column.values
            width, target = values.itemsize, raw.view(column.dtype)
            starts = sources * (width * is_stored)
            joined = nesting.join_spans(pa.py_buffer(values.view(np.uint8)), starts, sizes * width)
            target[:] = np.frombuffer(joined, values.dtype)
            if column.first is not None:
                target[places] = column.first
            target[padding] = column.padding

    def _pieces(self, rows: Indices) -> _Pieces:
        counts, sources, sizes = self._packing.pieces(rows)
        sources, sizes = sources // self._width, sizes // self._width
        bounds = nesting.offsets_of(counts)
        missing = self._length - np.diff(nesting.offsets_of(sizes)[bounds])
        if missing.any():
            after = np.repeat(bounds[1:], missing)
            sources, sizes = np.insert(sources, after, 0), np.insert(sizes, after, 1)
        padding = nesting.expand((np.arange(len(rows)) + 1) * self._length - missing, missing)
        return _Pieces(sources, sizes, nesting.offsets_of(sizes)[:-1], padding)
