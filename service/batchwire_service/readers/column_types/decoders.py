"""Converting the batches that pyarrow reads into those that are served."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers import huggingface
from batchwire_service.readers.base import Context
from batchwire_service.readers.column_types.rules import LEAVE_OUT, Rules
from batchwire_service.readers.column_types.stored import (
    Path,
    StoredSchema,
    TypeConversion,
    members,
)
from batchwire_service.storage.base import SourceFile


@dataclass(frozen=True)
class TypeDecoder:
    """Decodes the batches of the files that have one stored schema. `schema` is the result's."""

    schema: pa.Schema
    _conversions: Mapping[str, TypeConversion]
    _media: list[str]

    def __call__(self, batch: pa.RecordBatch, file: SourceFile) -> pa.RecordBatch:
        for index, name in enumerate(batch.schema.names if self._conversions else ()):
            if name in self._conversions:
                try:
                    array = self._conversions[name].convert(nesting.plain(batch.column(index)))
                except pa.ArrowInvalid as error:
                    raise DataError(
                        f"Column {name!r} in {file} cannot be served: {error}, or {LEAVE_OUT}."
                    ) from error
                batch = batch.set_column(index, name, array)
        return huggingface.unwrap(batch, self._media)


def decoders(
    files: Iterable[tuple[StoredSchema, SourceFile]], context: Context, units: dict[Path, str]
) -> dict[StoredSchema, TypeDecoder]:
    """A decoder for each schema. They are made together, since a column has one type in all.

    `units` has the INT96 columns that nanoseconds do not hold. A decoder that finds another adds
    it, and raises `SchemaRevisedError`.
    """
    examples: dict[StoredSchema, SourceFile] = {}
    for schema, file in files:
        examples.setdefault(schema, file)
    nodes = {
        schema: [node for node in schema.nodes() if context.is_wanted(node.path[0])]
        for schema in examples
    }
    rules = Rules(context, units, [(n, examples[s]) for s, own in nodes.items() for n in own])
    made = {}
    for schema, file in examples.items():
        with file_errors(file):
            found = {n.path: one for n in nodes[schema] if (one := rules.conversion(n, file))}
            made[schema] = _decoder(schema.schema, found, context)
    return made


def _decoder(
    schema: pa.Schema, found: Mapping[Path, TypeConversion], context: Context
) -> TypeDecoder:
    fields, conversions, media = [], {}, huggingface.media_columns(schema, context.is_decoded)
    changed = {path[0] for path in found}
    for field in huggingface.with_features(schema, media):
        if field.name in changed and (whole := _within((field.name,), field.type, found)):
            field, conversions[field.name] = field.with_type(whole.type), whole
        fields.append(field)
    return TypeDecoder(pa.schema(fields), conversions, media)


def _within(
    path: Path, kind: pa.DataType, found: Mapping[Path, TypeConversion]
) -> TypeConversion | None:
    """The conversion of the field at `path`, built from those `found` at or below it, if any."""
    if path in found:
        return found[path]
    below = members(kind)
    inner = [_within((*path, step), member.type, found) for step, member in below]
    if not any(inner):
        return None
    each = [
        one or TypeConversion(member.type) for one, (_, member) in zip(inner, below, strict=True)
    ]
    fields = [member.with_type(one.type) for one, (_, member) in zip(each, below, strict=True)]
    plain = nesting.plain_type(kind)
    if pa.types.is_struct(plain):
        return TypeConversion(pa.struct(fields), partial(_struct, each))
    if pa.types.is_map(plain):
        kind = pa.map_(*fields[0].type)
    elif isinstance(kind, pa.FixedShapeTensorType):
        kind = pa.fixed_shape_tensor(fields[0].type, kind.shape, kind.dim_names, kind.permutation)
    elif pa.types.is_large_list(plain):
        kind = pa.large_list(fields[0])
    else:
        kind = pa.list_(fields[0], getattr(plain, "list_size", -1))
    return TypeConversion(kind, partial(_list, each[0]))


def _struct(each: list[TypeConversion], array: pa.Array) -> pa.Array:
    pairs = zip(each, array.flatten(), strict=True)
    arrays = [conversion.convert(nesting.plain(member)) for conversion, member in pairs]
    return pa.StructArray.from_arrays(arrays, array.type.names, mask=array.is_null())


def _list(conversion: TypeConversion, array: pa.Array) -> pa.Array:
    lengths, items = nesting.unnest(array)
    items = conversion.convert(nesting.plain(items))
    return pa.LargeListArray.from_arrays(nesting.offsets_of(lengths), items, mask=array.is_null())
