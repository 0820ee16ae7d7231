"""Appending rows to a cache entry, while learning the dataset's stats and fingerprint.

Loader states hold the fingerprint, so **it may never change for the same content**. It hashes each
node's values, lengths and null positions as three streams. How the rows were split into files and
chunks, how they were encoded and how the cache lays them out have no part in it.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache import casts, layout
from batchwire_service.cache.files import FolderWriter

_BLOCK_BYTES = 2**17


class Observed(NamedTuple):
    """What one node holds, apart from what its type implies, since a merge may change the type.

    Attributes:
        has_nulls: Other than those under a null struct or a null fixed-size list.
        lengths: Some lengths of its lists: at least two, unless they all have one.
    """

    has_values: bool
    has_nulls: bool
    lengths: list[int]
    children: list["Observed"]


class TableWriter:
    """Writes rows in the cache's layout. Append one array to every column, then end the chunk."""

    def __init__(self, schema: pa.Schema, folder: FolderWriter) -> None:
        self._schema = schema
        self._folder = folder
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

    @property
    def rows(self) -> int:
        return self._columns[0].count

    def append(self, column: int, array: pa.Array) -> None:
        self._columns[column].append(array)

    def append_lengths(self, name: str, lengths: Indices) -> None:
        """Stores the lengths that `group_by_length` sorts by. The fingerprint omits them."""
        self._folder.append(f"{self._schema.get_field_index(name)}.lengths", lengths)

    def end_chunk(self) -> None:
        for number, (size, members) in enumerate(self._groups):
            columns = [self._grouped[index].chunk.view(f"u{size}") for index in members]
            self._folder.append(f"group-{number}", _side_by_side(columns))

    @staticmethod
    def observed(splits: Sequence["TableWriter"]) -> list["Observed"]:
        """What each column holds in all these tables."""

        def tree(nodes: Sequence[_NodeWriter], inherited: int = 0) -> Observed:
            nulls, below = (
                sum(n.nulls for n in nodes),
                zip(*(n.children for n in nodes), strict=True),
            )
            return Observed(
                has_values=sum(node.count for node in nodes) > nulls,
                has_nulls=nulls > inherited,
                lengths=sorted({length for node in nodes for length in node.lengths}),
                children=[tree(peers, nulls * nodes[0].children_of_a_null) for peers in below],
            )

        return list(map(tree, zip(*(writer._columns for writer in splits), strict=True)))

    def finish(self, splits: Sequence["TableWriter"]) -> dict[str, Any]:
        """The table's layout. It is served with the stats of all `splits`, itself among them."""
        hints = [stats_of(field) for field in self._schema]

        def schema(writers: Sequence[TableWriter]) -> str:
            nodes = zip(*(writer._columns for writer in writers), strict=True)
            fields = map(ColumnStats.attach, map(_stats, nodes, hints), self._schema)
            return base64.b64encode(pa.schema(fields).serialize()).decode()

        content = [
            [field.name, column.content(), hint.classes, hint.bfloat16]
            for field, column, hint in zip(self._schema, self._columns, hints, strict=True)
        ]
        stored = schema([self])
        return {
            "stored": stored,
            "served": schema(splits) if len(splits) > 1 else stored,
            "rows": self.rows,
            "fingerprint": xxhash.xxh3_128_hexdigest(json.dumps(content).encode()),
        }


def _stats(nodes: Sequence["_NodeWriter"], hint: ColumnStats) -> ColumnStats:
    """The stats of one node of a column's type, over all splits."""
    below = zip(*(node.children for node in nodes), strict=True)
    lengths = set[int]().union(*(node.lengths for node in nodes))
    lengths = lengths if nodes[0].size is None else {nodes[0].size}
    inherited = replace(hint, classes=None, fill=None, member_of=None)
    hints = chain(hint.children, repeat(inherited))
    return ColumnStats(
        nulls=any(node.has_nulls for node in nodes),
        length=lengths.pop() if len(lengths) == 1 else None,
        children=tuple(map(_stats, below, hints)),
        bfloat16=hint.bfloat16 and not nodes[0].children,
        classes=hint.classes,
        int64=hint.int64 and not nodes[0].children,
        complex=hint.complex,
        member_of=hint.member_of,
        fill=hint.fill,
    )


def _side_by_side(columns: list[Array]) -> Array:
    matrix = np.empty((len(columns[0]), len(columns)), columns[0].dtype)
    # In blocks that fit the processor's cache, and so are quick to transpose.
    rows = 4 * _BLOCK_BYTES // (matrix.itemsize * len(columns))
    for start in range(0, len(matrix), rows):
        matrix[start : start + rows] = np.array([c[start : start + rows] for c in columns]).T
    return matrix


class _NodeWriter:
    """One node of a column's type. On its own, a column of nothing but nulls."""

    def __init__(self, kind: pa.DataType, name: str, folder: FolderWriter) -> None:
        self.count = self.nulls = 0
        self._declared = kind
        self._kind = nesting.plain_type(kind)
        self.size: int | None = getattr(self._kind, "list_size", None)
        self.children_of_a_null = 1 if pa.types.is_struct(self._kind) else self.size or 0
        self._name = name
        self._folder = folder
        self.children: list[_NodeWriter] = []
        # Some lengths of these lists: at least two, unless they all have one.
        self.lengths: set[int] = set()
        self._nulls: xxhash.xxh3_128 | None = None

    def append(self, array: pa.Array) -> None:
        """Appends an array of any type whose values this node's type can hold."""
        array = nesting.plain(array)
        if pa.types.is_null(array.type):
            array = pa.nulls(len(array), self._kind)
        valid = nesting.validity(array)
        if valid is not None and self._nulls is None:
            self._nulls = xxhash.xxh3_128()
            for start in range(0, self.count, 8 * _BLOCK_BYTES):
                self._write("valid", np.ones(min(8 * _BLOCK_BYTES, self.count - start), np.bool_))
        if self._nulls is not None:
            flags = np.ones(len(array), np.bool_) if valid is None else valid
            self._nulls.update((np.flatnonzero(~flags) + self.count).data)
            self._write("valid", flags)
        self._append(array, valid)
        self.count += len(array)
        self.nulls += array.null_count

    @property
    def has_nulls(self) -> bool:
        return self._nulls is not None

    def content(self) -> list[object]:
        nulls = self._nulls and self._nulls.hexdigest()
        return [self.count, nulls, self._content(), [child.content() for child in self.children]]

    def _append(self, array: pa.Array, valid: Array | None) -> None:
        pass

    def _content(self) -> object:
        return "null"

    def _write(self, part: str, data: Array) -> None:
        self._folder.append(f"{self._name}.{part}", data)


class _FixedWriter(_NodeWriter):
    def _append(self, array: pa.Array, valid: Array | None) -> None:
        if array.type != self._kind:
            array = casts.exact(array, self._kind)
        boolean = pa.types.is_boolean(self._kind)
        values = nesting.values(array, np.dtype("?" if boolean else f"V{self._kind.byte_width}"))
        if valid is not None:
            values = values.copy()
            values[~valid] = np.zeros(1, values.dtype)
        self._store(values)

    def _store(self, values: Array) -> None:
        self._write("values", values)

    def _checksum(self) -> str:
        return self._folder.checksum(f"{self._name}.values")

    def _content(self) -> object:
        return [str(self._kind), self._checksum()]


class _NarrowWriter(_FixedWriter):
    """A narrow top-level column, which the table writes together with its neighbours."""

    def __init__(self, kind: pa.DataType, name: str, folder: FolderWriter) -> None:
        super().__init__(kind, name, folder)
        self._values = xxhash.xxh3_128()

    def _store(self, values: Array) -> None:
        self.chunk = values
        self._values.update(values.view(np.uint8).data)

    def _checksum(self) -> str:
        return self._values.hexdigest()


class _SpansWriter(_NodeWriter):
    """Values that each have a length."""

    def __init__(self, kind: pa.DataType, name: str, folder: FolderWriter) -> None:
        super().__init__(kind, name, folder)
        self._lengths = xxhash.xxh3_128()
        self._end = 0
        self._write("offsets", np.zeros(1, np.int64))

    def _append_lengths(self, lengths: Indices, scale: int) -> None:
        self._lengths.update(lengths.data)
        if not pa.types.is_fixed_size_list(self._kind):
            self._write("offsets", np.cumsum(lengths) * scale + self._end)
        self._end += int(lengths.sum()) * scale


class _BytesWriter(_SpansWriter):
    def _append(self, array: pa.Array, valid: Array | None) -> None:
        text = nesting.is_text(self._kind)
        array = casts.exact(array, pa.large_string() if text else pa.large_binary())
        if not len(array):
            return
        if text:
            array.validate(full=True)
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        lengths = np.diff(bounds)
        values = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
        if valid is not None and lengths[~valid].any():
            values, lengths = values[np.repeat(valid, lengths)], lengths * valid
        self._append_lengths(lengths, 1)
        self._write("values", values)

    def _content(self) -> object:
        family = "text" if nesting.is_text(self._kind) else "bytes"
        return [family, self._lengths.hexdigest(), self._folder.checksum(f"{self._name}.values")]


class _ListWriter(_SpansWriter):
    def __init__(self, kind: pa.DataType, name: str, folder: FolderWriter) -> None:
        super().__init__(kind, name, folder)
        item = self._kind.field(0).type
        self.children = [_node(item, f"{name}.0", folder)]
        self._scale = layout.width(item) or 1

    def _append(self, array: pa.Array, valid: Array | None) -> None:
        lengths, items = nesting.unnest(array)
        real = lengths if valid is None else lengths[valid]
        if self.size is not None and (real != self.size).any():
            found = real[real != self.size][0]
            raise pa.ArrowInvalid(f"a row has {found} values, but its `shape` needs {self.size}")
        if valid is not None and self.size is not None:
            # A null fixed-size list still has its items, which are null too.
            present = np.repeat(valid, self.size)
            items = nesting.take(items, pa.array(np.cumsum(present) - 1, mask=~present))
            lengths = np.full(len(array), self.size)
        if len(real) and len(self.lengths) < 2:
            self.lengths |= {int(real.min()), int(real.max())}
        self._append_lengths(lengths, self._scale)
        if pa.types.is_map(self._kind):
            items = pa.StructArray.from_arrays(items.flatten(), ["key", "value"])
        self.children[0].append(items)

    def _content(self) -> object:
        family = "map" if pa.types.is_map(self._kind) else "list"
        tensor = [getattr(self._declared, name, None) for name in ("shape", "permutation")]
        return [family, self._lengths.hexdigest(), tensor]


class _StructWriter(_NodeWriter):
    def __init__(self, kind: pa.DataType, name: str, folder: FolderWriter) -> None:
        super().__init__(kind, name, folder)
        self.children = [_node(f.type, f"{name}.{i}", folder) for i, f in enumerate(self._kind)]

    def _append(self, array: pa.Array, valid: Array | None) -> None:
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        for name, child in zip(self._kind.names, self.children, strict=True):
            child.append(members[name] if name in members else pa.nulls(len(array)))

    def _content(self) -> object:
        return ["struct", self._kind.names]


def _node(kind: pa.DataType, name: str, folder: FolderWriter) -> _NodeWriter:
    nodes = {
        "null": _NodeWriter,
        "struct": _StructWriter,
        "list": _ListWriter,
        "fixed": _FixedWriter,
        "bytes": _BytesWriter,
    }
    return nodes[layout.family(kind)](kind, name, folder)
