"""One schema for all of a dataset's files, whichever comes first."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_service.core.errors import DataError

# A field and the file that it was seen in.
_Seen = tuple[pa.Field, str]

_TENSOR_LAYOUT = ("shape", "permutation")


def unify(schemas: Sequence[tuple[pa.Schema, str]]) -> pa.Schema:
    """The schema that holds every file's values. What a file lacks is null in its rows."""
    return pa.schema(_members([(list(schema), file) for schema, file in schemas], ""))


def _members(groups: Sequence[tuple[list[pa.Field], str]], prefix: str) -> list[pa.Field]:
    seen: dict[str, list[_Seen]] = {}
    orders = []
    for fields, file in groups:
        orders.append([field.name for field in fields])
        for name, count in Counter(orders[-1]).items():
            if count > 1:
                raise DataError(f"{file} has {count} columns named {prefix + name!r}. Rename them.")
        for field in fields:
            seen.setdefault(field.name, []).append((field, file))
    leading = min(orders, key=lambda names: (-len(names), names))
    merged = []
    for name in [*leading, *sorted(seen.keys() - set(leading))]:
        field = _merge(seen[name], prefix + name)
        merged.append(field if len(seen[name]) == len(groups) else field.with_nullable(True))
    return merged


def _merge(seen: Sequence[_Seen], path: str) -> pa.Field:
    name = min(field.name for field, _ in seen)
    nullable = any(field.nullable for field, _ in seen)
    kinds: dict[pa.DataType, str] = {}
    for field, file in seen:
        kinds.setdefault(nesting.plain_type(field.type), file)
    if len(kinds) > 1:
        kinds.pop(pa.null(), None)
    kind = _common(kinds, path)
    return pa.field(name, _with_extension(kind, seen, path), nullable, _hint(seen, path))


def _hint(seen: Sequence[_Seen], path: str) -> dict[bytes, bytes] | None:
    """A column's class names or kind of float, as metadata. Raises if the files disagree."""
    first, *others = [s for s in seen if not pa.types.is_null(s[0].type)] or seen
    for other in others:
        if ColumnStats.of(other[0]) != ColumnStats.of(first[0]):
            raise DataError(
                f"Column {path!r} has other class names, or another kind of float, in {first[1]} "
                f"than in {other[1]}. Save both alike."
            )
    return first[0].metadata if ColumnStats.of(first[0]) else None


def _with_extension(kind: pa.DataType, seen: Sequence[_Seen], path: str) -> pa.DataType:
    """Gives a merged type back its extension type, if that is one of Arrow's own."""
    kept = [
        (field.type, file)
        for field, file in seen
        if getattr(field.type, "extension_name", "").startswith("arrow.")
    ]
    # These two change what their values mean, so every file must have them.
    if kept and isinstance(kept[0][0], pa.FixedShapeTensorType | pa.Bool8Type):
        for field, file in seen:
            if field.type not in (kept[0][0], pa.null()):
                raise _conflict(path, kept[0], (field.type, file))
    return kept[0][0] if len(dict(kept)) == 1 and kept[0][0].storage_type == kind else kind


def _common(kinds: dict[pa.DataType, str], path: str) -> pa.DataType:
    first, *others = kinds.items()
    for other in others:
        if _family(other[0]) != _family(first[0]):
            raise _conflict(path, first, other)
    family = _family(first[0])
    if family == "union":
        raise DataError(
            f"Column {path!r} in {first[1]} is a union, which has no tensor form. "
            "Leave it out with the dataset setting `columns`."
        )
    if family == "struct":
        return pa.struct(_members([(list(kind), file) for kind, file in kinds.items()], f"{path}."))
    if family == "map":
        key = _merge([(kind.key_field, file) for kind, file in kinds.items()], f"{path}.keys")
        item = _merge([(kind.item_field, file) for kind, file in kinds.items()], f"{path}.values")
        return pa.map_(key.with_name("key"), item.with_name("value"))
    if family == "list":
        item = _merge([(kind.value_field, file) for kind, file in kinds.items()], path)
        sizes = {getattr(kind, "list_size", -1) for kind in kinds}
        if any(isinstance(kind, pa.LargeListType | pa.LargeListViewType) for kind in kinds):
            return pa.large_list(item)
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if family in ("text", "bytes"):
        if len(kinds) == 1 and first[0] not in (pa.string_view(), pa.binary_view()):
            return first[0]
        return pa.large_string() if family == "text" else pa.large_binary()
    return _promote(kinds, path) if others else first[0]


def _promote(kinds: dict[pa.DataType, str], path: str) -> pa.DataType:
    # Promotion is not associative, so it goes in an order that the files cannot change.
    first, *others = sorted(kinds.items(), key=lambda seen: str(seen[0]))
    kind = first[0]
    for other in others:
        pair = [pa.schema({"x": kind}), pa.schema({"x": other[0]})]
        try:
            kind = pa.unify_schemas(pair, promote_options="permissive").field(0).type
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            raise _conflict(path, first, other) from None
    return kind


def _family(kind: pa.DataType) -> str:
    """Names the family of a type. Only types of one family can share a column."""
    for family, belongs in (
        ("number", lambda k: pa.types.is_integer(k) or pa.types.is_floating(k)),
        ("text", nesting.is_text),
        ("bytes", lambda k: nesting.is_bytes(k) or pa.types.is_fixed_size_binary(k)),
        ("map", pa.types.is_map),
        ("list", nesting.is_list),
        ("struct", pa.types.is_struct),
        ("union", pa.types.is_union),
        ("decimal", pa.types.is_decimal),
        ("temporal", pa.types.is_temporal),
    ):
        if belongs(kind):
            return family
    return str(kind)


def _conflict(path: str, a: tuple[pa.DataType, str], b: tuple[pa.DataType, str]) -> DataError:
    remedy = "Give it one type with the dataset setting `types`"
    layouts = [[getattr(kind, key, None) for key in _TENSOR_LAYOUT] for kind, _ in (a, b)]
    if layouts[0] != layouts[1]:
        remedy = "Serve it flat by giving it [] in the dataset setting `shape`"
    return DataError(
        f"Column {path!r} is {a[0]} in {a[1]} but {b[0]} in {b[1]}. "
        f"{remedy}, or leave it out with `columns`."
    )
