"""What is true of a column across its whole dataset.

The client picks keys, dtypes and ranks from these facts, never from the rows of one batch. They
travel as JSON in each top-level field's metadata, so they follow a column through `select` and
`slice` and are dropped with it when it is replaced.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import pyarrow as pa

from batchwire_proto import nesting

_KEY = b"batchwire"


@dataclass(frozen=True)
class Facts:
    """One node of a column's type.

    Attributes:
        nulls: Some value is null, or lies under a null struct or null fixed-size list.
        length: The length of every list that is not null, if they all have one.
        children: The facts of a list's items, a map's entries or a struct's fields.
        bfloat16: The uint16 values are the bits of bfloat16 numbers.
        classes: The int64 values are indices into this vocabulary.
        int64: The integers travel in a narrower type, and are delivered as int64.
    """

    nulls: bool = False
    length: int | None = None
    children: tuple["Facts", ...] = ()
    bfloat16: bool = False
    classes: tuple[Any, ...] | None = None
    int64: bool = False

    @classmethod
    def of(cls, field: pa.Field) -> Self | None:
        encoded = (field.metadata or {}).get(_KEY)
        return None if encoded is None else cls._from_json(json.loads(encoded))

    @classmethod
    def _from_json(cls, node: dict[str, Any]) -> Self:
        classes = node.get("classes")
        return cls(
            nulls=node.get("nulls", False),
            length=node.get("length"),
            children=tuple(map(cls._from_json, node.get("children", ()))),
            bfloat16=node.get("bfloat16", False),
            classes=None if classes is None else tuple(classes),
            int64=node.get("int64", False),
        )

    def attach(self, field: pa.Field) -> pa.Field:
        return field.with_metadata({_KEY: json.dumps(asdict(self), separators=(",", ":"))})


def classes(schema: pa.Schema) -> dict[str, list[Any]]:
    """The vocabulary of each coded column."""
    found = ((field.name, Facts.of(field)) for field in schema)
    return {
        name: list(facts.classes) for name, facts in found if facts and facts.classes is not None
    }


def observe(array: pa.Array) -> Facts:
    """The facts of a column that users' code made. Only a fixed-size list counts as dense."""
    array = nesting.plain(array)
    children = []
    if nesting.is_list(array.type):
        children = [nesting.unnest(array)[1]]
    elif pa.types.is_struct(array.type):
        children = array.flatten()
    length = getattr(array.type, "list_size", None)
    return Facts(array.null_count > 0, length, tuple(map(observe, children)))


def widened(schema: pa.Schema) -> pa.Schema:
    """The schema that users see, from the one on the wire."""

    def widen(kind: pa.DataType, facts: Facts) -> pa.DataType:
        if nesting.is_list(kind) and facts.children and facts.children[0].int64:
            return pa.list_(pa.int64(), getattr(kind, "list_size", -1))
        return kind

    return pa.schema(f.with_type(widen(f.type, Facts.of(f) or Facts())) for f in schema)
