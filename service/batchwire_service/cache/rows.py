"""A prepared dataset, from which any rows can be gathered."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import columns, layout, pages
from batchwire_service.cache.files import CacheEntry
from batchwire_service.core.sizes import human


def schema_in(encoded: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))


class CachedRows:
    """The rows of one cache entry, mapped into memory. A kind of `StoredRows`."""

    first_row = 0

    def __init__(self, entry: CacheEntry) -> None:
        stored, self.schema = schema_in(entry.layout["stored"]), schema_in(entry.layout["served"])
        self._entry = entry
        self.notes: dict[str, Any] = entry.layout["notes"]
        self.skipped: int = entry.layout["skipped"]
        self.rows: int = entry.layout["rows"]
        self.fingerprint: str = entry.layout["fingerprint"]
        self.cache_bytes = entry.size
        self.reused = entry.reused
        self.is_intact = entry.files.is_intact
        self.piece = pages.piece_for(entry.size)
        self.columns = [
            columns.column(field.type, stats_of(field), str(index), entry)
            for index, field in enumerate(stored)
        ]
        self.groups = [
            (entry.array(f"group-{number}", f"u{size}").reshape(-1, len(members)), members)
            for number, (size, members) in enumerate(layout.groups(self.schema))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedRows, (self._entry,)

    def spans(self, name: str) -> tuple[Indices, pa.Buffer]:
        """The offsets of a list or text column, if it has any, and the values of a flat list."""
        index = self.schema.get_field_index(name)
        offsets = self._entry.array(f"{index}.offsets", np.int64)
        return offsets, self._entry.buffer(f"{index}.0.values")

    def lengths(self, name: str, rows: Indices) -> Indices:
        """What `group_by_length` sorts these rows by: as decoded if that is known, or as stored."""
        decoded = self._entry.array(f"{self.schema.get_field_index(name)}.lengths", np.int64)
        if len(decoded):
            return decoded[rows]
        offsets = self.spans(name)[0]
        return offsets[rows + 1] - offsets[rows]

    def scan(self, names: Sequence[str]) -> Iterator[tuple[int, int, Any]]:
        yield 0, self.rows, self.project(names)

    def project(self, names: Sequence[str]) -> Any:
        """The `Projection` of these columns."""
        return CachedColumns(self, names)

    def origin(self, row: int) -> str:
        return f"Row {row}"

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
        self._piece = table.piece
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
        whole = np.array([0]), np.array([table.rows])
        varying = sum(int(column.bytes_between(*whole)[0]) for column in self._varying)
        self.row_bytes = self._fixed_bytes + varying / max(1, table.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedColumns, self._arguments

    def for_workers(self, borrowed: Sequence[str]) -> "CachedColumns":
        return CachedColumns(*self._arguments[:2], borrowed)

    def sizes(self, rows: Indices) -> Indices | int:
        """The bytes of each of these rows, or of any row if all have the same."""
        total: Indices | int = self._fixed_bytes
        for column in self._varying:
            total = total + column.bytes_between(rows, rows + 1)
        return total

    def prefetch(self, rows: Indices) -> None:
        grouped = (pages.spans(matrix, rows, rows + 1) for matrix, _, _ in self._groups)
        pages.request(grouped, self._piece)
        for column in self._columns:
            pages.request(column.spans(rows, rows + 1), self._piece)

    def take(self, rows: Indices) -> list[pa.Array]:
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
