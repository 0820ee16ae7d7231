"""The text that a notebook shows for a `Dataset` or a `Mixture`."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchwire._convert.leaves import Leaf, leaves
from batchwire._core.checks import shortened
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import filters, nesting
from batchwire_proto.casts import is_bfloat16
from batchwire_proto.column_stats import stats_of

_MAX_LINES = 40


def summary(heading: str, details: Sequence[str], schema: pa.Schema) -> str:
    """The heading, the details, and a line for each key of a row."""
    keys = list(_keys(schema))
    width = max((len(key) for key, _ in keys[:_MAX_LINES]), default=0)
    columns = [f"  {key:{width}}  {kind}" for key, kind in keys]
    lines = [*_abridged(details), "columns:", *_abridged(columns)]
    return "\n  ".join([heading, *lines])


def options(selection: pb.Selection) -> list[str]:
    """A selection's options other than its columns, each as `name=value`."""
    given: dict[str, object] = {}
    if selection.filters:
        groups = filters.decode(selection.filters)
        given["filters"] = groups[0] if len(groups) == 1 else groups
    if selection.HasField("split"):
        given["split"] = selection.split.start, selection.split.stop
        given["split_by"] = selection.split_by
    given |= {name: getattr(selection, name) for name in ("weights", "balance", "augment")}
    return [f"{name}={value!r}" for name, value in given.items() if value]


def _keys(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    for index, field in enumerate(schema):
        stats = stats_of(field)
        for leaf in leaves(field, index, stats):
            sizes = [str(size) for level in leaf.levels for size in level.shape or "?"]
            words = [_dtype(field, leaf) + (f"[{', '.join(sizes)}]" if sizes else "")]
            if stats.classes is not None:
                words.append(f"{len(stats.classes):,} classes")
            yield leaf.key, ", ".join(words + ["with nulls"] * leaf.nulls)


def _dtype(field: pa.Field, leaf: Leaf) -> str:
    """The name of a leaf's dtype, or for Python objects that of their Arrow type."""
    if leaf.dtype is not None:
        name = "bfloat16" if is_bfloat16(leaf.dtype) else str(leaf.dtype)
        return "int64" if leaf.int64 else name
    kind = nesting.plain_type(field.type)
    for step in leaf.steps:
        kind = nesting.plain_type(kind.field(step if isinstance(step, int) else 0).type)
    return "str" if nesting.is_text(kind) else "bytes" if nesting.is_bytes(kind) else str(kind)


def _abridged(lines: Sequence[str]) -> list[str]:
    kept = list(map(shortened, lines[:_MAX_LINES]))
    return kept + [f"  ... and {len(lines) - len(kept):,} more"] * (len(lines) > len(kept))
