"""`weights` and `balance`: reading and checking the stored column that an epoch's draws follow."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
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
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order import draws
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.sampling import BY_OPTION, Workspace, too_many
from batchwire_service.cache.origins import described
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import LimitError
from batchwire_service.datasets import filtering
from batchwire_service.tables.base import SELECTION, Check, Sampling, StoredRows, Table

# NumPy's temporaries for each row of a chunk.
_CHUNK_ROW_BYTES = 128

# Says where the value at an index comes from.
_Origin = Callable[[int], str]


def parse(selection: pb.Selection, table: Table) -> Sampling | None:
    """The sampling that a selection's `weights` or `balance` asks for, or None without either."""
    given = {option: name for option in BY_OPTION if (name := getattr(selection, option))}
    if len(given) > 1:
        raise OptionError("weights and balance cannot be combined. Give one of them.")
    return next((of(option, name, table) for option, name in given.items()), None)


def of(option: str, name: str, table: Table) -> "ByColumn":
    kind = {each.option: each for each in (_Weights, _Balance)}[option]
    schema = table.stored_schema(option)
    if name not in schema.names:
        known = choices(name, schema.names)
        raise OptionError(f"{option} names no stored column {name!r}. {known}")
    if stats_of(schema.field(name)).children:
        raise OptionError(f"{option} takes a column of single values, not {name!r}.")
    kind.check(schema.field(name))
    return kind(name)


@dataclass(frozen=True)
class ByColumn(Sampling):
    """Draws an epoch's rows by the values of one column.

    Attributes:
        working_bytes: The memory for each row while the draws are worked out.
        kept_bytes: The most memory for each row that the finished draws hold.
    """

    column: str
    working_bytes: ClassVar[int]
    kept_bytes: ClassVar[int]

    @staticmethod
    def check(field: pa.Field) -> None:
        """Raises unless the column's type suits this option. Any single values can be classes."""

    @abstractmethod
    def _checked(self, array: pa.Array, origin: _Origin) -> pa.Array: ...

    def values(self, stored: StoredRows, rows: Indices) -> pa.Array:
        """Reads the weights or classes of `rows`. Raises for a row without a valid one."""
        columns = stored.project([self.column])
        (field,), (array,) = columns.fields, columns.take(rows)
        if stats_of(field).bfloat16:
            array = _from_bfloat16(array)
        array = filtering.comparable(field, array)
        return self._checked(
            array, lambda at: described(stored.origins, int(rows[at]), stored.first_row)
        )

    def draws(self, stored: StoredRows, rows: Array, budget: Budget, check: Check) -> Draws:
        def values() -> Iterator[pa.Array]:
            step = min(filtering.chunk_rows(stored.project([self.column])), draws.AT_ONCE)
            for start in range(0, len(rows), step):
                check()
                yield self.values(stored, rows[start : start + step].astype(np.int64))

        if refusal := too_many(self.option, len(rows)):
            raise LimitError(refusal)
        purpose = f"{self.option}={self.column!r}"
        working = self.working_bytes * len(rows) + _CHUNK_ROW_BYTES * min(len(rows), draws.AT_ONCE)
        # All of it is asked for at once first, so that nobody waits for room that cannot come.
        with budget.claim(working + self.kept_bytes * len(rows), purpose, held=rows.nbytes):
            pass
        allocate = partial(budget.array, purpose=purpose)
        space = Workspace(allocate, partial(budget.claim, purpose=SELECTION), check)
        with budget.claim(working, purpose):
            return BY_OPTION[self.option](self.column, rows, values(), space)


class _Weights(ByColumn):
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

    def _checked(self, array: pa.Array, origin: _Origin) -> pa.Array:
        # Only by way of text is a decimal sure to become the nearest float.
        numbers = array.cast(pa.string()) if pa.types.is_decimal(array.type) else array
        weights = numbers.cast(pa.float64(), safe=False)
        values = weights.to_numpy(zero_copy_only=False)
        for bad in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1].tolist():
            value = array[bad].as_py()
            raise OptionError(
                f"{origin(bad)} has {'null' if value is None else value} "
                f"in the weights column {self.column!r}. A weight must be a finite number of "
                "0 or more. Correct it, or leave such rows out with filters=."
            )
        return weights


class _Balance(ByColumn):
    option = "balance"
    working_bytes, kept_bytes = 4, 4

    def _checked(self, array: pa.Array, origin: _Origin) -> pa.Array:
        if missing := np.flatnonzero(array.is_null(nan_is_null=True))[:1].tolist():
            raise OptionError(
                f"{origin(missing[0])} has no class in the balance column "
                f"{self.column!r}, but {'NaN' if array[missing[0]].is_valid else 'null'}. "
                "Give it one, or leave such rows out with filters=."
            )
        # Adding zero makes one class of 0.0 and -0.0.
        return pc.add(array, 0.0) if pa.types.is_floating(array.type) else array


def _from_bfloat16(array: pa.Array) -> pa.Array:
    bits = nesting.values(array, np.dtype(np.uint16)).astype(np.uint32) << 16
    return pa.array(bits.view(np.float32), mask=np.asarray(array.is_null()))
