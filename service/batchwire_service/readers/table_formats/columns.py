"""Converting the columns that a data file was written with to those that its table has now."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.readers.column_types import int96


@dataclass(frozen=True)
class DeclaredColumn:
    """A column of a table, or a member of one.

    Attributes:
        declared: Its name and type in the table's schema.
        key: Its key among a data file's constants.
        is_stored_as: Whether a field of a data file holds it.
        members: A struct's members, a list's item, or a map's key and value.
        default: Its value in the rows of files that lack it.
    """

    declared: pa.Field
    key: object
    is_stored_as: Callable[[pa.Field], bool]
    members: Sequence["DeclaredColumn"] = ()
    default: object = None

    @cached_property
    def field(self) -> pa.Field:
        """The field to serve: no library metadata, and the types that Parquet is read as."""
        kind, members = self.declared.type, [member.field for member in self.members]
        if pa.types.is_struct(kind):
            kind = pa.struct(members)
        elif pa.types.is_map(kind):
            kind = pa.map_(*members)
        elif members:
            kind = pa.list_(members[0].with_name("element"))
        elif nesting.is_text(kind):
            kind = pa.string()
        elif nesting.is_bytes(kind):
            kind = pa.binary()
        return pa.field(self.declared.name, kind, self.declared.nullable)

    def place(self, stored: Iterable[pa.Field]) -> int | None:
        """The index of the field of a data file that holds this column, if any does."""
        return next((i for i, field in enumerate(stored) if self.is_stored_as(field)), None)

    def filled(self, rows: int, constants: Mapping[object, object]) -> pa.Array:
        """The column for a file that lacks it: the partition's value, the default, or nulls."""
        value, kind = constants.get(self.key, self.default), self.field.type
        if value is None:
            return pa.nulls(rows, kind)
        return pa.repeat(pa.scalar(value, nesting.plain_type(kind)), rows).view(kind)

    def converted(self, array: pa.Array, constants: Mapping[object, object]) -> pa.Array:
        """Converts a data file's array to this column's type, member by member."""
        array, kind = nesting.plain(array), self.field.type
        if pa.types.is_timestamp(kind) and pa.types.is_fixed_size_binary(array.type):
            return _from_int96(array, self.field)
        if not self.members or pa.types.is_null(array.type):
            return array if array.type == kind else array.cast(kind)
        if pa.types.is_struct(kind):
            members = [
                member.filled(len(array), constants)
                if (place := member.place(array.type)) is None
                else member.converted(array.field(place), constants)
                for member in self.members
            ]
            return pa.StructArray.from_arrays(members, fields=list(kind), mask=array.is_null())
        if pa.types.is_map(kind):
            pairs = zip(self.members, array.values.flatten(), strict=True)
            values = pa.StructArray.from_arrays(
                [member.converted(stored, constants) for member, stored in pairs],
                fields=[kind.key_field, kind.item_field],
            )
        else:
            array = array.cast(pa.list_(array.type.value_field))
            values = self.members[0].converted(array.values, constants)
        own = array.buffers()[:2]
        return pa.Array.from_buffers(kind, len(array), own, offset=array.offset, children=[values])


def _from_int96(array: pa.Array, field: pa.Field) -> pa.Array:
    """Converts INT96 timestamps, which Spark writes whatever the table's unit is."""
    try:
        return int96.timestamps(array, field.type)
    except (int96.OutOfRangeError, int96.TooPreciseError) as time:
        raise pa.ArrowInvalid(f"{field.name!r} has {time}, which is no {field.type}") from None


def members_of(kind: pa.DataType) -> list[pa.Field]:
    """The fields one level below a type, in the order of `DeclaredColumn.members`."""
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(index) for index in range(kind.num_fields)]


def field_id(field: pa.Field) -> int | None:
    found = (field.metadata or {}).get(b"PARQUET:field_id")
    return None if found is None else int(found)
