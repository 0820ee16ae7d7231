"""Gathering any rows of one cached column into an Arrow array, with one memory copy a row."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import layout, pages
from batchwire_service.cache.files import TableBuffers

_LARGE = pa.large_string(), pa.large_binary()


class Column:
    """Reads one node of a cached column's type. On its own, a column of nothing but nulls.

    `take(rows, run)` gathers `run` consecutive values for each row, from `row * run` on. Lists of
    one length pass it down, so a tensor of any rank is copied whole.
    """

    # The bytes of each value, if that is the same for all.
    fixed_bytes: int | None = 0
    # The bytes of the innermost values, end to end.
    values: Array = np.empty(0, np.uint8)

    def __init__(
        self, kind: pa.DataType, stats: ColumnStats, name: str, buffers: TableBuffers
    ) -> None:
        self._declared = kind
        self._kind = nesting.plain_type(kind)
        self._is_extension = isinstance(kind, pa.BaseExtensionType)
        self._valid = buffers.array(f"{name}.valid", np.bool_) if stats.nulls else None
        self.dense_bytes = layout.dense_bytes(kind, stats)
        self._open(stats, name, buffers)

    def take(self, rows: Indices, run: int = 1) -> pa.Array:
        return pa.nulls(len(rows) * run, self._declared)

    def bytes_between(self, starts: Indices, stops: Indices) -> Indices:
        """The bytes that each of these ranges of values takes in a frame."""
        return (stops - starts) * (self.fixed_bytes or 0)

    def spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        """The memory that gathering these ranges of values will touch.

        Offsets are yielded before they are followed, so that they can be verified first.
        """
        if self._valid is not None:
            yield pages.spans(self._valid, starts, stops)
        yield from self._spans(starts, stops)

    def _spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        yield from ()

    def _open(self, stats: ColumnStats, name: str, buffers: TableBuffers) -> None:
        pass

    def _assemble(
        self, rows: Indices, run: int, buffers: list[pa.Buffer], *children: pa.Array
    ) -> pa.Array:
        bitmap = None if self._valid is None else _pack(_take_runs(self._valid, rows, run))
        array = pa.Array.from_buffers(
            self._kind, len(rows) * run, [bitmap, *buffers], children=children or None
        )
        return self._declared.wrap_array(array) if self._is_extension else array


class Fixed(Column):
    """A column of fixed-width values."""

    def _open(self, stats: ColumnStats, name: str, buffers: TableBuffers) -> None:
        self._width = self.fixed_bytes = layout.width(self._kind) or 0
        self._is_bool = pa.types.is_boolean(self._kind)
        self.values = buffers.array(f"{name}.values", np.uint8)

    def take(self, rows: Indices, run: int = 1) -> pa.Array:
        return self.wrap(_take_runs(self.values, rows, run * self._width), rows, run)

    def _spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        if len(self.values):
            yield pages.spans(self.values, starts * self._width, stops * self._width)

    def wrap(self, values: Array, rows: Indices, run: int = 1) -> pa.Array:
        """Makes the array of `rows` from their values, which have been gathered already."""
        return self._assemble(rows, run, [_pack(values) if self._is_bool else pa.py_buffer(values)])


class _Spans(Column):
    """A column of values that each have a length."""

    fixed_bytes: int | None = None

    def _open(self, stats: ColumnStats, name: str, buffers: TableBuffers) -> None:
        offsets = buffers.array(f"{name}.offsets", np.int64)
        self._has_offsets = bool(len(offsets))
        self._offsets = offsets if self._has_offsets else np.zeros(1, np.int64)
        # Arrow checks the first and the last as soon as it views them.
        ends = np.array([0, len(self._offsets) - 1])
        buffers.files.require(self._offset_spans(ends, ends))
        large = pa.types.is_large_list(self._kind) or self._kind in _LARGE
        self._offset_type = np.int64 if large else np.int32

    def _offset_spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        if self._has_offsets:
            yield pages.spans(self._offsets, starts, stops + 1)

    def _as_binary(self, values: pa.Buffer) -> pa.Array:
        """Views values as binary, which Arrow gathers with one copy a row and not one an item."""
        buffers = [None, pa.py_buffer(self._offsets), values]
        return pa.Array.from_buffers(pa.large_binary(), len(self._offsets) - 1, buffers)

    def _take_binary(self, binary: pa.Array, rows: Indices, scale: int) -> tuple[Array, pa.Buffer]:
        indices = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])
        _, offsets, data = binary.take(indices).buffers()
        bounds = np.frombuffer(offsets, np.int64, len(rows) + 1) // scale
        return bounds.astype(self._offset_type, copy=False), data


class _Bytes(_Spans):
    def _open(self, stats: ColumnStats, name: str, buffers: TableBuffers) -> None:
        super()._open(stats, name, buffers)
        self.values = buffers.array(f"{name}.values", np.uint8)
        self._binary = self._as_binary(buffers.buffer(f"{name}.values"))

    def _spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        yield from self._offset_spans(starts, stops)
        yield pages.spans(self.values, self._offsets[starts], self._offsets[stops])

    def take(self, rows: Indices, run: int = 1) -> pa.Array:
        rows = _singly(rows, run)
        offsets, data = self._take_binary(self._binary, rows, 1)
        sized = pa.types.is_fixed_size_binary(self._kind)
        return self._assemble(rows, 1, [data] if sized else [pa.py_buffer(offsets), data])

    def bytes_between(self, starts: Indices, stops: Indices) -> Indices:
        sizes: Indices = self._offsets[stops] - self._offsets[starts] + 8 * (stops - starts)
        return sizes


class Borrowed(Column):
    """A column of bytes without nulls, as views of the cache. `byte_views` reads them.

    Such an array holds the whole file, so it must never be serialized.
    """

    kind = pa.large_list_view(pa.uint8())
    fixed_bytes = 16
    dense_bytes = 0

    def __init__(self, source: Column) -> None:
        if not isinstance(source, _Bytes):
            raise TypeError("Only bytes can be borrowed.")
        self._source, self._items = source, pa.array(source.values)

    def take(self, rows: Indices, run: int = 1) -> pa.Array:
        starts, stops = self._source._offsets[rows], self._source._offsets[rows + 1]
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(stops - starts)]
        return pa.Array.from_buffers(self.kind, len(rows), buffers, children=[self._items])

    def spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        return self._source.spans(starts, stops)


def byte_views(array: pa.Array) -> list[memoryview | None]:
    """Views each value of a column of bytes, borrowed or not, without a copy."""
    if array.type != Borrowed.kind:
        return [memoryview(each.as_buffer()) if each.is_valid else None for each in array]
    whole = memoryview(array.values.buffers()[1])
    spans = zip(array.offsets.to_pylist(), array.sizes.to_pylist(), strict=True)
    return [whole[start : start + size] for start, size in spans]


class _List(_Spans):
    def _open(self, stats: ColumnStats, name: str, buffers: TableBuffers) -> None:
        super()._open(stats, name, buffers)
        item, item_stats = self._kind.field(0).type, stats.children[0]
        self._items = column(item, item_stats, f"{name}.0", buffers)
        self.values = self._items.values
        self._scale = layout.width(item) or 1
        self._is_sized = pa.types.is_fixed_size_list(self._kind)
        self._length = stats.length if self._is_sized or not stats.nulls else None
        if self._length is not None and self._items.fixed_bytes is not None:
            self.fixed_bytes = self._length * self._items.fixed_bytes + 4 * (not self._is_sized)
        self._binary = (
            self._as_binary(buffers.buffer(f"{name}.0.values"))
            if (isinstance(self._items, Fixed) and not item_stats.nulls)
            else None
        )

    def take(self, rows: Indices, run: int = 1) -> pa.Array:
        if self._length is not None:
            items = self._items.take(rows, run * self._length)
            if self._is_sized:
                return self._assemble(rows, run, [], items)
            offsets = np.arange(len(rows) * run + 1, dtype=self._offset_type) * self._length
            return self._assemble(rows, run, [pa.py_buffer(offsets)], items)
        rows = _singly(rows, run)
        if self._binary is not None and isinstance(self._items, Fixed):
            offsets, data = self._take_binary(self._binary, rows, self._scale)
            items = self._items.wrap(np.frombuffer(data, np.uint8), rows[:1], int(offsets[-1]))
        else:
            starts = self._offsets[rows] // self._scale
            lengths = self._offsets[rows + 1] // self._scale - starts
            offsets = nesting.offsets_of(lengths, self._offset_type)
            items = self._items.take(nesting.expand(starts, lengths))
        return self._assemble(rows, 1, [pa.py_buffer(offsets)], items)

    def _spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        yield from self._offset_spans(starts, stops)
        yield from self._items.spans(*self._inside(starts, stops))

    def _inside(self, starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
        if self._length is not None:
            return starts * self._length, stops * self._length
        return self._offsets[starts] // self._scale, self._offsets[stops] // self._scale

    def bytes_between(self, starts: Indices, stops: Indices) -> Indices:
        if self.fixed_bytes is not None:
            return super().bytes_between(starts, stops)
        return self._items.bytes_between(*self._inside(starts, stops)) + 8 * (stops - starts)


class _Struct(Column):
    def _open(self, stats: ColumnStats, name: str, buffers: TableBuffers) -> None:
        self._members = [
            column(field.type, stats.children[i], f"{name}.{i}", buffers)
            for i, field in enumerate(self._kind)
        ]
        sizes = [member.fixed_bytes for member in self._members]
        self.fixed_bytes = None if None in sizes else sum(filter(None, sizes))

    def take(self, rows: Indices, run: int = 1) -> pa.Array:
        return self._assemble(rows, run, [], *(member.take(rows, run) for member in self._members))

    def bytes_between(self, starts: Indices, stops: Indices) -> Indices:
        sizes = (member.bytes_between(starts, stops) for member in self._members)
        return sum(sizes, np.zeros_like(starts))

    def _spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        for member in self._members:
            yield from member.spans(starts, stops)


def column(kind: pa.DataType, stats: ColumnStats, name: str, buffers: TableBuffers) -> Column:
    nodes = {"null": Column, "struct": _Struct, "list": _List, "fixed": Fixed, "bytes": _Bytes}
    return nodes[layout.family(kind)](kind, stats, name, buffers)


def _take_runs(values: Array, rows: Indices, run: int) -> Array:
    if not run:
        return values[:0]
    return values.reshape(-1, run).take(rows, axis=0).reshape(-1)


def _singly(rows: Indices, run: int) -> Indices:
    return rows if run == 1 else (rows[:, None] * run + np.arange(run)).reshape(-1)


def _pack(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
