"""What the `datasets` library says of a file's columns, in its schema's metadata.

Its array features need nothing here: they are stored as nested lists of one length.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats

_MEDIA = ("Image", "Audio", "Video", "Pdf")


def with_features(schema: pa.Schema, media: Collection[str]) -> pa.Schema:
    """The schema to serve: class labels get their names, and the `media` columns become bytes."""
    features = _features(schema)
    fields = []
    for field in schema:
        feature = _innermost(features.get(field.name))
        field = field.remove_metadata()
        if field.name in media:
            field = field.with_type(_unwrapped_type(field.type))
        elif feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
            field = ColumnStats(classes=tuple(feature["names"])).attach(field)
        fields.append(field)
    return pa.schema(fields)


def media_columns(schema: pa.Schema, is_decoded: Callable[[str], bool]) -> list[str]:
    """The columns that hold files as structs of bytes and a path.

    The metadata names them. Other writers drop it, so such a struct also counts if it is decoded.
    """
    declared = [n for n, f in _features(schema).items() if _innermost(f).get("_type") in _MEDIA]
    structs = (field for field in schema if pa.types.is_struct(field.type))
    return declared + [f.name for f in structs if "bytes" in f.type.names and is_decoded(f.name)]


def unwrap(batch: pa.RecordBatch, media: Collection[str]) -> pa.RecordBatch:
    """Replaces the structs in the `media` columns with their bytes."""
    for index, name in enumerate(batch.schema.names):
        if name in media:
            batch = batch.set_column(index, name, _unwrapped(batch.column(index), name))
    return batch


def _features(schema: pa.Schema) -> dict[str, Any]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return features if isinstance(features, dict) else {}


def _innermost(feature: Any) -> dict[str, Any]:
    """The feature inside any lists."""
    if isinstance(feature, list) and feature:
        return _innermost(feature[0])
    if not isinstance(feature, dict):
        return {}
    is_list = feature.get("_type") in ("Sequence", "List", "LargeList")
    return _innermost(feature.get("feature")) if is_list else feature


def _unwrapped_type(kind: pa.DataType) -> pa.DataType:
    if nesting.is_list(kind):
        return pa.list_(_unwrapped_type(kind.value_type))
    return kind.field("bytes").type if pa.types.is_struct(kind) else kind


def _unwrapped(array: pa.Array, name: str) -> pa.Array:
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        return pa.LargeListArray.from_arrays(
            nesting.offsets_of(lengths), _unwrapped(items, name), mask=array.is_null()
        )
    if not pa.types.is_struct(array.type):
        return array
    members = dict(zip(array.type.names, array.flatten(), strict=True))
    if members["bytes"].null_count > array.null_count and "path" in members:
        paths = members["path"].filter(members["bytes"].is_null()).drop_null()
        if len(paths):
            raise pa.ArrowInvalid(
                f"column {name!r} holds the path {paths[0].as_py()!r} and not its bytes, "
                "which `save_to_disk` would embed"
            )
    return members["bytes"]
