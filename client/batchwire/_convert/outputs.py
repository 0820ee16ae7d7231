"""The ways in which columns become keys of a batch: tensors, stacks and Python objects."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchwire._convert import bfloat16, dtypes
from batchwire._convert.leaves import Leaf, Level, Path
from batchwire._convert.memory import Allocator
from batchwire._convert.options import Options
from batchwire._convert.padding import Lists, Padding
from batchwire_proto import casts
from batchwire_proto.casts import DType
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.nesting import Array

# A top-level key is its name. A nested one is its path.
Key = str | Path
# Makes the values of some keys from a batch's rows, which come in one piece from each frame.
Layout = Callable[[Sequence[Lists], Allocator], tuple[Any, ...]]

_BOOL = np.dtype(np.bool_)


@dataclass(slots=True)
class Decoded:
    """One frame's rows, mostly as views of the received bytes."""

    dense: list[tuple[Key, Array, DType]] = field(default_factory=list)
    objects: list[tuple[Key, list[Any]]] = field(default_factory=list)
    ragged: list[tuple[Sequence[Key], Layout, Lists]] = field(default_factory=list)
    object_bytes_per_row: float = 0


class Output(Protocol):
    """Makes some keys of a batch.

    Attributes:
        paths: By the name that options use, the path of the values and of any offsets and mask.
        ragged: The shapes depend on which rows share a batch.
    """

    paths: dict[str, list[Path]]
    ragged: bool

    def decode(self, batch: pa.RecordBatch, into: Decoded) -> None: ...


def key_of(path: Path) -> Key:
    return path[0] if len(path) == 1 else path


class Objects:
    """The output for a leaf whose values are Python objects, such as text."""

    ragged = False

    def __init__(self, leaf: Leaf, options: Options) -> None:
        self.paths = {leaf.key: [leaf.path]}
        self._leaf = limited(leaf, options.max_lengths.get(leaf.key), options.max_length)

    def decode(self, batch: pa.RecordBatch, into: Decoded) -> None:
        into.objects.append((key_of(self._leaf.path), self._leaf.objects(batch)))
        size = batch.column(self._leaf.column).nbytes
        into.object_bytes_per_row += 64 + size / max(1, len(batch))


def defaults(leaf: Leaf, gaps: bool, options: Options) -> tuple[DType, int | None]:
    """A leaf's default dtype and fill. Unsigned labels with gaps become int64, to hold -100."""
    dtype = np.dtype(np.int64 if leaf.int64 else leaf.dtype)
    if not gaps or leaf.fill is None or leaf.key in options.fill:
        return dtype, None
    return np.dtype(np.int64) if dtype.kind == "u" and leaf.fill < 0 else dtype, leaf.fill


class Numeric:
    """The base of numeric outputs, which chooses a key's dtype, fill and mask from the options.

    `gaps` says that the key has padding or nulls.
    """

    ragged = False

    def __init__(
        self, path: Path, dtype: DType, gaps: bool, options: Options, fill: float | None = None
    ) -> None:
        self.name = ".".join(path)
        self._dtype = options.dtypes.get(self.name, dtype)
        self._requested = self.name in options.dtypes
        if options.numpy and bfloat16.is_bits(self._dtype):
            raise OptionError(
                f"{self.name!r} is bfloat16, which NumPy has only with ml-dtypes. Install that, "
                f"use Tensors, or give dtypes={{{self.name!r}: 'float32'}}."
            )
        mask = options.masks.get(self.name)
        if options.all_masks and gaps:
            mask = f"{path[-1]}_mask"
        paths = [path] if mask is None else [path, (*path[:-1], mask)]
        self.paths = {self.name: paths}
        self._keys = list(map(key_of, paths))
        self._key = key_of(path)
        self._mask_key = None if mask is None else key_of(paths[1])
        fill = options.fill.get(self.name, fill)
        if fill is not None and not self._holds(fill):
            raise OptionError(
                f"fill[{self.name!r}] is {fill!r}, which {self._dtype} cannot hold. "
                f"Widen it, as in dtypes={{{self.name!r}: 'int64'}}, or give another fill."
            )
        self._pad_fill = bfloat16.element(0 if fill is None else fill, self._dtype)
        is_nan = fill is None and casts.is_float(self._dtype)
        self._null_fill = bfloat16.element(np.nan, self._dtype) if is_nan else self._pad_fill

    def _holds(self, fill: float) -> bool:
        """Whether the dtype holds a fill. A fraction may round, but a whole number may not."""
        whole = isinstance(fill, numbers.Integral)
        values = np.array([fill if whole else float(fill)])
        is_number = values.dtype != object
        return is_number and bfloat16.misfit(values, self._dtype, rounding=not whole) is None

    def _checked(self, values: Array, column: str) -> Array:
        """Readies values for a cast to the key's dtype. Raises if the cast would change a value."""
        stray = bfloat16.misfit(values, self._dtype, rounding=self._requested)
        if stray is not None:
            raise BatchwireError(
                f"Column {column!r} holds {stray!r}, which would change as {self._dtype}. "
                f"Choose another type with dtypes={{{self.name!r}: ...}}."
            )
        return bfloat16.castable(values, self._dtype)

    def _filled(self, values: Array, valid: Array | None) -> Array:
        """Checks the values that `Leaf.numbers` gave, and replaces each null with the fill."""
        values = self._checked(values, self.name)
        if valid is not None:
            values = values.astype(self._dtype, copy=False)
            values[~valid] = self._null_fill
        return values

    def _emit(self, into: Decoded, values: Array, valid: Array | None = None) -> None:
        into.dense.append((self._key, values, self._dtype))
        if self._mask_key is not None:
            mask = np.broadcast_to(True, values.shape) if valid is None else valid
            into.dense.append((self._mask_key, mask, _BOOL))


class Tensor(Numeric):
    """The output for one leaf's numbers: a tensor, padded if the lists are ragged."""

    def __init__(self, leaf: Leaf, options: Options) -> None:
        self._leaf = leaf = limited(leaf, options.max_lengths.get(leaf.key), options.max_length)
        levels = leaf.levels
        self.ragged = any(level.shape is None for level in levels)
        gaps = self.ragged or leaf.nulls
        dtype, fill = defaults(leaf, gaps, options)
        super().__init__(leaf.path, dtype, gaps, options, fill)
        # Innermost levels that are always full are just the shape of each value.
        inner: tuple[int, ...] = ()
        while levels and levels[-1].shape is not None and not leaf.nulls:
            inner = (*(levels.pop().shape or ()), *inner)
        self._padding = Padding(
            levels=levels,
            inner=inner,
            dtype=self._dtype,
            fill=self._pad_fill if self.ragged else self._null_fill,
            masked=self._mask_key is not None,
            left=options.pad_left,
            multiple=options.multiple,
        )

    def decode(self, batch: pa.RecordBatch, into: Decoded) -> None:
        lengths, values, valid = self._leaf.numbers(batch)
        values = self._filled(values, valid)
        padding, depth = self._padding, len(self._padding.levels)
        if padding.inner:
            values = values.reshape(len(lengths[depth]), *padding.inner)
        if not depth:
            self._emit(into, values, valid)
            return
        lists = Lists(lengths[:depth], values, valid)
        if self.ragged:
            into.ragged.append((self._keys, padding, lists))
        else:
            self._emit(into, *padding([lists], Allocator(np.asarray)))


class Stack(Numeric):
    """The output for `stack`: several columns of single numbers, side by side in one tensor."""

    def __init__(self, name: str, members: Sequence[Leaf], options: Options) -> None:
        for leaf in members:
            if leaf.dtype is None or leaf.levels:
                remedy = (
                    "Leave it out." if leaf.levels else "The dataset setting `encode` codes text."
                )
                raise OptionError(
                    f"stack[{name!r}] takes single numbers, which {leaf.key!r} is not. " + remedy
                )
        dtype = dtypes.promote([np.dtype(leaf.dtype) for leaf in members])
        super().__init__((name,), dtype, any(leaf.nulls for leaf in members), options)
        self._members = members

    def decode(self, batch: pa.RecordBatch, into: Decoded) -> None:
        stacked = np.empty((len(self._members), len(batch)), self._dtype)
        flags = np.ones(stacked.shape, np.bool_)
        for index, leaf in enumerate(self._members):
            _, values, valid = leaf.numbers(batch)
            stacked[index] = self._checked(values, leaf.key)
            if valid is not None:
                stacked[index, ~valid] = self._null_fill
                flags[index] = valid
        self._emit(into, stacked.T, flags.T)


def limited(leaf: Leaf, own: int | None, ragged: int | None) -> Leaf:
    """Applies `max_length` to a leaf: `own` to the first level, `ragged` to other ragged ones."""
    if own and (not leaf.levels or len(leaf.levels[0].shape or ()) > 1):
        raise OptionError(f"max_length names {leaf.key!r}, which is not a list. Leave it out.")
    steps = []
    for step in leaf.steps:
        if isinstance(step, Level):
            if own:
                step = Level(step.shape and (min(step.shape[0], own),), own)
                own = None
            elif step.shape is None:
                step = Level(None, ragged)
        steps.append(step)
    return dataclasses.replace(leaf, steps=tuple(steps))
