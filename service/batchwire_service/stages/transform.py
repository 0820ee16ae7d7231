"""The `transform` stage: the user's own function of a record batch."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, observe
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.stages.base import Seeds, Stage, Upstream, failure
from batchwire_service.stages.user_function import Failure, UserFunction

log = logging.getLogger(__name__)


class TransformStage(Stage):
    """Calls the user's function, and holds it to the schema that it gave for a sample of rows."""

    name = "transform"

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        name, version = str(settings.transform), settings.transform_version
        self.fingerprint = [name, None if version is None else str(version)]
        sample, rows = upstream.sample()
        self._inputs: list[str] = sample.schema.names
        self.title, self.in_workers = f"the transform {name}", settings.transform_processes
        self._function, seeds = UserFunction(name), Seeds.fixed(self.name, rows)
        if self.in_workers:
            upstream.workers.allow(settings.transform_workers)
        calls = [(sample, seeds)]
        (given,) = upstream.call(self.title, self._function, calls, in_workers=self.in_workers)
        result = self._checked(given, seeds)
        if len(set(result.schema.names)) < max(1, result.num_columns):
            raise self._failure("returned no columns, or two with one name", seeds)
        self.row_bytes = result.nbytes / max(1, len(result))
        self._stats = [
            _stats(f, c, sample.schema) for f, c in zip(result.schema, result.columns, strict=True)
        ]
        fields = (_without_dictionary(field) for field in result.schema)
        self.schema = upstream.labelled(pa.schema(map(ColumnStats.attach, self._stats, fields)))

    def inputs(self, names: Sequence[str]) -> Sequence[str]:
        """The function sees every column, whichever of its own are selected."""
        return self._inputs

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        result = self._checked(self._function(batch, seeds), seeds)
        if result.schema.names != self.schema.names:
            raise self._failure(f"returned {result.schema.names}, not {self.schema.names}", seeds)
        arrays = []
        for field, stats, array in zip(self.schema, self._stats, result.columns, strict=True):
            array = nesting.plain(array) if pa.types.is_dictionary(array.type) else array
            try:
                arrays.append(array if array.type == field.type else _cast(array, field.type))
            except pa.ArrowException:
                problem = f"returned {field.name!r} as {array.type}, but at first as {field.type}"
                raise self._failure(problem, seeds) from None
            if not _holds(stats, arrays[-1]):
                problem = f"gave {field.name!r} a null or a length that it had not at first"
                raise self._failure(f"{problem}. Fill it", seeds)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _checked(self, result: pa.RecordBatch | Failure, seeds: Seeds) -> pa.RecordBatch:
        if isinstance(result, tuple):
            (summary, details), rows = result, seeds.rows.tolist()
            log.error("The transform %s failed on rows %s.\n%s", self._function.name, rows, details)
            raise self._failure(summary, seeds)
        if len(result) != len(seeds.rows):
            raise self._failure(f"returned {len(result)} rows for {len(seeds.rows)}", seeds)
        return result

    def _failure(self, problem: str, seeds: Seeds) -> DataError:
        return failure(self.title, problem, seeds.rows)


def _stats(field: pa.Field, array: pa.Array, given: pa.Schema) -> ColumnStats:
    """A column that was rebuilt under its own name may have the nulls that it had."""
    if kept := ColumnStats.of(field):
        return kept
    before = ColumnStats.of(given.field(field.name)) if field.name in given.names else None
    seen = observe(array)
    return replace(seen, nulls=True) if before and before.nulls else seen


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow's cast refuses any change of a value but the rounding of a float."""
    cast = array.cast(kind)
    before, after = array, cast
    while all(nesting.is_list(nesting.plain_type(each.type)) for each in (before, after)):
        before, after = (nesting.unnest(nesting.plain(each))[1] for each in (before, after))
    if pa.types.is_floating(before.type) and pa.types.is_floating(after.type):
        given, kept = (each.to_numpy(zero_copy_only=False) for each in (before, after))
        if not np.array_equal(given, kept, equal_nan=True):
            raise pa.ArrowInvalid
    return cast


def _holds(stats: ColumnStats, array: pa.Array) -> bool:
    array = nesting.plain(array)
    is_string = nesting.is_text(array.type) or nesting.is_bytes(array.type)
    if array.null_count and not stats.nulls and not is_string:
        return False
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        misfits = 0 if stats.length is None else np.count_nonzero(lengths != stats.length)
        return misfits <= array.null_count and _holds(stats.children[0], items)
    return not pa.types.is_struct(array.type) or all(map(_holds, stats.children, array.flatten()))


def _without_dictionary(field: pa.Field) -> pa.Field:
    if "dictionary<" in str(nesting.plain_type(field.type)):
        raise DataError(
            f"The transform's column {field.name!r} holds a dictionary. Return its values."
        )
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
