"""Several datasets as one."""

import hashlib
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._core import checks
from batchwire._data import blend
from batchwire._data.dataset import Dataset
from batchwire_proto import column_stats, nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.errors import OptionError

SOURCE_ID = ColumnStats().attach(pa.field("source_id", pa.int64(), nullable=False))


class Mixture:
    """Draws from several datasets by weight. Each is shuffled, and repeated, on its own.

    If the datasets have `row_ids`, batches also get `source_id`, the index of each row's dataset.

    Args:
        sources: Pairs of a `Dataset` and its weight. Only the weights' ratios count.
        rows_per_epoch: Defaults to the sum of the datasets' lengths.
    """

    def __init__(
        self, sources: Iterable[tuple[Dataset, float]], *, rows_per_epoch: int | None = None
    ) -> None:
        pairs = list(sources) if isinstance(sources, Iterable) else []
        if not pairs or not all(map(_is_pair, pairs)):
            raise OptionError(f"A Mixture takes [(dataset, weight), ...], not {sources!r}.")
        for dataset, weight in pairs:
            if not 0 <= weight < math.inf or (weight and not len(dataset)):
                raise OptionError(
                    f"{dataset!r} has the weight {weight!r}. Give 0 or more, and 0 if it is empty."
                )
        if not any(weight for _, weight in pairs):
            raise OptionError("Every weight is 0. Give some dataset a positive one.")
        self._sources = [dataset for dataset, _ in pairs]
        self._weights = blend.whole_weights([float(weight) for _, weight in pairs])
        self._rows = sum(map(len, self._sources))
        if rows_per_epoch is not None:
            self._rows = checks.integer("rows_per_epoch", rows_per_epoch, 1)
        self._wire_schema = _join_schemas(self._sources)
        self._schema = column_stats.widened(self._wire_schema)
        sizes = [dataset._row_bytes for dataset in self._sources]
        self._row_bytes = float(np.average(sizes, weights=self._weights))
        self._rows_at_once = min(filter(None, (d._rows_at_once for d in self._sources)), default=0)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the record batches that a `collate_fn` gets."""
        return self._schema

    @property
    def classes(self) -> dict[str, list[Any]]:
        """For each encoded column, the value that each code stands for."""
        return column_stats.classes(self._schema)

    @property
    def fingerprint(self) -> str:
        """A hash of the datasets' fingerprints, in order."""
        joined = " ".join(dataset.fingerprint for dataset in self._sources)
        return hashlib.sha256(joined.encode()).hexdigest()[:32]

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"<Mixture of {len(self._sources)} datasets, {self._rows} rows an epoch>"


def _is_pair(pair: Any) -> bool:
    is_two = isinstance(pair, tuple | list) and len(pair) == 2
    return is_two and isinstance(pair[0], Dataset) and isinstance(pair[1], numbers.Real)


def _join_schemas(sources: Sequence[Dataset]) -> pa.Schema:
    first = sources[0]
    for other in sources[1:]:
        for name in sorted(set(first.schema.names) ^ set(other.schema.names)):
            has, lacks = (first, other) if name in first.schema.names else (other, first)
            raise OptionError(
                f"Column {name!r} is in {has!r} but not in {lacks!r}. "
                "Give the datasets the same columns= and row_ids=."
            )
    fields = []
    for name in first.schema.names:
        seen = [source._wire_schema.field(name) for source in sources]
        kind, known = seen[0].type, stats_of(seen[0])
        for source, field in zip(sources[1:], seen[1:], strict=True):
            theirs = stats_of(field)
            joined = _join(kind, known, field.type, theirs)
            if joined is None:
                differs = (
                    "has other classes" if known.classes != theirs.classes else f"is {field.type}"
                )
                raise OptionError(
                    f"Column {name!r} is {seen[0].type} in {first!r}, but {differs} in {source!r}. "
                    "Make them agree with the dataset settings `types` and `encode`."
                )
            kind, known = joined
        fields.append(known.attach(pa.field(name, kind)))
    if first._selection.row_ids:
        if SOURCE_ID.name in first.schema.names:
            raise OptionError(
                "A mixture adds 'source_id', which is a column already. Leave it out."
            )
        fields.append(SOURCE_ID)
    return pa.schema(fields)


def _join(
    a: pa.DataType, of_a: ColumnStats, b: pa.DataType, of_b: ColumnStats
) -> tuple[pa.DataType, ColumnStats] | None:
    """The type and stats that hold both columns without a change, if there are any."""
    if (of_a.classes, of_a.bfloat16) != (of_b.classes, of_b.bfloat16):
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
    return a, ColumnStats(nulls, length, children, of_a.bfloat16, of_a.classes, int64)


def _common_leaf(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    for belongs, large in (
        (nesting.is_text, pa.large_string()),
        (nesting.is_bytes, pa.large_binary()),
    ):
        if belongs(a) and belongs(b):
            return large
    for belongs in (pa.types.is_integer, pa.types.is_floating):
        if belongs(a) and belongs(b):
            kind = pa.from_numpy_dtype(np.promote_types(a.to_pandas_dtype(), b.to_pandas_dtype()))
            return kind if belongs(kind) else None
    return None
