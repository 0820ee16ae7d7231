"""A cached table, from which any rows can be gathered."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.windowed import RangeMap
from batchwire_proto.tokens import PAIR_TOKENS
from batchwire_service.cache import columns, layout, pages
from batchwire_service.cache.files import TableBuffers
from batchwire_service.cache.origins import FileStarts
from batchwire_service.core.sizes import human

# What the constructor works out from the buffers, or no worker needs.
_NOT_PICKLED = "columns", "groups", "is_intact", "file_starts"
# Values that lie so near each other on average are quicker to verify as one span than singly.
_NEAR = 64


class CachedRows:
    """Rows in mapped buffers: all of them, or some ranges in any order. A kind of `StoredRows`.

    Args:
        stored: The schema, with the stats of all rows in the buffers.

    Attributes:
        schema: What the rows are served with. It may have the stats of more rows, such as of other
            splits.
        order: Gives the places in the buffers of some rows. None if each row is at its own number.
        all_rows: How many rows the buffers have.
        reused: No file had to be read to get these rows.
        file_starts: Where each file's rows lie in the buffers. The index of the files sets it.
    """

    file_starts: FileStarts
    first_row = skipped = 0
    reused = False

    def __init__(self, buffers: TableBuffers, stored: pa.Schema, rows: int) -> None:
        self.buffers, self._stored, self.schema, self.rows = buffers, stored, stored, rows
        self.order: RangeMap | None = None
        self.notes: dict[str, Any] = {}
        self.cache_bytes, self.piece = buffers.size, pages.piece_for(buffers.size)
        self.all_rows = rows
        self._open()

    def _open(self) -> None:
        self.is_intact = self.buffers.files.is_intact
        self.columns = [
            columns.column(field.type, stats_of(field), str(index), self.buffers)
            for index, field in enumerate(self._stored)
        ]
        self.groups = [
            (self.buffers.array(f"group-{number}", f"u{size}").reshape(-1, len(members)), members)
            for number, (size, members) in enumerate(layout.groups(self._stored))
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def ranges(self, starts: Indices, counts: Indices) -> Self:
        """The table whose rows are these ranges of the buffers, one after another."""
        other, starts, counts = copy.copy(self), starts[counts > 0], counts[counts > 0]
        firsts = nesting.offsets_of(counts)
        other.rows, other.order = int(firsts[-1]), None
        jumps = np.diff(starts - firsts[:-1], prepend=0) != 0
        if jumps.any():
            jumps[0] = True
            other.order = RangeMap(firsts[:-1][jumps], starts[jumps])
        return other

    def places(self, rows: Indices) -> Indices:
        """Where these rows lie in the buffers."""
        return rows if self.order is None else self.order(rows)

    def spans(self, name: str) -> tuple[Indices, pa.Buffer]:
        """A flat list column's offsets, by place, and its values. Only the offsets are verified."""
        index = self._stored.get_field_index(name)
        offsets = self.buffers.array(f"{index}.offsets", np.int64)
        self.buffers.files.require([pages.spans(offsets, np.array([0]), np.array([len(offsets)]))])
        offsets = offsets if len(offsets) else np.zeros(1, np.int64)
        return offsets, self.buffers.buffer(f"{index}.0.values")

    def decoded_lengths(self, name: str, rows: Indices) -> Indices | None:
        """How long these rows will be in a column that a stage decodes, if preparing noted that."""
        noted = self.buffers.array(f"{self._stored.get_field_index(name)}.lengths", np.int64)
        if not len(noted):
            return None
        self._verify(noted, places := self.places(rows), 1)
        return noted[places]

    def lengths(self, name: str, rows: Indices) -> Indices:
        """What `group_by_length` sorts these rows by: as decoded if that is known, or as stored."""
        if (decoded := self.decoded_lengths(name, rows)) is not None:
            return decoded
        if stats_of(self.schema.field(name)).pair:
            return 2 * np.maximum(*(self._stored_lengths(side, rows) for side in PAIR_TOKENS))
        return self._stored_lengths(name, rows)

    def _stored_lengths(self, name: str, rows: Indices) -> Indices:
        offsets = self.buffers.array(f"{self._stored.get_field_index(name)}.offsets", np.int64)
        places = self.places(rows)
        self._verify(offsets, places, 2)
        # A row's two offsets are taken as one value of 16 bytes, and so cost one cache miss.
        pairs: Array = np.ndarray(len(offsets[1:]), np.complex128, offsets, strides=8)
        bounds = pairs[places].view(np.int64)
        return bounds[1::2] - bounds[::2]

    def _verify(self, values: Indices, places: Indices, count: int) -> None:
        """Verifies `count` values from each of these places on."""
        if not self.buffers.files.is_verified and len(starts := places):
            if np.ptp(places) < _NEAR * len(places):
                starts, places = places.min(keepdims=True), places.max(keepdims=True)
            self.buffers.files.require([pages.spans(values, starts, places + count)])

    def scan(self, names: Sequence[str]) -> Iterator[tuple[int, int, Any]]:
        yield 0, self.rows, self.project(names)

    def project(self, names: Sequence[str]) -> Any:
        """The `Projection` of these columns."""
        return CachedColumns(self, names)

    def origins(self, rows: Indices) -> pa.Array:
        return self.origins_at(self.places(rows))

    def origins_at(self, places: Indices) -> pa.Array:
        return self.file_starts.origins(places, self.jumps())

    def jumps(self) -> Indices:
        jumps = self.buffers.array("jumps", np.int64)
        self.buffers.files.require([pages.spans(jumps, np.array([0]), np.array([len(jumps)]))])
        return jumps.reshape(-1, 2)

    def summary(self, name: str, rows: int) -> str:
        verb = "Reused the cache of" if self.reused else "Prepared"
        skipped = f", {self.skipped:,} skipped" if self.skipped else ""
        return f"{verb} {name!r}: {rows:,} rows{skipped}, {human(self.cache_bytes)}."


class CachedColumns:
    """Some columns of `CachedRows`, in a given order. Those in `borrowed` are not copied."""

    def __init__(
        self, table: CachedRows, names: Sequence[str], borrowed: Sequence[str] = ()
    ) -> None:
        self._arguments = table, names, borrowed
        indices = [table.schema.get_field_index(name) for name in names]
        self._table, self._files = table, table.buffers.files
        self.fields = [table.schema.field(index) for index in indices]
        self._columns = [table.columns[index] for index in indices]
        for slot in (names.index(name) for name in borrowed if name in names):
            self._columns[slot] = columns.Borrowed(self._columns[slot])
            self.fields[slot] = pa.field(names[slot], columns.Borrowed.kind)
        self._varying = [column for column in self._columns if column.fixed_bytes is None]
        self.varies = bool(self._varying)
        self._fixed_bytes = sum(column.fixed_bytes or 0 for column in self._columns)
        slots = {index: slot for slot, index in enumerate(indices)}
        self._groups = [
            (matrix, picks, [slots[members[pick]] for pick in picks])
            for matrix, members in table.groups
            if (picks := [pick for pick, index in enumerate(members) if index in slots])
        ]
        self.dense_bytes = [column.dense_bytes for column in self._columns]
        grouped = {slot for _, _, members in self._groups for slot in members}
        self._apart = [
            (slot, column.values.reshape(-1, column.dense_bytes))
            for slot, column in enumerate(self._columns)
            if column.dense_bytes and slot not in grouped
        ]
        whole = np.array([0]), np.array([table.all_rows])
        if self._varying and table.all_rows:
            ends = np.array([0, table.all_rows - 1])
            self._files.require(self.spans(ends, ends + 1))
        varying = sum(int(column.bytes_between(*whole)[0]) for column in self._varying)
        self.row_bytes = self._fixed_bytes + varying / max(1, table.all_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedColumns, self._arguments

    def for_workers(self, borrowed: Sequence[str]) -> "CachedColumns":
        return CachedColumns(*self._arguments[:2], borrowed)

    def sizes(self, rows: Indices) -> Indices | int:
        """The bytes of each of these rows, or of any row if all have the same."""
        total: Indices | int = self._fixed_bytes
        rows = self._places(rows) if self._varying else rows
        for column in self._varying:
            total = total + column.bytes_between(rows, rows + 1)
        return total

    def spans(self, starts: Indices, stops: Indices) -> Iterator[pages.Spans]:
        """The memory that holds these ranges of the buffers."""
        for matrix, _, _ in self._groups:
            yield pages.spans(matrix, starts, stops)
        for column in self._columns:
            yield from column.spans(starts, stops)

    def _places(self, rows: Indices) -> Indices:
        """Where these rows lie in the buffers. Their bytes are verified, if they have not been."""
        places = self._table.places(rows)
        if not self._files.is_verified:
            self._files.require(self.spans(places, places + 1))
        return places

    def prefetch(self, rows: Indices) -> None:
        places = self._places(rows)
        pages.request(self.spans(places, places + 1), self._table.piece)

    def take(self, rows: Indices) -> list[pa.Array]:
        rows = self._places(rows)
        gathered: dict[int, Array] = {}
        for matrix, picks, slots in self._groups:
            gathered.update(zip(slots, _take_columns(matrix, rows, picks), strict=True))
        return [
            column.wrap(np.ascontiguousarray(gathered[slot]), rows)
            if slot in gathered and isinstance(column, columns.Fixed)
            else column.take(rows)
            for slot, column in enumerate(self._columns)
        ]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        rows = self._places(rows)
        for matrix, picks, slots in self._groups:
            for slot, values in zip(slots, _take_columns(matrix, rows, picks), strict=True):
                targets[slot].view(values.dtype)[:] = values
        for slot, matrix in self._apart:
            # In its default mode, NumPy would gather into a buffer and then copy that.
            matrix.take(rows, 0, targets[slot].reshape(len(rows), -1), "clip")


def _take_columns(matrix: Array, rows: Indices, picks: list[int]) -> list[Array]:
    if len(picks) * 8 < matrix.shape[1]:
        return [matrix[rows, pick] for pick in picks]
    block = matrix.take(rows, axis=0)
    return [block[:, pick] for pick in picks]
