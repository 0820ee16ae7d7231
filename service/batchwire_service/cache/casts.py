"""Casts that refuse to change a value."""

import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto import nesting


def exact(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts an array, and raises if any value would change, except by a float's rounding."""
    if pa.types.is_timestamp(array.type) and pa.types.is_time(kind):
        raise pa.ArrowInvalid(f"{kind} would drop the date")
    cast = array.cast(kind)
    if pa.types.is_floating(kind):
        changed = pc.is_inf(cast.cast(pa.float32()) if kind == pa.float16() else cast)
        if pc.any(changed).as_py():
            changed = pc.and_(changed, pc.is_finite(array.cast(pa.float64(), safe=False)))
    elif nesting.is_text(kind) and pa.types.is_temporal(array.type):
        changed = pc.starts_with(cast, "<value out of range")
    elif (pa.types.is_date(kind) or pa.types.is_boolean(kind)) and not nesting.is_text(array.type):
        changed = pc.not_equal(cast.cast(array.type), array)
    else:
        return cast
    if pc.any(changed).as_py():
        raise pa.ArrowInvalid(f"{_shown(array.filter(changed))} does not fit {kind}")
    return cast


def _shown(array: pa.Array) -> str:
    """The first value, for a message. It may be a date past Python's last year, 9999."""
    try:
        return str(array[0])
    except (OverflowError, ValueError):
        return f"the {array.type} {array[0].value}"
