"""`Stage`: what is done to rows each time that they are served.

A dataset holds a list of stages, and each frame's rows pass through it in order:

    table -> source, or video -> image -> audio -> map -> transform -> frame

A stage takes a record batch and a seed for each row, and gives a record batch of the same length.
Its result may depend on nothing else, so that any replica gives the same rows after any resume.
It is called on several threads at once, or pickled and called in workers. A selection skips the
stages that its columns do not need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from batchwire_proto import hashing, nesting
from batchwire_proto.code_identity import CodeIdentity
from batchwire_proto.column_stats import ColumnStats, sample_rate, stats_of, with_sample_rate
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache.origins import described
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import CallError, DataError, RowError
from batchwire_service.stages.workers.pool import WorkerPool
from batchwire_service.stages.workers.process import CrashError
from batchwire_service.tables.base import Check, Table

T = TypeVar("T")

_SAMPLE_ROWS, _ROWS_NAMED = 32, 12


class Seeds(NamedTuple):
    """The seeds of a batch's rows, with their numbers and epochs.

    Attributes:
        values: A uint64 for each row. See `Stage.follows_epoch`.
        rows: The rows' numbers, for errors to name.
        augment: Whether the trainer asked for random steps.
        epochs: The epoch of each row, or None outside any.
    """

    values: Array
    rows: Indices
    augment: bool
    epochs: Array | None = None

    @classmethod
    def fixed(cls, name: str, rows: Indices) -> "Seeds":
        """Seeds that follow the rows' numbers alone."""
        return cls(hashing.hash64(hashing.keys(name), rows), rows, augment=False)

    def take(self, places: slice | Indices) -> "Seeds":
        """The seeds of some of the rows, outside any epoch."""
        return Seeds(self.values[places], self.rows[places], self.augment)


class Stage(Protocol):
    """One step between a table and the frames.

    Attributes:
        name: The dataset setting that asks for the stage. It keys the seeds, so it never changes.
        title: What an error calls the stage.
        in_workers: Whether the stage runs in the worker pool. The stages before it then do too.
        borrows: Columns of bytes that it replaces, and can read where they lie. See `byte_views`.
        schema: All the columns that it can give.
        fingerprint: JSON for all that decides its results. Loader states hold a hash of it.
        code: The identity of the user's code. None without any, or if the settings give a version.
        row_bytes: About the size of a row that it gives.
        has_one_size: Whether every row that it gives has exactly `row_bytes`.
        row_seconds: About how long a row takes, if that may be long.
        warnings: What the operator and the trainers should know.
    """

    name: ClassVar[str]
    title: str
    in_workers: bool
    borrows: Sequence[str] = ()
    schema: pa.Schema
    fingerprint: object
    code: CodeIdentity | None = None
    row_bytes: float
    has_one_size: bool = False
    row_seconds: float = 0
    warnings: Sequence[str] = ()

    def __init__(self, settings: DatasetSettings, upstream: "Upstream") -> None: ...

    def inputs(self, names: Sequence[str]) -> Sequence[str] | None:
        """The columns that the stage needs, to give the columns `names`. None skips the stage.

        They include those that it only passes on. There must be one at least, since a batch with
        no columns has no rows.
        """

    def follows_epoch(self, *, augment: bool, shuffle: bool) -> bool:
        """Whether a row's seed follows the loader's seed and epoch, or the row's number alone."""
        return augment

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch: ...


@dataclass(frozen=True)
class Upstream:
    """What a stage is built on: the table, the stages before it, and the server's resources."""

    table: Table
    stages: Sequence[Stage]
    budget: Budget
    workers: WorkerPool
    check: Check

    @property
    def schema(self) -> pa.Schema:
        return self.stages[-1].schema if self.stages else self.table.schema

    def labelled(self, schema: pa.Schema) -> pa.Schema:
        """Gives each column of users' code the padding and sample rate of any that it replaces."""

        def successor(field: pa.Field) -> pa.Field:
            if field.name not in self.schema.names:
                return field
            old = stats_of(before := self.schema.field(field.name))
            stats = replace(
                stats_of(field), fill=old.fill, padding_token=old.padding_token, pair=old.pair
            )
            return with_sample_rate(stats.attach(field), sample_rate(before))

        return pa.schema(map(successor, schema))

    def sample(self, count: int = _SAMPLE_ROWS) -> tuple[pa.RecordBatch, Indices]:
        """A few rows as the next stage would get them, and their numbers."""
        table = self.table
        rows = table.sample(min(table.rows, count))
        batch = pa.record_batch(table.project(table.schema.names).take(rows), schema=table.schema)
        for stage in self.stages:
            arguments = batch, Seeds.fixed(stage.name, rows)
            (batch,) = self.call(stage.title, stage, [arguments], in_workers=stage.in_workers)
        return batch, rows

    def call(
        self,
        title: str,
        function: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        *,
        in_workers: bool = True,
    ) -> list[T]:
        """Calls `function` with each tuple while a stage is set up, each in a worker of its own."""
        try:
            if in_workers:
                return self.workers.run_apart(function, arguments, self.check)
            return list(starmap(function, arguments))
        except RowError as error:
            raise self._located(error) from error
        except CrashError as error:
            match arguments[0]:
                case (batch, Seeds() as seeds, *_):
                    alone = partial(_call_with_one_row, function, arguments[0])
                    if (at := self.workers.find_crash(alone, len(batch), self.check)) is not None:
                        named = RowError(int(seeds.rows[at]), f"{title} {error}.")
                        raise self._located(named) from None
            raise DataError(f"On a sample of rows, {title} {error}.") from None

    def _located(self, error: RowError) -> DataError:
        return error.located(described(self.table.origins, error.row, self.table.stored.first_row))


def _call_with_one_row(function: Callable[..., object], given: tuple[Any, ...], at: int) -> None:
    batch, seeds, *rest = given
    function(batch.slice(at, 1), seeds.take(slice(at, at + 1)), *rest)


def failure(title: str, problem: str, rows: Indices) -> DataError:
    """The error for a call that failed on some rows, of which any may be at fault."""
    more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
    named = ", ".join(map(str, rows[:_ROWS_NAMED]))
    return CallError(f"On rows {named}{more}, {title} {problem}.")


def unusable(noun: str, row: int, error: Exception) -> RowError:
    """The error for a row whose image, mask, clip or video cannot be decoded."""
    remedy = "Correct it, or keep it out with `filters`"
    return RowError(int(row), f"{noun} cannot be used, as {error}. {remedy}.")


def dense_field(name: str, kind: pa.DataType) -> pa.Field:
    """A column of tensors or fixed-size lists that have no nulls."""
    length = nesting.plain_type(kind).list_size
    return ColumnStats(length=length, children=(ColumnStats(),)).attach(pa.field(name, kind))
