"""The one schema that holds the rows of all of a mixture's sources, or of all shards."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire._data.remote import DatasetSource
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, sample_rate, stats_of, with_sample_rate
from batchwire_proto.errors import OptionError
from batchwire_proto.tokens import LABELS, POSITIONS

SOURCE_ID = ColumnStats().attach(pa.field("source_id", pa.int64(), nullable=False))


def of_mixture(sources: Sequence[DatasetSource]) -> pa.Schema:
    first = sources[0]
    for other in sources[1:]:
        for name in sorted(set(first.routing.schema.names) ^ set(other.routing.schema.names)):
            has, lacks = (first, other) if name in first.routing.schema.names else (other, first)
            remedy = "Give the datasets the same columns= and row_ids=."
            if name == LABELS and POSITIONS in lacks.routing.schema.names:
                remedy = (
                    "Packed rows have labels with `pack.whole = true`. If you leave them out "
                    "with columns=, nothing says which tokens are not to be learned."
                )
            raise OptionError(f"Column {name!r} is in {has!r} but not in {lacks!r}. {remedy}")
    fields = []
    for name in first.routing.schema.names:
        seen = [source.routing.schema.field(name) for source in sources]
        kind, known, rate = seen[0].type, stats_of(seen[0]), _sample_rate(seen)
        for source, field in zip(sources[1:], seen[1:], strict=True):
            theirs = stats_of(field)
            joined = _join(kind, known, field.type, theirs)
            if joined is None:
                differs = (
                    "has other classes" if known.classes != theirs.classes else f"is {field.type}"
                )
                raise OptionError(
                    f"Column {name!r} is {seen[0].type} in {first!r}, but {differs} in {source!r}. "
                    "Make them agree with the dataset settings `types` and `encode`, or with "
                    "`row_schema` and one kind of container for rows that your code makes."
                )
            kind, known = joined
        fields.append(with_sample_rate(known.attach(pa.field(name, kind)), rate))
    if first.selection.row_ids:
        if SOURCE_ID.name in first.routing.schema.names:
            raise OptionError(
                "A mixture adds 'source_id', which is a column already. Leave it out."
            )
        fields.append(SOURCE_ID)
    return pa.schema(fields)


def of_shards(described: Sequence[pb.Description], schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Joins shards' schemas. Only stages' columns differ, as each learned them from its rows."""

    def refusal(other: pb.Description, difference: str) -> OptionError:
        ours, theirs = (f"{each.shard.index}/{each.shard.count}" for each in (described[0], other))
        return OptionError(
            f"The shards {ours} and {theirs} of {other.dataset!r} give {difference}. Declare what "
            "a `map` gives with `row_schema`, have a `transform` give the same types for any rows, "
            "and give images one size with `image.resize`."
        )

    joined = schemas[0]
    for other, schema in zip(described[1:], schemas[1:], strict=True):
        if schema.names != joined.names:
            raise refusal(other, f"other columns, {joined.names} and {schema.names}")
        for index, (ours, theirs) in enumerate(zip(joined, schema, strict=True)):
            if not ours.equals(theirs, check_metadata=True):
                both = _join(ours.type, stats_of(ours), theirs.type, stats_of(theirs))
                if both is None or sample_rate(ours) != sample_rate(theirs):
                    raise refusal(other, f"{ours.name!r} as {ours.type} and as {theirs.type}")
                field = both[1].attach(pa.field(ours.name, both[0]))
                joined = joined.set(index, with_sample_rate(field, sample_rate(ours)))
    return joined


def _sample_rate(seen: list[pa.Field]) -> int | None:
    """A column's sample rate, if it is audio in every source. Raises if the rates differ."""
    rates = set(map(sample_rate, seen))
    if len(known := sorted(filter(None, rates))) > 1:
        raise OptionError(
            f"Column {seen[0].name!r} has the sample rates {known}. "
            "Give the datasets the same `audio.sample_rate`."
        )
    return None if None in rates else known[0]


def _join(
    a: pa.DataType, of_a: ColumnStats, b: pa.DataType, of_b: ColumnStats
) -> tuple[pa.DataType, ColumnStats] | None:
    """The type and stats that hold both columns without a change, if there are any."""
    if _meaning(of_a) != _meaning(of_b):
        return None
    lists = all(nesting.is_list(kind) and not pa.types.is_map(kind) for kind in (a, b))
    if a != b and not lists:
        if (kind := _common_leaf(a, b)) is None:
            return None
        a = b = kind
    plain = nesting.plain_type(a), nesting.plain_type(b)
    members = [
        _join(plain[0].field(i).type, x, plain[1].field(i).type, y)
        for i, (x, y) in enumerate(zip(of_a.children, of_b.children, strict=True))
    ]
    joined = [member for member in members if member is not None]
    if len(joined) < len(members):
        return None
    length = of_a.length if of_a.length == of_b.length else None
    if a != b:
        sized = length is not None and all(map(pa.types.is_fixed_size_list, (a, b)))
        a = pa.list_(joined[0][0], length if sized else -1)
    children = tuple(known for _, known in joined)
    nulls, int64 = of_a.nulls or of_b.nulls, of_a.int64 or of_b.int64
    return a, replace(
        of_a,
        nulls=nulls,
        length=length,
        children=children,
        int64=int64,
        padding_token=of_a.padding_token if of_a.padding_token == of_b.padding_token else None,
        fill=of_b.fill if of_a.fill is None else of_a.fill,
        pair=of_a.pair or of_b.pair,
    )


def _meaning(stats: ColumnStats) -> object:
    return stats.classes, stats.bfloat16, stats.complex, stats.member_of


def _common_leaf(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    for belongs, large in (
        (nesting.is_text, pa.large_string()),
        (nesting.is_bytes, pa.large_binary()),
    ):
        if belongs(a) and belongs(b):
            return large
    for belongs in (pa.types.is_integer, pa.types.is_floating):
        if belongs(a) and belongs(b):
            kind = pa.from_numpy_dtype(np.promote_types(nesting.dtype_of(a), nesting.dtype_of(b)))
            return kind if belongs(kind) else None
    return None
