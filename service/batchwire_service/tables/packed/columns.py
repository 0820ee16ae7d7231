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
from batchwire_proto.casts import DType
from batchwire_proto.column_stats import ColumnStats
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

    name: str
    dtype: DType
    stats: ColumnStats
    values: Array | None
    padding: int
    first: int | None = None

    @property
    def field(self) -> pa.Field:
        kind = pa.list_(pa.from_numpy_dtype(self.dtype), self.stats.length)
        return self.stats.attach(pa.field(self.name, kind))


@functools.cache
def counting(length: int) -> Array:
    """The positions of a document that fills a row."""
    return np.arange(length, dtype=np.uint16 if length <= 2**16 else np.int32)


class _Pieces(NamedTuple):
    """Counted in tokens. `places` are where those of documents begin in the gathered rows."""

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
        self.dense_bytes = [
            layout.dense_bytes(field.type, column.stats)
            for field, column in zip(self.fields, columns, strict=True)
        ]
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
        pieces, gathered = self._pieces(rows), dict[int, Array]()
        for column, raw in zip(self._columns, targets, strict=False):
            target = raw.view(column.dtype)
            # Labels may be the tokens again.
            if (same := gathered.get(id(column.values))) is not None:
                target[:] = same
            else:
                self._gather(column.values, rows, pieces, target)
            if column.first is None:
                gathered[id(column.values)] = target
            else:
                target[pieces.places] = column.first
            target[pieces.padding] = column.padding

    def _gather(self, values: Array | None, rows: Indices, pieces: _Pieces, target: Array) -> None:
        length, sources = self._length, pieces.sources
        if values is None:
            values, sources = counting(length), np.zeros_like(sources)
        elif self._packing.is_in_place and not len(pieces.padding) and values.dtype == target.dtype:
            stored = values[: len(values) // length * length].reshape(-1, length)
            stored.take(rows, 0, target.reshape(-1, length), "clip")
            return
        data, width = pa.py_buffer(values.view(np.uint8)), values.itemsize
        joined = nesting.join_spans(data, sources * width, pieces.sizes * width)
        target[:] = np.frombuffer(joined, values.dtype)

    def _pieces(self, rows: Indices) -> _Pieces:
        counts, sources, sizes = self._packing.pieces(rows)
        sources, sizes = sources // self._width, sizes // self._width
        places = nesting.offsets_of(sizes)
        if places[-1] == len(rows) * self._length:
            return _Pieces(sources, sizes, places[:-1], places[:0])
        bounds = nesting.offsets_of(counts)
        missing = self._length - (places[bounds[1:]] - places[bounds[:-1]])
        added = nesting.offsets_of(missing)
        moved = added[:-1].repeat(counts)
        padded = np.zeros((2, len(sizes) + added[-1]), np.int64)
        padded[1] = 1
        padded[:, np.arange(len(sizes)) + moved] = sources, sizes
        padding = places[bounds[1:]].repeat(missing) + np.arange(added[-1])
        return _Pieces(padded[0], padded[1], places[:-1] + moved, padding)
