"""Lists without padding: the values of all rows end to end, and where each row begins."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._convert.leaves import Leaf
from batchwire._convert.memory import Allocator, Shape
from batchwire._convert.options import Options
from batchwire._convert.outputs import Decoded, Numeric, defaults, key_of, limited
from batchwire._convert.padding import Lists
from batchwire_proto import nesting
from batchwire_proto.casts import DType
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.nesting import Array

_BOOL, _INT64 = np.dtype(np.bool_), np.dtype(np.int64)


def is_flattenable(leaf: Leaf) -> bool:
    """Whether a leaf is a list of numbers, or of arrays that all have one shape."""
    levels = leaf.levels
    return leaf.dtype is not None and bool(levels) and all(x.shape is not None for x in levels[1:])


def read_lists(leaf: Leaf, batch: pa.RecordBatch) -> Lists:
    """Reads a flattenable leaf as one level of lists, along the leaf's first dimension."""
    lengths, values, valid = leaf.numbers(batch)
    first, *others = leaf.levels
    counts, inner = lengths[0], (first.shape or ())[1:]
    if inner:
        counts = np.where(counts, (first.shape or ())[0], 0)
    shape = int(counts.sum()), *inner, *(size for level in others for size in level.shape or ())
    if values.size != np.prod(shape):
        raise BatchwireError(
            f"Column {leaf.key!r} has a null in place of an inner list, which flatten cannot "
            "lay out. Leave the column out, or have it padded."
        )
    return Lists([counts], values.reshape(shape), None if valid is None else valid.reshape(shape))


def joined(parts: Sequence[Array], leading: Shape, dtype: DType, memory: Allocator) -> Any:
    """Concatenates the parts in new memory, with the `leading` dimensions of size 1 in front."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    array, value = memory.empty((*leading, *shape), dtype)
    np.concatenate(parts, out=array.reshape(shape), casting="unsafe")
    return value


def joined_mask(pieces: Sequence[Lists], leading: Shape, memory: Allocator) -> Any:
    parts = [np.broadcast_to(True, p.values.shape) if p.valid is None else p.valid for p in pieces]
    return joined(parts, leading, _BOOL, memory)


class Jagged(Numeric):
    """The output for a list without padding: flat values, `NAME_offsets`, and a mask of nulls."""

    ragged = True

    def __init__(self, leaf: Leaf, options: Options) -> None:
        if not is_flattenable(leaf):
            fault = "is ragged below its first dimension" if leaf.levels else "is not a list"
            raise OptionError(f"flatten names {leaf.key!r}, which {fault}. Leave it out.")
        self._leaf = limited(leaf, options.max_lengths.get(leaf.key), options.max_length)
        dtype, fill = defaults(leaf, leaf.null_values, options)
        super().__init__(leaf.path, dtype, leaf.null_values, options, fill)
        offsets = (*leaf.path[:-1], f"{leaf.path[-1]}_offsets")
        self.paths[self.name].insert(1, offsets)
        self._keys.insert(1, key_of(offsets))

    def decode(self, batch: pa.RecordBatch, into: Decoded) -> None:
        lists = read_lists(self._leaf, batch)
        lists.values = self._filled(lists.values, lists.valid)
        into.ragged.append((self._keys, self._lay_out, lists))

    def _lay_out(self, pieces: Sequence[Lists], memory: Allocator) -> tuple[Any, ...]:
        values = joined([piece.values for piece in pieces], (), self._dtype, memory)
        lengths = np.concatenate([piece.lengths[0] for piece in pieces])
        offsets = memory.copy(nesting.offsets_of(lengths), _INT64)
        if self._mask_key is None:
            return values, offsets
        return values, offsets, joined_mask(pieces, (), memory)
