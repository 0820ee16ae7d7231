"""A prepared dataset, from which any rows can be gathered."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import columns, layout, pages
from batchwire_service.cache.files import CacheEntry


class Gather(Protocol):
    """Some columns, of any rows that are at hand."""

    def sizes(self, rows: Indices) -> Indices | int: ...

    def take(self, rows: Indices) -> list[pa.Array]: ...

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None: ...

    def request(self, rows: Indices) -> None:
        """Starts reading these rows from the disk."""


def schema_in(encoded: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))


class CachedRows:
    def __init__(self, entry: CacheEntry) -> None:
        stored, self.schema = schema_in(entry.layout["stored"]), schema_in(entry.layout["served"])
        self._entry = entry
        self.notes: dict[str, Any] = entry.layout["notes"]
        self.skipped: int = entry.layout["skipped"]
        self.rows: int = entry.layout["rows"]
        self.fingerprint: str = entry.layout["fingerprint"]
        self.cache_bytes = entry.size
        self.reused = entry.reused
        self.seal = entry.seal
        self.piece = pages.piece_for(entry.size)
        self.columns = [
            columns.column(field.type, stats_of(field), str(index), entry)
            for index, field in enumerate(stored)
        ]
        self.groups = [
            (entry.array(f"group-{number}", f"u{size}").reshape(-1, len(members)), members)
            for number, (size, members) in enumerate(layout.groups(self.schema))
        ]

    def spans(self, name: str) -> tuple[Indices, pa.Buffer]:
        """The offsets of a list or text column, if it has any, and the values of a flat list."""
        index = self.schema.get_field_index(name)
        return self._entry.array(f"{index}.offsets", np.int64), self._entry.buffer(
            f"{index}.0.values"
        )

    def in_order(self, names: Sequence[str]) -> Iterator[tuple[int, int, Gather]]:
        """Ranges of rows that cover the table, each with the means to gather it."""
        yield 0, self.rows, self.select(names)

    def select(self, names: Sequence[str]) -> "CachedColumns":
        return CachedColumns(self, names)


class CachedColumns:
    """Some of a table's columns, in a given order."""

    def __init__(self, table: CachedRows, names: Sequence[str]) -> None:
        indices = [table.schema.get_field_index(name) for name in names]
        self.rows = table.rows
        self._piece = table.piece
        self.fields = [table.schema.field(index) for index in indices]
        self._columns = [table.columns[index] for index in indices]
        self._varying = [column for column in self._columns if column.fixed_bytes is None]
        self.varies = bool(self._varying)
        self._fixed_bytes = sum(column.fixed_bytes or 0 for column in self._columns)
        slots = {index: slot for slot, index in enumerate(indices)}
        self._groups = [
            (matrix, picks, [slots[members[pick]] for pick in picks])
            for matrix, members in table.groups
            if (picks := [pick for pick, index in enumerate(members) if index in slots])
        ]
        dense = list(filter(None, (column.dense() for column in self._columns)))
        # The bytes of each column's value, if `take_into` can gather them all.
        self.dense_bytes = [size for _, size in dense] if len(dense) == len(indices) else None
        grouped = {slot for _, _, members in self._groups for slot in members}
        self._apart = [
            (slot, values.reshape(-1, size))
            for slot, (values, size) in enumerate(dense if self.dense_bytes else [])
            if slot not in grouped
        ]
        whole = np.array([0]), np.array([table.rows])
        varying = sum(int(column.bytes_between(*whole)[0]) for column in self._varying)
        self.row_bytes = self._fixed_bytes + varying / max(1, table.rows)

    def sizes(self, rows: Indices) -> Indices | int:
        """The bytes of each of these rows, or of any row if all have the same."""
        total: Indices | int = self._fixed_bytes
        for column in self._varying:
            total = total + column.bytes_between(rows, rows + 1)
        return total

    def request(self, rows: Indices) -> None:
        pages.request(
            (pages.spans(group[0], rows, rows + 1) for group in self._groups), self._piece
        )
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
        """Write each column's values as bytes."""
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
