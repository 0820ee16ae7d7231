"""A file's stored schema, and finding the columns in it that have a special type."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_proto import nesting
from batchwire_service.readers.base import MAX_DEPTH

# A column's name, and then the name of each member on the way down. A list's items are "".
Path = tuple[str, ...]

INT96, INTERVAL, VARIANT = "parquet.int96", "parquet.interval", "arrow.parquet.variant"
_EXTENSION_NAME = b"ARROW:extension:name"


class Node(NamedTuple):
    """A column or a part of one, whose values mean more than their storage type says.

    Attributes:
        name: The name of its extension type, or of a Parquet type that Arrow does not keep.
        parameters: The extension type's metadata.
    """

    path: Path
    type: pa.DataType
    name: str
    parameters: bytes = b""

    @property
    def label(self) -> str:
        return ".".join(filter(None, self.path))


class TypeConversion(NamedTuple):
    """The type that a node is served as, and the function that converts its arrays."""

    type: pa.DataType
    convert: Callable[[pa.Array], pa.Array] = lambda array: array


@dataclass(frozen=True)
class StoredSchema:
    """The schema in a file. Two are equal if their files' columns are decoded alike."""

    schema: pa.Schema = field(compare=False)
    _identity: tuple[bytes, bytes | None]
    parquet_nodes: tuple[Node, ...] = ()

    @classmethod
    def of(cls, schema: pa.Schema, parquet: pq.ParquetSchema | None = None) -> Self:
        features = (schema.metadata or {}).get(b"huggingface")
        identity = schema.remove_metadata().serialize().to_pybytes(), features
        return cls(schema, identity, () if parquet is None else _parquet_nodes(schema, parquet))

    def nodes(self) -> list[Node]:
        # Most schemas have no extension type, and a wide one is slow to walk.
        if _EXTENSION_NAME not in self._identity[0]:
            return list(self.parquet_nodes)
        found = (_extension(path, member) for path, member in _walk(self.schema))
        return [*filter(None, found), *self.parquet_nodes]


def members(kind: pa.DataType) -> list[tuple[str, pa.Field]]:
    """The fields one level down, each with its step in a `Path`."""
    kind = nesting.plain_type(kind)
    if pa.types.is_map(kind):
        entry = [kind.key_field.with_name("key"), kind.item_field.with_name("value")]
        return [("", pa.field("entries", pa.struct(entry), nullable=False))]
    if nesting.is_list(kind):
        return [("", kind.value_field)]
    return [(member.name, member) for member in kind] if pa.types.is_struct(kind) else []


def _walk(schema: pa.Schema) -> Iterator[tuple[Path, pa.Field]]:
    """Every field of a schema with its path, depth first, which is Parquet's order of leaves."""

    def below(path: Path, parent: pa.Field) -> Iterator[tuple[Path, pa.Field]]:
        yield path, parent
        # Anything deeper is refused later. A map takes two steps.
        for step, member in members(parent.type) if len(path) <= 2 * MAX_DEPTH else ():
            yield from below((*path, step), member)

    for column in schema:
        yield from below((column.name,), column)


def _extension(path: Path, member: pa.Field) -> Node | None:
    """The node of a field with an extension type. Arrow leaves an unknown one in the metadata."""
    kind = member.type
    if isinstance(kind, pa.ExtensionType):
        return Node(path, kind, kind.extension_name, kind.__arrow_ext_serialize__())
    if isinstance(kind, pa.BaseExtensionType):
        # pyarrow shows the parameters of some of its own types in no other way.
        return Node(path, kind, kind.extension_name, str(kind).encode())
    metadata = member.metadata or {}
    if name := metadata.get(_EXTENSION_NAME):
        parameters = metadata.get(b"ARROW:extension:metadata", b"")
        return Node(path, kind, name.decode(errors="replace"), parameters)
    return None


def _parquet_nodes(schema: pa.Schema, parquet: pq.ParquetSchema) -> tuple[Node, ...]:
    # The text is quick to search, and is the only place that shows the type of a group.
    text = str(parquet)
    if not any(word in text for word in (" int96 ", "(Interval)", "(Variant")):
        return ()
    variants = set(re.findall(r"group field_id=\S+ (.*) \(Variant", text))
    nodes, leaves = [], map(parquet.column, range(len(parquet)))
    for path, member in _walk(schema):
        if below := dict(members(member.type)):
            if member.name in variants and "metadata" in below:
                nodes.append(Node(path, member.type, VARIANT))
        elif (leaf := next(leaves)).physical_type == "INT96":
            nodes.append(Node(path, member.type, INT96))
        elif leaf.converted_type == "INTERVAL":
            nodes.append(Node(path, member.type, INTERVAL))
    return tuple(nodes)
