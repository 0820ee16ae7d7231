"""What a column should become, worked out slowly from its Python values."""

import math

import numpy as np
import pyarrow as pa


def comparable(value):
    """Makes NaN equal to itself, and -0.0 unequal to 0.0."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, float | np.floating):
        return "nan" if math.isnan(value) else float(value).hex()
    return value


def with_integer_times(kind):
    if pa.types.is_temporal(kind):
        return pa.int64() if kind.bit_width == 64 else pa.int32()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(with_integer_times(field.type)) for field in kind])
    if pa.types.is_list(kind) and kind.value_type != with_integer_times(kind.value_type):
        return pa.list_(with_integer_times(kind.value_type))
    return kind


def python_values(column):
    """Python's datetime cannot hold every timestamp."""
    kind = with_integer_times(column.type)
    return (column if kind == column.type else column.cast(kind)).to_pylist()


def assert_same_rows(got, expected):
    assert got.column_names == expected.column_names
    for name in got.column_names:
        assert comparable(python_values(got[name])) == comparable(python_values(expected[name])), (
            name
        )


def assert_batch(batch, table):
    """Each tensor holds the table's values where its mask is true, and its fill elsewhere."""
    for field in table.schema:
        _check(batch, field.name, field.type, python_values(table[field.name]), 1)


def _within(values, depth, function):
    if values is None:
        return None
    return [_within(v, depth - 1, function) for v in values] if depth else function(values)


def _check(parent, key, kind, values, depth):
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_map(kind):
        for index, (name, member) in enumerate(
            [("keys", kind.key_type), ("values", kind.item_type)]
        ):
            inner = _within(values, depth + 1, lambda entry, index=index: entry[index])
            _check(parent[key], name, member, inner, depth + 1)
    elif pa.types.is_struct(kind):
        for field in kind:
            inner = _within(values, depth, lambda struct, name=field.name: struct[name])
            _check(parent[key], field.name, field.type, inner, depth)
    elif hasattr(kind, "value_type"):
        _check(parent, key, kind.value_type, values, depth + 1)
    elif isinstance(parent[key], list):
        assert parent[key] == values, key
    else:
        _check_tensor(parent[key], parent.get(f"{key}_mask"), values, depth)


def _check_tensor(tensor, mask, values, depth):
    is_array = isinstance(tensor, np.ndarray)
    array = tensor if is_array else tensor.numpy()
    assert array.flags.c_contiguous
    assert array.flags.owndata if is_array else tensor.untyped_storage().nbytes() == array.nbytes
    assert array.ndim == depth
    assert len(array) == len(values)
    real = np.zeros(array.shape, bool)

    def visit(value, index):
        if len(index) < depth:
            for position, item in enumerate(value or ()):
                visit(item, (*index, position))
        elif value is not None:
            real[index] = True
            expected = float(value) if array.dtype.kind == "f" else value
            assert comparable(array[index].item()) == comparable(expected)

    visit(values, ())
    assert real.all() if mask is None else mask.tolist() == real.tolist()
    assert ((array[~real] == 0) | (array[~real] != array[~real])).all()
