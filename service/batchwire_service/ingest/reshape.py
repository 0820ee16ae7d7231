"""The `shape` setting: a flat list column becomes a tensor."""

import math

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.core.errors import DataError


def reshaped(field: pa.Field, shape: list[int]) -> pa.Field:
    """Only the type changes. The cache's writer checks each row's length against it."""
    kind = nesting.plain_type(field.type)
    if not nesting.is_list(kind) or kind.field(0).type.num_fields:
        raise DataError(f"`shape` takes a flat list, but column {field.name!r} is {kind}.")
    if len(shape) == 1:
        return field.with_type(pa.list_(kind.value_type, math.prod(shape)))
    return field.with_type(pa.fixed_shape_tensor(kind.value_type, shape))
