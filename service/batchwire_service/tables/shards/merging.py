"""The columns of a whole dataset, as one server would have found them in all of its files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_service.cache import layout
from batchwire_service.cache.rows import schema_in
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest import schemas
from batchwire_service.ingest.encode import Encoder
from batchwire_service.ingest.shards import digest
from batchwire_service.ingest.shards.manifest import Manifest, digest_of


class _Seen(NamedTuple):
    """One node of a column, in one shard that has it."""

    kind: pa.DataType
    stats: ColumnStats
    lengths: list[Any]


def merged_schema(manifests: Sequence[Manifest], settings: DatasetSettings) -> pa.Schema:
    """With the stats of all shards. Raises for columns that cannot be merged."""
    files = {text: file for each in manifests for text, file in each.file_schemas.items()}
    read = schemas.unify([(schema_in(text), file) for text, file in files.items()])
    declared = _with_one_vocabulary([schema_in(each.declared) for each in manifests], manifests)
    own_read = [schema_in(each.read) for each in manifests]
    # Types that are merged twice may come out wider than if all files are merged at once.
    as_read = {field.name: field for field in read}
    for schema, own in zip(declared, own_read, strict=True):
        for name in (field.name for field in schema if field.name in own.names):
            if not schema.field(name).equals(own.field(name), check_metadata=True):
                as_read.pop(name, None)
    named = [(schema, f"shard {i}/{len(declared)}") for i, schema in enumerate(declared)]
    fields = [as_read.get(field.name, field) for field in schemas.unify(named)]
    fields.sort(key=_places(fields, read, declared[0], settings))
    known = [_columns(each) for each in manifests]
    return pa.schema(
        _stats(field.type, [each.get(field.name) for each in known], stats_of(field)).attach(field)
        for field in fields
    )


def content_of(manifests: Sequence[Manifest], schema: pa.Schema) -> str:
    """The content's part of the fingerprint, which **may never change** for the same rows."""
    columns = {field.name: [_outline(field.type), stats_of(field).classes] for field in schema}
    return digest_of(["shards", digest.joined(each.digest for each in manifests), columns])


def _with_one_vocabulary(
    declared: list[pa.Schema], manifests: Sequence[Manifest]
) -> list[pa.Schema]:
    for name in {name for each in manifests for name in each.learned}:
        pairs = zip(declared, manifests, strict=True)
        own = [stats_of(schema.field(name)).classes for schema, m in pairs if name in m.learned]
        values = pa.array([value for classes in own for value in classes or ()])
        encoder = Encoder(pa.field(name, values.type if len(values) else pa.string()), None)
        encoder.learn(values)
        hint = ColumnStats(classes=encoder.classes)
        declared = [
            schema.set(schema.get_field_index(name), hint.attach(schema.field(name)))
            if name in each.learned
            else schema
            for schema, each in zip(declared, manifests, strict=True)
        ]
    return declared


def _places(
    fields: Sequence[pa.Field], read: pa.Schema, first: pa.Schema, settings: DatasetSettings
) -> Any:
    """Columns stand as in `columns` or else in the files, and tokens where their text did."""
    order = first.names if settings.columns else read.names
    places, kept = {name: at for at, name in enumerate(order)}, {field.name for field in fields}
    sources = [settings.tokenize.column] if settings.tokenize else []
    sources += [group[0] for group in settings.tokenize.chat_sources] if settings.tokenize else []
    replaced = next((places[name] for name in sources if name in places.keys() - kept), len(order))
    return lambda field: places.get(field.name, replaced)


def _columns(manifest: Manifest) -> dict[str, _Seen]:
    fields = zip(schema_in(manifest.stats), manifest.lengths, strict=True)
    return {field.name: _Seen(field.type, stats_of(field), lengths) for field, lengths in fields}


def _stats(kind: pa.DataType, seen: Sequence[_Seen | None], hint: ColumnStats) -> ColumnStats:
    """None stands for a shard in which this node has nothing but nulls."""
    kind, children = nesting.plain_type(kind), []
    nulls = any(each is None or each.stats.nulls for each in seen)
    # A node of the null type that has no nulls has no values at all.
    typed = [each for each in seen if each and layout.family(each.kind) != "null"]
    has_gaps = any(each is None or each.stats.nulls for each in seen if each not in typed)
    is_struct, size = pa.types.is_struct(kind), getattr(kind, "list_size", None)
    for index in range(kind.num_fields):
        below = [_member(each, kind.field(index).name if is_struct else 0) for each in typed]
        below += [None] * (has_gaps and (is_struct or bool(size)))
        inner = replace(hint, classes=None, fill=None)
        children.append(_stats(kind.field(index).type, below, inner))
    lengths = {length for each in typed for length in each.lengths[0]} if size is None else {size}
    return ColumnStats(
        nulls=nulls,
        length=lengths.pop() if len(lengths) == 1 else None,
        children=tuple(children),
        bfloat16=hint.bfloat16 and not children,
        classes=hint.classes,
        int64=hint.int64 and not children,
        fill=hint.fill,
    )


def _member(parent: _Seen, key: str | int) -> _Seen | None:
    kind = nesting.plain_type(parent.kind)
    if (index := kind.get_field_index(key) if isinstance(key, str) else key) < 0:
        return None
    return _Seen(kind.field(index).type, parent.stats.children[index], parent.lengths[1][index])


def _outline(kind: pa.DataType) -> object:
    """Leaves out what differs between writers, such as the width of offsets."""
    tensor = [getattr(kind, name, None) for name in ("shape", "permutation")]
    kind = nesting.plain_type(kind)
    members = [_outline(kind.field(index).type) for index in range(kind.num_fields)]
    family = layout.family(kind)
    return [str(kind) if family == "fixed" else family, tensor, members]


def refuse_other_tokens(own: pa.Schema, merged: pa.Schema, packed: Sequence[str]) -> None:
    """Packed rows are cut from the cache as it is, so they cannot be cast on the way."""
    for name in packed:
        if (ours := own.field(name).type) != (theirs := merged.field(name).type):
            raise DataError(
                f"The packed column {name!r} is {ours} in this shard's files, but needs {theirs} "
                "for another's. Give it one type with the dataset setting `types`."
            )
