"""`weights` and `balance`: from a stored column to the draws of an epoch."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Array
from batchwire_proto.order import draws
from batchwire_proto.order.draws import Allocate, Chunks, Draws
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import LimitError
from batchwire_service.datasets import filtering
from batchwire_service.ingest.encode import MAX_CLASSES
from batchwire_service.tables.base import SELECTION, Check, Sampling, StoredRows, Table

# NumPy's temporaries for each row of a chunk, and what Arrow's hash table takes for a class.
_CHUNK_ROW_BYTES, _CLASS_BYTES = 128, 96


def parse(selection: pb.Selection, table: Table) -> Sampling | None:
    """None if every row comes once."""
    given = {
        kind: name for kind in (_Weights, _Balance) if (name := getattr(selection, kind.option))
    }
    if len(given) > 1:
        raise OptionError("weights and balance cannot be combined. Give one of them.")
    for kind, name in given.items():
        schema = table.stored_schema(kind.option)
        if name not in schema.names:
            known = choices(name, schema.names)
            raise OptionError(f"{kind.option} names no stored column {name!r}. {known}")
        if stats_of(schema.field(name)).children:
            raise OptionError(f"{kind.option} takes a column of single values, not {name!r}.")
        kind.check(schema.field(name))
        return kind(name)
    return None


@dataclass(frozen=True)
class _ByColumn(Sampling):
    """Draws that follow one column.

    Attributes:
        working_bytes: For each row, while the draws are worked out.
        kept_bytes: For each row, the most that the draws hold.
    """

    column: str
    working_bytes: ClassVar[int]
    kept_bytes: ClassVar[int]

    @staticmethod
    @abstractmethod
    def check(field: pa.Field) -> None:
        """Raises unless the column's type suits."""

    @abstractmethod
    def _make(self, reader: "_Reader", allocate: Allocate, budget: Budget) -> Draws: ...

    def draws(self, stored: StoredRows, rows: Array, budget: Budget, check: Check) -> Draws:
        def chunks(length: int) -> Iterator[slice]:
            for start in range(0, length, draws.AT_ONCE):
                check()
                yield slice(start, min(length, start + draws.AT_ONCE))

        if len(rows) > draws.MAX_ROWS:
            raise LimitError(
                f"{self.option} takes at most {draws.MAX_ROWS:,} rows, not {len(rows):,}. "
                "Draw from a Mixture of filtered datasets."
            )
        purpose = f"{self.option}={self.column!r}"
        working = self.working_bytes * len(rows) + _CHUNK_ROW_BYTES * min(len(rows), draws.AT_ONCE)
        # All of it is asked for at once first, so that nobody waits for room that cannot come.
        with budget.claim(working + self.kept_bytes * len(rows), purpose, held=rows.nbytes):
            pass
        with budget.claim(working, purpose):
            reader = _Reader(stored, self.column, rows, chunks)
            return self._make(reader, partial(budget.array, purpose=purpose), budget)


@dataclass(frozen=True)
class _Reader:
    """Gives the values of one column in the selected rows, a chunk at a time."""

    stored: StoredRows
    column: str
    rows: Array
    chunks: Chunks

    def __iter__(self) -> Iterator[tuple[slice, pa.Array]]:
        columns = self.stored.project([self.column])
        (field,), step = columns.fields, filtering.chunk_rows(columns)
        for some in self.chunks(len(self.rows)):
            for start in range(some.start, some.stop, step):
                piece = slice(start, min(some.stop, start + step))
                (array,) = columns.take(self.rows[piece].astype(np.int64))
                if stats_of(field).bfloat16:
                    array = _from_bfloat16(array)
                yield piece, filtering.comparable(field, array)

    def origin(self, index: int) -> str:
        return self.stored.origin(int(self.rows[index]))


class _Weights(_ByColumn):
    option = "weights"
    working_bytes, kept_bytes = 8, 17

    @staticmethod
    def check(field: pa.Field) -> None:
        kind, types = nesting.plain_type(field.type), pa.types
        numeric = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
        is_encoded = stats_of(field).classes is not None
        if is_encoded or not any(belongs(kind) for belongs in numeric):
            raise OptionError(
                f"weights takes a column of numbers, but {field.name!r} is "
                f"{'encoded' if is_encoded else kind}. To draw each class equally often, "
                f"give balance={field.name!r}."
            )

    def _make(self, reader: _Reader, allocate: Allocate, budget: Budget) -> Draws:
        weights = np.empty(len(reader.rows))
        for some, array in reader:
            # Only by way of text is a decimal sure to become the nearest float.
            numbers = array.cast(pa.string()) if pa.types.is_decimal(array.type) else array
            values = numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            for bad in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1].tolist():
                value = array[bad].as_py()
                raise OptionError(
                    f"{reader.origin(some.start + bad)} has {'null' if value is None else value} "
                    f"in the weights column {self.column!r}. A weight must be a finite number of "
                    "0 or more. Correct it, or leave such rows out with filters=."
                )
            weights[some] = values
        if not weights.any():
            raise OptionError(
                f"Every selected row has 0 in the weights column {self.column!r}. "
                "Give some row a positive weight, or select other rows."
            )
        return draws.WeightedDraws(reader.rows, weights, allocate, reader.chunks)


class _Balance(_ByColumn):
    option = "balance"
    working_bytes, kept_bytes = 4, 4

    @staticmethod
    def check(field: pa.Field) -> None:
        """Any single values can be told apart."""

    def _make(self, reader: _Reader, allocate: Allocate, budget: Budget) -> Draws:
        """Classes are numbered as they first appear, which does not depend on their type."""
        classes, known = np.empty(len(reader.rows), np.int32), None
        for some, array in reader:
            if missing := np.flatnonzero(array.is_null(nan_is_null=True))[:1].tolist():
                raise OptionError(
                    f"{reader.origin(some.start + missing[0])} has no class in the balance column "
                    f"{self.column!r}, but {'NaN' if array[missing[0]].is_valid else 'null'}. "
                    "Give it one, or leave such rows out with filters=."
                )
            # Adding zero makes one class of 0.0 and -0.0.
            array = pc.add(array, 0.0) if pa.types.is_floating(array.type) else array
            known = array[:0] if known is None else known
            with budget.claim(3 * known.nbytes + _CLASS_BYTES * len(known), SELECTION):
                coded = pa.concat_arrays([known, array]).dictionary_encode()
                classes[some], known = coded.indices[len(known) :].to_numpy(), coded.dictionary
            if len(known) > MAX_CLASSES:
                raise OptionError(
                    f"The balance column {self.column!r} has over {MAX_CLASSES:,} distinct values. "
                    "Name a column of classes, or give weights=."
                )
        return draws.BalancedDraws(reader.rows, classes, allocate, reader.chunks)


def _from_bfloat16(array: pa.Array) -> pa.Array:
    bits = nesting.values(array, np.dtype(np.uint16)).astype(np.uint32) << 16
    return pa.array(bits.view(np.float32), mask=np.asarray(array.is_null()))
