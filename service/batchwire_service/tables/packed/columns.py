"""Gathering the columns of packed rows.

Every column is the same spans of its own values, joined. Where a row has padding, any values are
gathered in its place, and then written over.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.casts import DType
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import layout, pages
from batchwire_service.cache.rows import CachedRows
from batchwire_service.tables.base import Projection
from batchwire_service.tables.packed.base import Packing


class PackedColumn(NamedTuple):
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
    """The pieces of documents that make some rows, counted in tokens.

    Attributes:
        sources, sizes: Where each begins in the cache, and how long it is.
        places: Where each begins in the gathered rows.
        padding: The places there that no piece fills.
    """

    sources: Indices
    sizes: Indices
    places: Indices
    padding: Indices


class PackedColumns(Projection):
    """Some columns of rows of `length`, which are made of the cached `tokens`."""

    def __init__(
        self,
        columns: Sequence[PackedColumn],
        packing: Packing,
        length: int,
        tokens: Array,
        stored: CachedRows,
    ) -> None:
        self._columns, self._packing = columns, packing
        self._length, self._piece, self._files = length, stored.piece, stored.buffers.files
        self._tokens, self._width = len(tokens), tokens.itemsize
        self.fields = [column.field for column in columns]
        self.dense_bytes = [
            layout.dense_bytes(field.type, column.stats)
            for field, column in zip(self.fields, columns, strict=True)
        ]
        self.row_bytes = sum(length * column.dtype.itemsize for column in columns)

    def sizes(self, rows: Indices) -> int:
        return int(self.row_bytes)

    def prefetch(self, rows: Indices) -> None:
        pages.request(self._spans(rows), self._piece)

    def _spans(self, rows: Indices) -> Iterator[pages.Spans]:
        _, starts, sizes = self._packing.pieces(rows)
        bounds = starts // self._width, (starts + sizes) // self._width
        stored = (column.values for column in self._columns if column.values is not None)
        yield from (pages.spans(values, *bounds) for values in stored)

    def take(self, rows: Indices) -> list[pa.Array]:
        targets = [np.empty(len(rows) * self._length, column.dtype) for column in self._columns]
        self.take_into(rows, targets)
        return [
            pa.FixedSizeListArray.from_arrays(pa.array(target), type=field.type)
            for field, target in zip(self.fields, targets, strict=True)
        ]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        self._files.require(self._spans(rows))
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
        ends = counts.cumsum()
        missing = self._length - np.add.reduceat(sizes, ends - counts)
        short = missing.nonzero()[0]
        ends, missing = ends[short], missing[short]
        padding = nesting.expand((short + 1) * self._length - missing, missing)
        sizes[ends - 1] += missing
        places = sizes.cumsum() - sizes
        # There may not be so many tokens after the last piece of a row.
        if (sources[ends - 1] + sizes[ends - 1]).max() > self._tokens:
            sizes[ends - 1] -= missing
            after = ends.repeat(missing)
            sources, sizes = np.insert(sources, after, 0), np.insert(sizes, after, 1)
        return _Pieces(sources, sizes, places, padding)
