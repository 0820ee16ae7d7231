"""Tensors that are stored flat, with their shape in the type or beside each: Ray's and Arrow's."""

import json
import math
import pickletools
import re
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Indices
from batchwire_service.readers.column_types.stored import Node, TypeConversion

_FIXED, _RAY_VARIABLE, _ARROW_VARIABLE = "fixed", "Ray's variable", "Arrow's variable"
_BY_NAME = {
    "ray.data.arrow_tensor": _FIXED,
    "ray.data.arrow_tensor_v2": _FIXED,
    "ray.data.arrow_variable_shaped_tensor": _RAY_VARIABLE,
    "arrow.variable_shape_tensor": _ARROW_VARIABLE,
}
# Early versions of Ray gave their types no name, and pickled the class with its arguments.
_BY_CLASS = {b"ArrowTensorType": _FIXED, b"ArrowVariableShapedTensorType": _RAY_VARIABLE}
_PICKLED_INTEGERS = {"BININT", "BININT1", "BININT2", "LONG1"}
_MAX_RANK = 32


def is_tensor(node: Node) -> bool:
    return _layout(node) is not None


def shape(node: Node) -> tuple[int | None, ...]:
    """A tensor's shape, with None for a size that varies. Raises ValueError if it is unreadable."""
    storage = nesting.plain_type(node.type)
    if _layout(node) == _FIXED:
        sizes = _integers(node.parameters)
        if not nesting.is_list(storage) or len(sizes) > _MAX_RANK or math.prod(sizes) >= 2**31:
            raise ValueError
        return tuple(sizes)
    if not pa.types.is_struct(storage) or sorted(storage.names) != ["data", "shape"]:
        raise ValueError
    if _layout(node) == _RAY_VARIABLE:
        (rank,) = _integers(node.parameters)
    else:
        rank = getattr(storage.field("shape").type, "list_size", 0)
    if not 0 < rank <= _MAX_RANK or not all(nesting.is_list(member.type) for member in storage):
        raise ValueError
    return (None,) * rank


def conversion(node: Node, uniform: bool) -> TypeConversion | None:
    """Converts to a tensor type if the shape is `uniform` across files, or else to nested lists."""
    sizes, storage = shape(node), nesting.plain_type(node.type)
    if _layout(node) != _FIXED:
        kind = _lists(storage.field("data").type.value_type, len(sizes))
        return TypeConversion(kind, partial(_from_variable, len(sizes), _axes(node, len(sizes))))
    if len(sizes) < 2:
        return None
    if uniform:
        return TypeConversion(pa.fixed_shape_tensor(storage.value_type, sizes))
    return TypeConversion(_lists(storage.value_type, len(sizes)), partial(_from_fixed, sizes))


def _layout(node: Node) -> str | None:
    if node.name == "arrow.py_extension_type":
        return next((kind for name, kind in _BY_CLASS.items() if name in node.parameters), None)
    return _BY_NAME.get(node.name)


def _integers(serialized: bytes) -> list[int]:
    """The sizes in the parameters of Ray's type: JSON, or a pickle that is scanned, not loaded."""
    if serialized.startswith(b"\x80"):
        operations = pickletools.genops(serialized)
        found = [value for code, value, _ in operations if code.name in _PICKLED_INTEGERS]
    else:
        parsed = json.loads(serialized)
        found = parsed if isinstance(parsed, list) else [parsed]
    sizes = [size for size in found if isinstance(size, int) and size >= 0]
    if not sizes or sizes != found:
        raise ValueError
    return sizes


def _axes(node: Node, rank: int) -> list[int]:
    """The stored axis of each dimension, from the type's JSON or from pyarrow's text for it."""
    found = re.findall(rb'permutation(?:"\s*:\s*|=)(\[[\d,\s]+\])', node.parameters)
    axes: list[int] = json.loads(found[-1]) if found else list(range(rank))
    if sorted(axes) != list(range(rank)):
        raise ValueError
    return axes


def _lists(kind: pa.DataType, rank: int) -> pa.DataType:
    return pa.large_list(_lists(kind, rank - 1)) if rank else kind


def _from_fixed(sizes: tuple[Any, ...], array: pa.Array) -> pa.Array:
    return _nested(array, np.tile(sizes, (len(array) - array.null_count, 1)), [*range(len(sizes))])


def _from_variable(rank: int, axes: list[int], array: pa.Array) -> pa.Array:
    members = dict(zip(array.type.names, array.flatten(), strict=True))
    ranks, sizes = nesting.unnest(nesting.take(members["shape"], _real_rows(members["data"])))
    if (ranks != rank).any() or sizes.null_count:
        raise pa.ArrowInvalid(f"a row's shape does not have {rank} sizes. Write it again")
    return _nested(members["data"], sizes.to_numpy().astype(np.int64).reshape(-1, rank), axes)


def _real_rows(array: pa.Array) -> Indices:
    valid = nesting.validity(array)
    return np.arange(len(array)) if valid is None else np.flatnonzero(valid)


def _nested(flat: pa.Array, shapes: Indices, axes: list[int]) -> pa.Array:
    """Turns flat lists into nested ones. `shapes` has the stored shape of each non-null row."""
    (lengths, items), rows = nesting.unnest(flat), _real_rows(flat)
    counts = shapes.cumprod(axis=1, dtype=np.float64)
    wrong = (counts[:, -1] != lengths[rows]) | (shapes < 0).any(axis=1)
    # A size of 0 would let the sizes before it ask for any number of empty lists.
    wrong |= counts.max(axis=1) > lengths[rows] + 2**16
    if wrong.any():
        found, declared = lengths[rows][wrong][0], shapes[wrong][0].tolist()
        raise pa.ArrowInvalid(
            f"a row has {found} values, but its shape is {declared}. Write it again"
        )
    if axes != sorted(axes) and len(items):
        stored = np.split(np.arange(len(items)), np.cumsum(lengths[rows])[:-1])
        order = [i.reshape(s).transpose(axes).ravel() for i, s in zip(stored, shapes, strict=True)]
        items = nesting.take(items, np.concatenate(order))
    shapes = shapes[:, axes]
    for axis in range(len(axes) - 1, 0, -1):
        inner = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        items = pa.LargeListArray.from_arrays(nesting.offsets_of(inner), items)
    outer = np.zeros(len(flat), np.int64)
    outer[rows] = shapes[:, 0]
    return pa.LargeListArray.from_arrays(nesting.offsets_of(outer), items, mask=flat.is_null())
