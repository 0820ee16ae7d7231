"""Cached rows under other columns than they were written with.

The cache is left as it is. A column whose type or classes differ is changed each time that it is
gathered, and all others cost nothing. A shard serves its rows under the whole dataset's columns in
this way, and an earlier snapshot under its own. Parts whose columns differ are joined through it.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import casts, layout
from batchwire_service.cache.rows import CachedColumns, CachedRows
from batchwire_service.core.errors import DataError

_CHUNK_BYTES = 8 * 2**20


class ConformedRows(CachedRows):
    """The rows of `own` under `schema`, which must hold their values.

    Args:
        encoded: The columns that `encode` made. Their codes change if their classes differ.
        first_row: What the whole dataset calls the first of these rows.
        source: Says in errors where the rows are from.
    """

    def __init__(
        self,
        own: CachedRows,
        schema: pa.Schema,
        encoded: Collection[str],
        first_row: int = 0,
        source: str = "this shard's files",
    ) -> None:
        vars(self).update(vars(own))
        self._own, self.schema, self.first_row, self.source = own, schema, first_row, source
        self.encoded = encoded
        self._fields = {field.name: field for field in own.schema}
        # For each column that must be changed: the new code for each of its own, if it has any.
        self.changed: dict[str, Indices | None] = {}
        for field in schema:
            ours, classes = self._fields.get(field.name), stats_of(field).classes or ()
            if ours is None or ours.type != field.type or not own.rows:
                self.changed[field.name] = None
            elif (
                field.name in encoded
                and (few := stats_of(ours).classes or ()) != classes[: len(few)]
            ):
                codes = {name: code for code, name in enumerate(classes)}
                self.changed[field.name] = np.array([*(codes.get(name, -1) for name in few), -1])

    def check(self) -> None:
        """Tries each cast that may fail on all rows, so that no epoch ends on such a value."""
        own = self._own.schema
        for name in (name for name in self.changed if name in own.names):
            if _may_not_fit(own.field(name).type, self.schema.field(name).type):
                column = self.project([name])
                for start, stop in chunks(0, self.rows, column.row_bytes):
                    column.take(np.arange(start, stop))

    def decoded_lengths(self, name: str, rows: Indices) -> Indices | None:
        return self._own.decoded_lengths(name, rows) if name in self._fields else None

    def lengths(self, name: str, rows: Indices) -> Indices:
        """The lengths that the rows would have, had they been cached under `schema`."""
        kind = nesting.plain_type(self.schema.field(name).type)
        is_list, own = nesting.is_list(kind), self._own.schema
        if name not in self.changed:
            return self._own.lengths(name, rows)
        if name not in own.names or pa.types.is_null(own.field(name).type):
            return np.zeros(len(rows), np.int64)
        ours = nesting.plain_type(own.field(name).type)
        if pa.types.is_fixed_size_list(ours) or pa.types.is_fixed_size_binary(ours):
            (array,) = self._own.project([name]).take(rows)
            size = ours.list_size if is_list else ours.byte_width
            counts = size * np.asarray(array.is_valid(), np.int64)
        else:
            counts = self._own.lengths(name, rows) // (_item_bytes(ours) if is_list else 1)
        lengths: Indices = counts * (_item_bytes(kind) if is_list else 1)
        return lengths

    def project(self, names: Sequence[str]) -> Any:
        present = [name for name in names if name in self._fields]
        return _ConformedColumns(self, names, self._own.project(present))


class _ConformedColumns:
    """A `Projection` that changes what another gathers."""

    def __init__(self, rows: ConformedRows, names: Sequence[str], own: CachedColumns) -> None:
        self._rows, self._names, self._own = rows, names, own
        self._slots = {field.name: slot for slot, field in enumerate(own.fields)}
        self._changed = {name: rows.changed[name] for name in names if name in rows.changed}
        self.fields = [self._field(name) for name in names]
        self.row_bytes = own.row_bytes
        self.dense_bytes = [0] * len(names) if self._changed else own.dense_bytes

    def _field(self, name: str) -> pa.Field:
        """The field that is served. A column that a worker borrows keeps its views' type."""
        field = self._rows.schema.field(name)
        if name not in self._changed and self._own.fields[self._slots[name]].type != field.type:
            return self._own.fields[self._slots[name]]
        return field

    def for_workers(self, borrowed: Sequence[str]) -> "_ConformedColumns":
        own = self._own.for_workers([name for name in borrowed if name not in self._changed])
        return _ConformedColumns(self._rows, self._names, own)

    def sizes(self, rows: Indices) -> Indices | int:
        return self._own.sizes(rows)

    def prefetch(self, rows: Indices) -> None:
        self._own.prefetch(rows)

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        self._own.take_into(rows, targets)

    def take(self, rows: Indices) -> list[pa.Array]:
        own = self._own.take(rows)
        arrays = [
            own[self._slots[name]] if name in self._slots else pa.nulls(len(rows))
            for name in self._names
        ]
        return list(map(self._conformed, arrays, self.fields)) if self._changed else arrays

    def _conformed(self, array: pa.Array, field: pa.Field) -> pa.Array:
        if (codes := self._changed.get(field.name)) is not None:
            return pa.array(codes[array.to_numpy()])
        if not len(array) or pa.types.is_null(field.type):
            return pa.nulls(len(array), field.type)
        if pa.types.is_null(array.type) and field.name in self._rows.encoded:
            # What `encode` makes of a null.
            return pa.repeat(-1, len(array))
        try:
            return _cast(array, field.type)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {field.name!r} in {self._rows.source} must be {field.type} to hold the "
                f"other files' values, but {error}. Give it one type with the dataset setting "
                "`types`, or leave it out with `columns`."
            ) from error


def chunks(start: int, stop: int, row_bytes: float) -> Iterator[tuple[int, int]]:
    """Cuts a range of rows into ranges that are small enough to hold in memory."""
    step = max(1, int(_CHUNK_BYTES / (row_bytes + 8)))
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def _may_not_fit(ours: pa.DataType, theirs: pa.DataType) -> bool:
    """Whether a cast between two types could fail on some value, and so needs a trial."""
    ours, theirs = nesting.plain_type(ours), nesting.plain_type(theirs)
    if ours == theirs or layout.family(ours) == "null" or layout.family(theirs) == "bytes":
        return False
    if pa.types.is_struct(ours) and pa.types.is_struct(theirs):
        shared = (field for field in ours if field.name in theirs.names)
        return any(_may_not_fit(field.type, theirs.field(field.name).type) for field in shared)
    if ours.num_fields and theirs.num_fields:
        return _may_not_fit(ours.field(0).type, theirs.field(0).type)
    is_narrow = (pa.types.is_integer(ours) or pa.types.is_floating(ours)) and ours.bit_width <= 32
    return not (is_narrow and theirs in (pa.int64(), pa.float64()))


def _item_bytes(kind: pa.DataType) -> int:
    return layout.width(kind.field(0).type) or 1


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts exactly, and adds or drops a struct's members, which Arrow's cast does not."""
    if array.type == kind:
        return array
    array = nesting.plain(array)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_cast(array, kind.storage_type))
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if not kind.num_fields:
        return casts.exact(array, kind)
    valid = nesting.validity(array)
    buffers = [None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))]
    if pa.types.is_struct(kind):
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [_cast(members.get(f.name, pa.nulls(len(array))), f.type) for f in kind]
    elif pa.types.is_fixed_size_list(kind):
        if not pa.types.is_fixed_size_list(array.type):
            # Arrow's cast goes wrong on a slice.
            array = pa.concat_arrays([array]).cast(pa.list_(array.type.value_field, kind.list_size))
        items = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        children = [_cast(items, kind.value_type)]
    else:
        lengths, items = nesting.unnest(array)
        width = np.int64 if pa.types.is_large_list(kind) else np.int32
        buffers.append(pa.py_buffer(nesting.offsets_of(lengths, width)))
        children = [_cast(items, kind.field(0).type)]
    return pa.Array.from_buffers(kind, len(array), buffers, children=children)
