"""Appending rows to a table's buffers, in the layout that `layout` describes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import casts, layout
from batchwire_service.cache.files import FolderWriter, TableBuffers
from batchwire_service.cache.observed import ITEMS, Observed

_BLOCK_BYTES = 2**17


class TableWriter:
    """Writes rows in the cache's layout. Append one array to every column, then end the chunk.

    Args:
        state: What `state` gave when the folder was last written to. Empty for a new table.
    """

    def __init__(self, schema: pa.Schema, folder: FolderWriter, state: Sequence[Any]) -> None:
        self._schema, self.folder = schema, folder
        self._groups = layout.groups(schema)
        self._grouped = {
            index: _NarrowWriter(schema.field(index).type, str(index), folder)
            for _, members in self._groups
            for index in members
        }
        self._columns = [
            self._grouped.get(index) or _node(field.type, str(index), folder)
            for index, field in enumerate(schema)
        ]
        for node, saved in zip(_nodes(self._columns), state, strict=False):
            node.count, node.nulls, node.end, node.lengths = saved

    @property
    def rows(self) -> int:
        return self._columns[0].count

    def state(self) -> list[Any]:
        """The counts from which another writer can go on, fit for JSON."""
        return [[n.count, n.nulls, n.end, n.lengths] for n in _nodes(self._columns)]

    def observed(self) -> Observed:
        columns = (column.observed(0) for column in self._columns)
        return Observed(
            self.rows > 0, False, [], dict(zip(self._schema.names, columns, strict=True))
        )

    def append(self, column: int, array: pa.Array) -> None:
        self._columns[column].append(array)

    def append_lengths(self, name: str, lengths: Indices) -> None:
        """Stores the decoded lengths of a column's rows, which `group_by_length` sorts by."""
        self.folder.append(f"{self._schema.get_field_index(name)}.lengths", lengths)

    def append_jumps(self, jumps: Indices) -> None:
        """Stores the jumps of the rows that are appended next, among which their places count."""
        self.folder.append("jumps", np.add(jumps, [self.rows, 0]))

    def end_chunk(self) -> None:
        for number, (size, members) in enumerate(self._groups):
            columns = [self._grouped[index].chunk.view(f"u{size}") for index in members]
            self.folder.append(f"group-{number}", _side_by_side(columns))

    def extend(self, source: TableBuffers, start: int, stop: int) -> None:
        """Appends some rows of a table that has the same schema, without decoding them."""
        for number, (size, members) in enumerate(self._groups):
            name, width = f"group-{number}", size * len(members)
            self.folder.append(name, source.array(name, np.uint8)[start * width : stop * width])
        for index, column in enumerate(self._columns):
            column.extend(source, start, stop)
            name = f"{index}.lengths"
            self.folder.append(name, source.array(name, np.int64)[start:stop])


def _nodes(roots: Sequence["_NodeWriter"]) -> Iterator["_NodeWriter"]:
    for root in roots:
        yield root
        yield from _nodes(list(root.members.values()))


def _side_by_side(columns: list[Array]) -> Array:
    matrix = np.empty((len(columns[0]), len(columns)), columns[0].dtype)
    # In blocks that fit the processor's cache, and so are quick to transpose.
    rows = 4 * _BLOCK_BYTES // (matrix.itemsize * len(columns))
    for start in range(0, len(matrix), rows):
        matrix[start : start + rows] = np.array([c[start : start + rows] for c in columns]).T
    return matrix


class _NodeWriter:
    """Writes one node of a column's type. On its own, a column of nothing but nulls.

    Attributes:
        count, nulls: How many values it has, and how many of those are null.
        end: The last of its offsets, if it has any.
        lengths: The least and the greatest length of its lists, or just one if they are equal.
    """

    def __init__(self, kind: pa.DataType, name: str, folder: FolderWriter) -> None:
        self.count = self.nulls = self.end = 0
        self.lengths: list[int] = []
        self._kind, self._name, self._folder = nesting.plain_type(kind), name, folder
        self._size: int | None = getattr(self._kind, "list_size", None)
        self.members = self._members()

    def append(self, array: pa.Array) -> None:
        """Appends an array of any type whose values this node's type can hold."""
        array = nesting.plain(array)
        if pa.types.is_null(array.type):
            array = pa.nulls(len(array), self._kind)
        valid = nesting.validity(array)
        self._append(array, valid)
        self._count(len(array), valid)

    def extend(self, source: TableBuffers, start: int, stop: int) -> None:
        """Appends a range of the values of the same node in another table."""
        flags = source.array(f"{self._name}.valid", np.bool_)[start:stop]
        valid = None if flags.all() else flags
        self._extend(source, start, stop, valid)
        self._count(stop - start, valid)

    def observed(self, inherited: int) -> Observed:
        """What the node holds, given how many of its nulls only lie under those of its parent."""
        each = 1 if pa.types.is_struct(self._kind) else self._size or 0
        members = {name: node.observed(self.nulls * each) for name, node in self.members.items()}
        return Observed(self.count > self.nulls, self.nulls > inherited, self.lengths, members)

    def _count(self, count: int, valid: Array | None) -> None:
        """Counts new values, and writes their validity. That begins only with the first null."""
        if valid is not None and not self.nulls:
            for start in range(0, self.count, 8 * _BLOCK_BYTES):
                self._write("valid", np.ones(min(8 * _BLOCK_BYTES, self.count - start), np.bool_))
        if valid is not None or self.nulls:
            self._write("valid", np.ones(count, np.bool_) if valid is None else valid)
        self.count += count
        self.nulls += 0 if valid is None else count - int(np.count_nonzero(valid))

    def _members(self) -> dict[str, "_NodeWriter"]:
        return {}

    def _append(self, array: pa.Array, valid: Array | None) -> None:
        pass

    def _extend(self, source: TableBuffers, start: int, stop: int, valid: Array | None) -> None:
        pass

    def _write(self, part: str, data: Array) -> None:
        self._folder.append(f"{self._name}.{part}", data)

    def _copy_values(self, source: TableBuffers, start: int, stop: int) -> None:
        self._write("values", source.array(f"{self._name}.values", np.uint8)[start:stop])


class _FixedWriter(_NodeWriter):
    def _append(self, array: pa.Array, valid: Array | None) -> None:
        if array.type != self._kind:
            array = casts.exact(array, self._kind)
        values = layout.raw_values(array)
        if valid is not None:
            values = values.copy()
            values[~valid] = np.zeros(1, values.dtype)
        self._store(values)

    def _store(self, values: Array) -> None:
        self._write("values", values)

    def _extend(self, source: TableBuffers, start: int, stop: int, valid: Array | None) -> None:
        width = layout.width(self._kind) or 0
        self._copy_values(source, start * width, stop * width)


class _NarrowWriter(_FixedWriter):
    """A narrow top-level column, which the table writes together with its neighbours."""

    def _store(self, values: Array) -> None:
        self.chunk = values


class _SpansWriter(_NodeWriter):
    """Values that each have a length."""

    def _append_offsets(self, ends: Indices) -> None:
        """Writes offsets. `ends` has where each new value ends, from the start of the first."""
        if len(ends):
            self._write("offsets", ends + self.end if self.count else np.append(0, ends))
            self.end += int(ends[-1])

    def _offsets_in(self, source: TableBuffers, start: int, stop: int) -> Indices:
        if start == stop:
            return np.zeros(1, np.int64)
        return source.array(f"{self._name}.offsets", np.int64)[start : stop + 1]


class _BytesWriter(_SpansWriter):
    def _append(self, array: pa.Array, valid: Array | None) -> None:
        text = nesting.is_text(self._kind)
        array = casts.exact(array, pa.large_string() if text else pa.large_binary())
        if not len(array):
            return
        if text:
            array.validate(full=True)
        bounds, values = layout.raw_bytes(array)
        if valid is not None and (lengths := np.diff(bounds))[~valid].any():
            values, bounds = values[np.repeat(valid, lengths)], nesting.offsets_of(lengths * valid)
        self._append_offsets(bounds[1:])
        self._write("values", values)

    def _extend(self, source: TableBuffers, start: int, stop: int, valid: Array | None) -> None:
        bounds = self._offsets_in(source, start, stop)
        self._append_offsets(bounds[1:] - bounds[0])
        self._copy_values(source, bounds[0], bounds[-1])


class _ListWriter(_SpansWriter):
    def _members(self) -> dict[str, _NodeWriter]:
        item = self._kind.field(0).type
        self._scale = layout.width(item) or 1
        return {ITEMS: _node(item, f"{self._name}.0", self._folder)}

    def _append(self, array: pa.Array, valid: Array | None) -> None:
        lengths, items = nesting.unnest(array)
        real, size = lengths if valid is None else lengths[valid], self._size
        if size is not None and (real != size).any():
            found = real[real != size][0]
            raise pa.ArrowInvalid(f"a row has {found} values, but its `shape` needs {size}")
        if valid is not None and size is not None:
            # A null fixed-size list still has its items, which are null too.
            present = np.repeat(valid, size)
            items = nesting.take(items, pa.array(np.cumsum(present) - 1, mask=~present))
        self._note(lengths, valid)
        if pa.types.is_map(self._kind):
            items = pa.StructArray.from_arrays(items.flatten(), ["key", "value"])
        self.members[ITEMS].append(items)

    def _extend(self, source: TableBuffers, start: int, stop: int, valid: Array | None) -> None:
        if self._size is None:
            bounds = self._offsets_in(source, start, stop) // self._scale
        else:
            bounds = np.arange(start, stop + 1) * self._size
        self._note(np.diff(bounds), valid)
        self.members[ITEMS].extend(source, int(bounds[0]), int(bounds[-1]))

    def _note(self, lengths: Indices, valid: Array | None) -> None:
        """Writes the offsets of new lists, and notes whether their lengths differ."""
        real = lengths if valid is None else lengths[valid]
        if len(real) and len(self.lengths) < 2:
            seen = [*self.lengths, int(real.min()), int(real.max())]
            self.lengths = sorted({min(seen), max(seen)})
        if self._size is None:
            self._append_offsets(np.cumsum(lengths) * self._scale)


class _StructWriter(_NodeWriter):
    def _members(self) -> dict[str, _NodeWriter]:
        fields = enumerate(self._kind)
        return {f.name: _node(f.type, f"{self._name}.{i}", self._folder) for i, f in fields}

    def _append(self, array: pa.Array, valid: Array | None) -> None:
        given = dict(zip(array.type.names, array.flatten(), strict=True))
        for name, member in self.members.items():
            member.append(given[name] if name in given else pa.nulls(len(array)))

    def _extend(self, source: TableBuffers, start: int, stop: int, valid: Array | None) -> None:
        for member in self.members.values():
            member.extend(source, start, stop)


def _node(kind: pa.DataType, name: str, folder: FolderWriter) -> _NodeWriter:
    nodes = {
        "null": _NodeWriter,
        "struct": _StructWriter,
        "list": _ListWriter,
        "fixed": _FixedWriter,
        "bytes": _BytesWriter,
    }
    return nodes[layout.family(kind)](kind, name, folder)
