"""The fingerprint that one server had up to release e49fea3, which only its loader states need.

It hashed each node of each column as streams of values, lengths and null positions, with no regard
to files. So it is worked out from the cached rows, and only when such a state is loaded.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.nesting import Indices
from batchwire_service.cache import conformed, layout
from batchwire_service.cache.rows import CachedRows

# Data may have grown since the state was saved. It is looked for within so many of the last files.
_FILES_TRIED = 10_000


def contents(
    rows: CachedRows,
    counts: Indices,
    tick: Callable[[], None],
    originals: Mapping[str, Iterator[pa.Array]],
) -> list[tuple[int, str]]:
    """Pairs of a number n and the released hash of the first n files, up to all of them.

    Args:
        counts: How many rows each file has.
        originals: The chunks of any columns that the cache has in another form than it did then.
    """
    nodes = {field.name: _NodeStreams(field.type) for field in rows.schema}
    cached = [name for name in nodes if name not in originals]
    columns, found, start = rows.project(cached), [], 0
    waiting = {name: pa.nulls(0) for name in originals}
    for files, end in list(enumerate(np.cumsum(counts).tolist(), 1))[-_FILES_TRIED:]:
        for first, stop in conformed.chunks(start, end, max(1, columns.row_bytes)):
            tick()
            for name, array in zip(cached, columns.take(np.arange(first, stop)), strict=True):
                nodes[name].add(array)
        for name, chunks in originals.items():
            waiting[name] = nodes[name].fill(end, chain([waiting[name]], chunks))
        hints = ((field.name, stats_of(field)) for field in rows.schema)
        content = [[name, nodes[name].content(), own.classes, own.bfloat16] for name, own in hints]
        found.append((files, xxhash.xxh3_128_hexdigest(json.dumps(content).encode())))
        start = end
    return found


class _NodeStreams:
    """Hashes one node of a column. Its nulls must hold zeros or nothing, as cached ones do."""

    def __init__(self, declared: pa.DataType) -> None:
        self._declared, self._kind = declared, nesting.plain_type(declared)
        self._family, self._count, self._has_nulls = layout.family(declared), 0, False
        self._values, self._lengths, self._nulls = (xxhash.xxh3_128() for _ in range(3))
        self._children = [
            _NodeStreams(self._kind.field(i).type) for i in range(self._kind.num_fields)
        ]

    def fill(self, count: int, chunks: Iterator[pa.Array]) -> pa.Array:
        """Adds values until it has had `count`, and gives the rest of the last chunk."""
        for chunk in chunks:
            wanted = count - self._count
            if len(some := chunk[:wanted]):
                self.add(nesting.take(some, np.arange(len(some))))
            if self._count == count:
                return chunk[wanted:]
        return pa.nulls(0)

    def add(self, array: pa.Array) -> None:
        array = nesting.plain(array)
        if (valid := nesting.validity(array)) is not None:
            self._has_nulls = True
            self._nulls.update((np.flatnonzero(~valid) + self._count).data)
        self._count += len(array)
        if self._family == "fixed":
            self._values.update(np.ascontiguousarray(layout.raw_values(array)).view(np.uint8).data)
        elif self._family == "bytes" and len(array):
            bounds, values = layout.raw_bytes(array)
            self._lengths.update(np.diff(bounds).data)
            self._values.update(values.data)
        elif self._family == "list":
            size = getattr(self._kind, "list_size", None)
            lengths = np.diff(array.offsets) if size is None else np.full(len(array), size)
            self._lengths.update(lengths.astype(np.int64).data)
            self._children[0].add(array.values)
        elif self._family == "struct":
            for index, child in enumerate(self._children):
                child.add(array.field(index))

    def content(self) -> list[object]:
        kind, values, lengths = self._kind, self._values.hexdigest(), self._lengths.hexdigest()
        tensor = [getattr(self._declared, name, None) for name in ("shape", "permutation")]
        own = {
            "null": "null",
            "fixed": [str(kind), values],
            "bytes": ["text" if nesting.is_text(kind) else "bytes", lengths, values],
            "list": ["map" if pa.types.is_map(kind) else "list", lengths, tensor],
            "struct": ["struct", getattr(kind, "names", None)],
        }[self._family]
        nulls = self._nulls.hexdigest() if self._has_nulls else None
        return [self._count, nulls, own, [child.content() for child in self._children]]
