"""The columns of a whole dataset, as one server would have found them in all of its files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.tokens import LABELS, TOKENS
from batchwire_service.cache import layout
from batchwire_service.cache.rows import schema_in
from batchwire_service.cache.writer import Observed
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest import schemas, series
from batchwire_service.ingest.encode import VocabularyEncoder
from batchwire_service.ingest.prepare import all_malformed
from batchwire_service.ingest.shards import digest
from batchwire_service.ingest.shards.manifest import Manifest, digest_of
from batchwire_service.readers import evidence


class _ShardNode(NamedTuple):
    """One node of a column, in one shard."""

    kind: pa.DataType
    observed: Observed


def merged_schema(manifests: Sequence[Manifest], settings: DatasetSettings) -> pa.Schema:
    """The whole dataset's schema and stats. Raises for columns that cannot be merged."""
    if any(each.skipped for each in manifests) and not any(each.rows for each in manifests):
        raise all_malformed(settings)
    evidence.check(noted := [each.evidence for each in manifests])
    heard = {f"shard {i}/{len(noted)}": manifests[i] for i in evidence.with_a_say(noted)}
    series.check([member for each in heard.values() for member in each.members], settings.path)
    files = {text: file for each in heard.values() for text, file in each.file_schemas.items()}
    read = schemas.unify([(schema_in(text), file) for text, file in files.items()])
    fields = sorted(_fields(heard, read), key=_places(read, settings))
    encoded = {name for each in heard.values() for name in each.encoded}
    known = list(map(_columns, heard.values()))

    def with_stats(field: pa.Field) -> pa.Field:
        stats = _stats(field.type, [column(field.name) for column in known], stats_of(field))
        return (replace(stats, nulls=False) if field.name in encoded else stats).attach(field)

    return pa.schema(map(with_stats, fields))


def content_of(manifests: Sequence[Manifest], schema: pa.Schema) -> str:
    """The content's part of the fingerprint, which **may never change** for the same rows."""
    columns = {f.name: [_outline(f.type), _meaning(stats_of(f))] for f in schema}
    return digest_of(["shards", digest.joined(each.digest for each in manifests), columns])


def _meaning(stats: ColumnStats) -> object:
    return [stats.classes, stats.bfloat16, list(map(_meaning, stats.children))]


def _fields(shards: Mapping[str, Manifest], read: pa.Schema) -> list[pa.Field]:
    """The merged fields. A column that no setting changes is as `read` has it.

    Merging the shards' own types again might give a wider one than merging all files at once.
    """
    declared = {shard: schema_in(each.declared) for shard, each in shards.items()}
    changed = set[str]()
    for shard, each in shards.items():
        own = {field.name: field for field in schema_in(each.read)}
        changed |= {
            field.name
            for field in declared[shard]
            if field.name not in own or not field.equals(own[field.name], check_metadata=True)
        }
    learned = {name for each in shards.values() for name in each.learned}
    final = {field.name: field for field in read if field.name not in changed}
    final |= {name: _with_one_vocabulary(read.field(name), declared.values()) for name in learned}
    named = [
        (pa.schema(field for field in schema if field.name not in final), shard)
        for shard, schema in declared.items()
    ]
    kept = {name for schema in declared.values() for name in schema.names}
    return [*(field for name, field in final.items() if name in kept), *schemas.unify(named)]


def _with_one_vocabulary(read: pa.Field, declared: Iterable[pa.Schema]) -> pa.Field:
    own = (stats_of(each.field(read.name)).classes for each in declared if read.name in each.names)
    encoder, values = (
        VocabularyEncoder(read, None),
        [value for classes in own for value in classes or ()],
    )
    encoder.learn(pa.array(values, nesting.plain_type(read.type)))
    return ColumnStats(classes=encoder.classes).attach(read.with_type(pa.int64()))


def _places(read: pa.Schema, settings: DatasetSettings) -> Callable[[pa.Field], tuple[int, str]]:
    """A sort key for columns: as in `columns` or the files, with tokens where their text was."""
    known, tokenize = set(read.names), settings.tokenize
    named = (n if n in known else settings.rename.get(n, n) for n in settings.columns or ())
    order = dict.fromkeys(named) or read.names
    places = {name: at for at, name in enumerate(order)}
    if tokenize:
        sources = tokenize.chat_sources if tokenize.chat else [(tokenize.column,)]
        text = next(group[0] for group in sources if known.issuperset(group))
        places |= dict.fromkeys([TOKENS, LABELS] if tokenize.chat else [TOKENS], places[text])
    return lambda field: (places[field.name], field.name)


def _columns(manifest: Manifest) -> Callable[[str], _ShardNode]:
    fields = zip(schema_in(manifest.stats), manifest.observed, strict=True)
    own = {field.name: _ShardNode(field.type, observed) for field, observed in fields}
    has_rows = any(each.has_values or each.has_nulls for each in manifest.observed)
    return lambda name: own.get(name) or _lacking(has_rows)


def _lacking(has_rows: bool) -> _ShardNode:
    return _ShardNode(pa.null(), Observed(False, has_rows, [], []))


def _stats(
    kind: pa.DataType, seen: Sequence[_ShardNode], hint: ColumnStats, under_nulls: bool = False
) -> ColumnStats:
    kind, children = nesting.plain_type(kind), []
    nulls = under_nulls or any(each.observed.has_nulls for each in seen)
    is_struct, size = pa.types.is_struct(kind), getattr(kind, "list_size", None)
    typed = [each for each in seen if not pa.types.is_null(each.kind)]
    for index in range(kind.num_fields):
        below = [_member(each, kind.field(index).name if is_struct else 0) for each in typed]
        inner, inherits = replace(hint, classes=None, fill=None), is_struct or bool(size)
        children.append(_stats(kind.field(index).type, below, inner, nulls and inherits))
    lengths = {n for each in typed for n in each.observed.lengths} if size is None else {size}
    return ColumnStats(
        nulls=nulls,
        length=lengths.pop() if len(lengths) == 1 else None,
        children=tuple(children),
        bfloat16=hint.bfloat16 and not children,
        classes=hint.classes,
        int64=hint.int64 and not children,
        fill=hint.fill,
    )


def _member(parent: _ShardNode, key: str | int) -> _ShardNode:
    kind = nesting.plain_type(parent.kind)
    if (index := kind.get_field_index(key) if isinstance(key, str) else key) < 0:
        return _lacking(parent.observed.has_values)
    return _ShardNode(kind.field(index).type, parent.observed.children[index])


def _outline(kind: pa.DataType) -> object:
    """Describes a type without what differs between writers, such as the width of offsets."""
    tensor = [getattr(kind, name, None) for name in ("shape", "permutation")]
    kind = nesting.plain_type(kind)
    members = [_outline(kind.field(index).type) for index in range(kind.num_fields)]
    family = layout.family(kind)
    return [str(kind) if family == "fixed" else family, tensor, members]


def refuse_other_tokens(own: pa.Schema, merged: pa.Schema, packed: Sequence[str]) -> None:
    """Raises if a packed column needs a cast, since packed rows are cut from the cache as is."""
    for name in packed:
        if (ours := own.field(name).type) != (theirs := merged.field(name).type):
            raise DataError(
                f"The packed column {name!r} is {ours} in this shard's files, but needs {theirs} "
                "for another's. Give it one type with the dataset setting `types`."
            )
