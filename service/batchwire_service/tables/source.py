"""The table of a user's Python source. It holds only the rows' numbers, which a stage looks up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import hashing, nesting
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order import permutation
from batchwire_proto.order.picks import Picks
from batchwire_service.cache import origins
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import (
    Check,
    Fingerprint,
    Gather,
    Masks,
    Projection,
    StoredRows,
    Table,
)
from batchwire_service.tables.cached import kept_rows

_SCHEMA = pa.schema({"index": pa.int64()})


class SourceTable(Table):
    """A source's rows: all of them, or those whose numbers are in `kept`."""

    def __init__(self, name: str, length: int, kept: Array | None = None) -> None:
        self.stored, self.schema = _RowNumbers(name, length), _SCHEMA
        self.rows = length if kept is None else len(kept)
        self.fingerprint = Fingerprint("source", {"length": length})
        self._name, self.kept = name, kept

    def stored_schema(self, option: str) -> pa.Schema:
        raise self._no_column(option)

    def _no_column(self, option: str) -> OptionError:
        return OptionError(
            f"{option} reads a stored column, and the source {self._name} has none: it makes each "
            "row only when that is read. Store its rows with the dataset setting `source_cache = "
            "true`, or serve a table that has the column, and load the rest of each row with `map`."
        )

    def subset(self, masks: Masks, budget: Budget) -> Table:
        return SourceTable(self._name, self.stored.rows, kept_rows(masks, self.stored.rows, budget))

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        raise self._no_column("group_by_length")

    def sample(self, count: int) -> Indices:
        """Picks the first and last rows and others at random. Even steps may miss all odd rows."""
        inner = permutation.Permutation(max(0, self.rows - 2), hashing.keys("sample"))
        others = inner(np.arange(max(0, count - 2))) + 1
        return np.unique([0, *others, self.rows - 1])


class _RowNumbers(StoredRows):
    cache_bytes = 0

    def __init__(self, name: str, rows: int) -> None:
        self._name, self.rows, self.schema, self.skipped = name, rows, _SCHEMA, 0
        self.notes: dict[str, Any] = {}

    def is_intact(self) -> bool:
        return True

    def project(self, names: Sequence[str]) -> Projection:
        return _Numbers(list(map(_SCHEMA.field, names)), [8] * len(names), 8 * len(names))

    def scan(self, names: Sequence[str]) -> Iterator[tuple[int, int, Gather]]:
        yield 0, self.rows, self.project(names)

    def origins(self, rows: Indices) -> pa.Array:
        return origins.of(pa.nulls(len(rows), pa.string()), rows)

    def summary(self, name: str, rows: int) -> str:
        return f"Opened {name!r}: {rows:,} rows from the source {self._name}."


@dataclass
class _Numbers(Projection):
    fields: list[pa.Field]
    dense_bytes: list[int]
    row_bytes: float

    def for_workers(self, borrowed: Sequence[str]) -> Projection:
        return self

    def sizes(self, rows: Indices) -> int:
        return int(self.row_bytes)

    def take(self, rows: Indices) -> list[pa.Array]:
        data = pa.py_buffer(np.ascontiguousarray(rows))
        return [nesting.from_dense(pa.int64(), len(rows), data) for _ in self.fields]

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        for target in targets[: len(self.fields)]:
            target.view(np.int64)[:] = rows

    def prefetch(self, rows: Indices) -> None:
        """They are on no disk."""
