"""The hash of a file's rows, and of a run of files, from which a dataset's fingerprint is made.

The files' hashes are the digits of one number, so the hash of two runs follows from the hash and
the length of each. It is the same however the files are divided among parts and shards.

Other files decide some things about a file's rows: which columns they lack, and in text formats
whether whole numbers are floats and how fine times are. None of that counts here.

Loader states hold the result, so **it may never change for the same content**.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_proto.nesting import Array
from batchwire_service.cache import layout

_PRIME, _BASE = 2**127 - 1, 0x9E3779B97F4A7C15F39CC0605CEDC835
_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class Digest(NamedTuple):
    """The hash of a run of files, and how many of them have rows."""

    value: int = 0
    files: int = 0


def joined(runs: Iterable[Digest]) -> Digest:
    value = files = 0
    for run in runs:
        value = (value * pow(_BASE, run.files, _PRIME) + run.value) % _PRIME
        files += run.files
    return Digest(value, files)


def of_files(hashes: Iterable[int]) -> Digest:
    """The digest of a run of files. One whose hash is 0 has no rows, and does not count."""
    value = files = 0
    for own in filter(None, hashes):
        value, files = (value * _BASE + own) % _PRIME, files + 1
    return Digest(value, files)


class FileHasher:
    """Hashes the rows of one file, a chunk at a time."""

    def __init__(self) -> None:
        self.rows, self._columns = 0, defaultdict[str, _NodeDigest](_NodeDigest)

    @staticmethod
    def of_each_row(arrays: Mapping[str, pa.Array]) -> list[int]:
        """The hashes of rows that are each a file."""
        names = sorted(arrays)
        rows = zip(*(_cells(arrays[name]) for name in names), strict=True)
        return [_hash([names, row]) for row in rows]

    def add(self, arrays: Mapping[str, pa.Array]) -> None:
        for name, array in arrays.items():
            self._columns[name].add(array, self.rows)
        self.rows += len(next(iter(arrays.values())))

    def hash(self) -> int:
        return self.rows and _hash([self.rows, _contents(self._columns)])


def _hash(value: object) -> int:
    return xxhash.xxh3_128_intdigest(json.dumps(value).encode())


def _cells(array: pa.Array) -> list[object]:
    """Each row's value, or the hash of its bytes. A `_NodeDigest` a row would be far slower."""
    if not nesting.is_bytes(array.type):
        return list(array.to_pylist())
    return [xxhash.xxh3_128_hexdigest(cell.as_buffer()) for cell in array]


class _NodeDigest:
    """Hashes the values of one node of a column that are not null, and where those are."""

    def __init__(self) -> None:
        self._streams = defaultdict[str, xxhash.xxh3_128](xxhash.xxh3_128)
        self._children = defaultdict[str, _NodeDigest](_NodeDigest)
        self._values = self._items = 0
        # Where the latest run of values ends. The next chunk may go on with it.
        self._end = -1

    def add(self, array: pa.Array, first: int) -> None:
        array = nesting.plain(array)
        if array.null_count == len(array):
            return
        valid = nesting.validity(array)
        self._mark(valid, first, len(array))
        if valid is not None:
            array = nesting.take(array, np.flatnonzero(valid))
        if nesting.is_list(array.type):
            lengths, items = nesting.unnest(array)
            if pa.types.is_map(array.type):
                items = pa.StructArray.from_arrays(items.flatten(), ["key", "value"])
            self._update("list", lengths)
            self._children[""].add(items, self._items)
            self._items += len(items)
        elif pa.types.is_struct(array.type):
            for field, member in zip(array.type, array.flatten(), strict=True):
                self._children[field.name].add(member, self._values)
        else:
            self._add_leaf(array)
        self._values += len(array)

    def content(self) -> object:
        streams = {name: stream.hexdigest() for name, stream in sorted(self._streams.items())}
        return self._values and [self._end, streams, _contents(self._children)]

    def _mark(self, valid: Array | None, first: int, count: int) -> None:
        """Hashes where runs of values begin and end, whatever the chunks' bounds are."""
        edges = np.array([0, count], np.int64)
        if valid is not None:
            edges = np.flatnonzero(np.diff(valid, prepend=False, append=False))
        edges = np.append(self._end, edges + first)
        self._update("runs", edges[2 * (edges[0] == edges[1]) : -1])
        self._end = int(edges[-1])

    def _add_leaf(self, array: pa.Array) -> None:
        kind = array.type
        if nesting.is_text(kind) or nesting.is_bytes(kind):
            bounds, values = layout.raw_bytes(array)
            self._update("lengths", np.diff(bounds))
            self._update("bytes", values)
        elif kind == pa.int64():
            whole = nesting.values(array, np.dtype(np.int64))
            self._update("double", whole.astype(np.float64))
            if len(rounded := whole[np.abs(whole) > 2**53]):
                self._update("int64", rounded)
        elif kind == pa.float64():
            # Text that says -0 is 0 as an integer, so the sign of zero cannot count.
            with np.errstate(invalid="ignore"):
                self._update("double", nesting.values(array, np.dtype(np.float64)) + 0.0)
        elif pa.types.is_timestamp(kind):
            ticks = _A_SECOND[kind.unit]
            seconds, rest = np.divmod(nesting.values(array, np.dtype(np.int64)), ticks)
            self._update("seconds", seconds)
            self._update("nanoseconds", rest * (10**9 // ticks))
        elif layout.width(kind):
            self._update(str(kind), layout.raw_values(array))

    def _update(self, stream: str, values: Array) -> None:
        self._streams[stream].update(np.ascontiguousarray(values).view(np.uint8).data)


def _contents(nodes: Mapping[str, _NodeDigest]) -> list[object]:
    return [[name, content] for name in sorted(nodes) if (content := nodes[name].content())]
