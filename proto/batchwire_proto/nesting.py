"""Taking Arrow arrays apart, one level at a time, whatever their offset or encoding."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.MapType,
)


def is_list(kind: pa.DataType) -> bool:
    """Whether `kind` is any sort of list. A map is a list of entries."""
    return isinstance(kind, _LISTS)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type of `plain(array)`."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return plain_type(kind.value_type)
    return kind


@functools.cache
def dtype_of(kind: pa.DataType) -> np.dtype[Any]:
    """The NumPy dtype of numbers or booleans. An older pyarrow's own method needs pandas."""
    dtype: np.dtype[Any] = pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype
    return dtype


def plain(array: pa.Array) -> pa.Array:
    """Unwraps an extension, dictionary or run-end encoded array. Any other is given back as is."""
    if isinstance(array, pa.ExtensionArray):
        return plain(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return plain(take(array.dictionary, array.indices))
    if isinstance(array, pa.RunEndEncodedArray):
        return plain(pc.run_end_decode(array))
    return array


def validity(array: pa.Array) -> NDArray[np.bool_] | None:
    """A mask that is True where a value is not null, or None if the array has no nulls."""
    if not array.null_count:
        return None
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.bool_)
    return _bits(array, array.buffers()[0])


def values(array: pa.Array, dtype: np.dtype[Any]) -> Array:
    """A read-only view of fixed-width values as `dtype`. Null slots hold anything."""
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b" and pa.types.is_boolean(array.type):
        return _bits(array, array.buffers()[1])
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def unnest(array: pa.Array) -> tuple[Indices, pa.Array]:
    """The length of each list (0 for a null one), and the items of all of them, end to end."""
    if isinstance(array, pa.ListArray | pa.LargeListArray) and len(array):
        offsets = array.offsets
        bounds = values(offsets, np.dtype(f"i{offsets.type.byte_width}"))
        lengths = np.subtract(bounds[1:], bounds[:-1], dtype=np.int64)
        items = array.values.slice(bounds[0], bounds[-1] - bounds[0])
        valid = validity(array)
        if valid is not None and lengths[~valid].any():
            return lengths * valid, take(items, np.flatnonzero(np.repeat(valid, lengths)))
        return lengths, items
    if isinstance(array, pa.FixedSizeListArray) and not array.null_count:
        size = array.type.list_size
        return np.full(len(array), size), array.values.slice(array.offset * size, len(array) * size)
    if not len(array):
        return np.empty(0, np.int64), pa.nulls(0, array.type.field(0).type)
    return pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64), array.flatten()


def take(array: pa.Array, indices: Array | pa.Array, *, compact: bool = True) -> pa.Array:
    """Takes the values at `indices`. Use this for any array that may be nested.

    pyarrow's own `take` returns wrong values for a slice of fixed-size lists nested three deep.
    Copying the slice first removes its offset, and `compact=False` says that it has none.
    """
    kind = array.type
    if (
        (pa.types.is_list(kind) or pa.types.is_large_list(kind))
        and isinstance(indices, np.ndarray)
        and not array.null_count
        and len(array)
    ):
        items = dense_rows(array.values)
        if items is not None:  # Arrow would copy these lists item by item.
            width = np.int32 if pa.types.is_list(kind) else np.int64
            bounds = values(array.offsets, np.dtype(width)).astype(np.int64)
            starts, lengths = bounds[indices], bounds[indices + 1] - bounds[indices]
            size = items.itemsize
            data = join_spans(pa.py_buffer(items.view(np.uint8)), starts * size, lengths * size)
            offsets = pa.py_buffer(offsets_of(lengths, width))
            children = [from_dense(kind.value_type, int(lengths.sum()), data)]
            return pa.Array.from_buffers(kind, len(indices), [None, offsets], children=children)
    array = pa.concat_arrays([array]) if compact and kind.num_fields else array
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:  # It has no `take` for views, which polars writes.
        return array.cast(_without_views(kind)).take(indices).cast(kind)


def dense_rows(array: pa.Array) -> Array | None:
    """Views each row as one opaque item. None unless all are non-null numbers of one shape."""
    rows, count, array = len(array), 1, getattr(array, "storage", array)
    while isinstance(array, pa.FixedSizeListArray) and not array.null_count:
        size = array.type.list_size
        count, array = count * size, array.values.slice(array.offset * size, len(array) * size)
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if not is_number or array.null_count or not rows * count:
        return None
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"V{count * width}", rows, array.offset * width)


def from_dense(kind: pa.DataType, rows: int, data: pa.Buffer) -> pa.Array:
    """Builds an array from its rows' bytes: the reverse of `dense_rows`."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(from_dense(kind.storage_type, rows, data))
    if pa.types.is_fixed_size_list(kind):
        items = from_dense(kind.value_type, rows * kind.list_size, data)
        return pa.Array.from_buffers(kind, rows, [None], children=[items])
    return pa.Array.from_buffers(kind, rows, [None, data])


def join_spans(data: pa.Buffer, starts: Indices, sizes: Indices) -> pa.Buffer:
    """Concatenates ranges of the bytes of `data`, with one memory copy each.

    Arrow's `take` does that for binary values, so every second value of one is made a range. It
    reads no other, and uses the last offset only to guess the result's size.
    """
    offsets = np.zeros(2 * len(starts) + 2, np.int64)
    offsets[1:-1:2], offsets[2::2] = starts, starts + sizes
    buffers = [None, pa.py_buffer(offsets), data]
    spans = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    # Set only now, since it may lie past the data. A guess that falls short would cost a copy.
    offsets[-1] = int(sizes.sum()) * len(spans) // max(1, len(starts)) + len(spans)
    odd = from_dense(pa.int64(), len(starts), pa.py_buffer(np.arange(1, len(spans), 2)))
    return pc.call_function("array_take", [spans, odd]).buffers()[2]


def offsets_of(lengths: Array, dtype: type[np.integer[Any]] = np.int64) -> Array:
    offsets = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand(starts: Indices, lengths: Indices) -> Indices:
    """Every index of the runs that have these starts and lengths."""
    offsets = offsets_of(lengths)
    indices: Indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


def _without_views(kind: pa.DataType) -> pa.DataType:
    if is_text(kind) or is_bytes(kind):
        return pa.large_string() if is_text(kind) else pa.large_binary()
    fields = [kind.field(index) for index in range(kind.num_fields)]
    fields = [field.with_type(_without_views(field.type)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(fields[0], kind.list_size)
    return pa.large_list(fields[0]) if is_list(kind) else kind


def _bits(array: pa.Array, bitmap: pa.Buffer) -> NDArray[np.bool_]:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(bitmap, np.uint8, offset=first)
    bits = np.unpackbits(packed, count=skipped + len(array), bitorder="little")
    return bits[skipped:].view(np.bool_)
