"""Stand-ins for what pyarrow has gained since version 17, the oldest that the client runs on."""

import contextlib
import re
from typing import Any, Self

import pyarrow as pa

from batchwire_proto.errors import BatchwireError

_BOOL8 = "arrow.bool8"


def read_schema(serialized: bytes) -> pa.Schema:
    """Parses a server's schema, so that columns become the same tensors on any pyarrow."""
    if not hasattr(pa, "bool8") and _BOOL8.encode() in serialized:
        with contextlib.suppress(pa.ArrowKeyError):  # It is registered already.
            pa.register_extension_type(_Bool8())
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise _unreadable(str(error)) from error
    # pyarrow 18 reads these types, but cannot make arrays of them.
    if not hasattr(pa, "decimal32"):
        for field in schema:
            if re.search(r"\bdecimal(32|64)\(", str(field.type)):
                raise _unreadable(f"{field.name!r} is {field.type}")
    return schema


def is_bool8(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == _BOOL8


def concat_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    if hasattr(pa, "concat_batches"):
        return pa.concat_batches(batches)
    pieces = zip(*(batch.columns for batch in batches), strict=True)
    return pa.RecordBatch.from_arrays(list(map(pa.concat_arrays, pieces)), schema=batches[0].schema)


def _unreadable(reason: str) -> BatchwireError:
    return BatchwireError(
        f"pyarrow {pa.__version__} cannot read the type of a column ({reason}). "
        "Upgrade pyarrow in the trainer, or leave the column out with columns=."
    )


class _Bool8(pa.ExtensionType):  # type: ignore[misc]
    """Booleans of one byte each, which pyarrow 17 would take for int8."""

    def __init__(self) -> None:
        super().__init__(pa.int8(), _BOOL8)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> Self:
        return cls()
