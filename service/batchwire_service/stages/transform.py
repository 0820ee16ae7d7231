"""The `transform` stage: the user's own function of a record batch.

Its rows are meant to take their randomness from their seeds. A function that draws from the global
generators is given one row at a time, in a worker, and seeded as a `map` is.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import code_identity, nesting
from batchwire_proto.code_identity import CodeIdentity
from batchwire_proto.column_stats import ColumnStats, observe
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.stages.base import Seeds, Upstream, failure
from batchwire_service.stages.users import UsersStage
from batchwire_service.user_code import (
    columns,
    functions,
    generators,
    identity,
    modules,
    stored_values,
    values,
)
from batchwire_service.user_code.functions import UserFunction
from batchwire_service.user_code.values import MisfitError

log = logging.getLogger(__name__)

# How much longer than without `augment` the sample may take with it.
_AUGMENTED_SECONDS = 3
_DRAWS = (
    "drew from a global random generator, which calls on threads share. Make a generator from each "
    "of its `seeds`, or set transform_processes = true"
)


class _TransformStudy(NamedTuple):
    """What has been learned from the sample.

    Attributes:
        doubt: Why the function is not reproducible, if it is not.
        draws: Whether it uses the global generators.
    """

    result: pa.RecordBatch
    code: CodeIdentity
    doubt: str | None
    draws: bool
    varies_when_shuffled: bool
    texts: modules.Texts


class TransformStage(UsersStage):
    """Calls the user's function, and holds it to the schema that it gave for a sample of rows."""

    name = "transform"

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        self._function = UserFunction(self._name_code(settings), self.name)
        sample, rows = upstream.sample()
        self._inputs = sample.schema.names
        self._draws, seeds = False, Seeds.fixed(self.name, rows)
        self.in_workers = settings.transform_processes or self._needs_seeding(sample, seeds)
        if self.in_workers:
            upstream.workers.allow(settings.transform_workers)
        calls = [(sample, seeds)]
        (study,) = upstream.call(self.title, self._study, calls, in_workers=self.in_workers)
        result, self._draws = study.result, study.draws
        self.code = None if self._is_versioned else study.code
        self.varies_when_shuffled = study.varies_when_shuffled
        self.warnings = [self._not_reproducible(study.doubt)] if study.doubt else []
        if len(set(result.schema.names)) < max(1, result.num_columns):
            raise self._failure("returned no columns, or two with one name", seeds)
        self.row_bytes = result.nbytes / max(1, len(result))
        self._stats = [
            _stats(f, c, sample.schema) for f, c in zip(result.schema, result.columns, strict=True)
        ]
        fields = (_without_dictionary(field) for field in result.schema)
        self.schema = upstream.labelled(pa.schema(map(ColumnStats.attach, self._stats, fields)))

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        results = [self._conformed(result, seeds) for result in self._results(batch, seeds)]
        return results[0] if len(results) == 1 else pa.concat_batches(results)

    def _results(self, batch: pa.RecordBatch, seeds: Seeds) -> list[pa.RecordBatch]:
        """The function's result for the batch, or for each row if it draws global numbers."""
        if not self.in_workers:
            before, result = generators.state(), self._call(batch, seeds)
            # Another thread may have drawn them, or this function may have to no effect.
            if generators.state() != before and not _are_equal(self._call(batch, seeds), result):
                raise self._failure(_DRAWS, seeds)
            return [result]
        call = partial(self._call, batch, seeds)
        if not self._draws and (whole := generators.without_draws(call)) is not None:
            return [whole]
        results = []
        for at, seed in enumerate(seeds.values.tolist()):
            generators.seed(seed)
            results.append(self._call(batch.slice(at, 1), seeds.take(slice(at, at + 1))))
        return results

    def _call(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        function = self._function.told(seeds.augment)
        try:
            result = function(batch, seeds.values)
            result = columns.record_batch(result) if isinstance(result, Mapping) else result
        except MisfitError as error:
            raise self._failure(str(error).removesuffix("."), seeds) from None
        except BaseException as error:
            log.exception("The transform %s failed on rows %s.", self._function.name, seeds.rows)
            raise self._failure(functions.raised(error), seeds) from None
        if not isinstance(result, pa.RecordBatch):
            wanted = "a pyarrow.RecordBatch or a dict of arrays"
            raise self._failure(f"returned a {type(result).__name__}, not {wanted}", seeds)
        if len(result) != len(batch):
            raise self._failure(f"returned {len(result)} rows for {len(batch)}", seeds)
        return result

    def _needs_seeding(self, sample: pa.RecordBatch, seeds: Seeds) -> bool:
        """Whether the function uses the global generators, with `augment` or without."""
        began = time.monotonic()
        if self._uses_generators(sample, seeds):
            return True
        found = []

        def try_augmented() -> None:
            with contextlib.suppress(DataError):
                found.append(self._uses_generators(sample, seeds._replace(augment=True)))

        # A function that fails or hangs under `augment` still serves those who do not ask for it.
        if self._function.takes_augment:
            (thread := threading.Thread(target=try_augmented, daemon=True)).start()
            thread.join(_AUGMENTED_SECONDS + 4 * (time.monotonic() - began))
        return any(found)

    def _uses_generators(self, sample: pa.RecordBatch, seeds: Seeds) -> bool:
        """Whether the function draws from a global generator of this process, or seeds one."""
        # The first call may import or set up something that draws.
        self._call(sample, seeds)
        before = generators.state()
        self._call(*_first_half(sample, seeds))
        return generators.state() != before

    def _study(self, sample: pa.RecordBatch, seeds: Seeds) -> _TransformStudy:
        """Calls the function on the sample, again, and on half of it, and compares the rows."""
        self._draws = self.in_workers and self._uses_generators(sample, seeds)
        result, half = self._call(sample, seeds), _first_half(sample, seeds)
        is_random = self._draws and not _are_equal(self._call(sample, seeds), result)
        first, again, alone = (self._rows(*call) for call in [(sample, seeds)] * 2 + [half])
        signed, signed_alone = (
            list(map(identity.signature, rows, count())) for rows in (first, alone)
        )
        doubt = None
        if code_identity.are_unlike("".join(signed), "".join(signed_alone)):
            doubt = "its rows depend on which others share their call"
        if values.digests(first) != values.digests(again):
            doubt = "its sample was made twice from the same seeds, and differed"
        function = self._function
        code = identity.of(self.name, function.name, function.roots(), [] if doubt else signed)
        varies = is_random and not function.takes_augment
        return _TransformStudy(result, code, doubt, self._draws, varies, modules.Texts())

    def _rows(self, batch: pa.RecordBatch, seeds: Seeds) -> list[dict[str, object]]:
        """The function's rows as Python values, to compare them."""
        rows = []
        for result in self._results(batch, seeds):
            arrays = zip(result.schema.names, result.columns, strict=True)
            own = {name: stored_values.values(each, observe(each)) for name, each in arrays}
            rows += [{name: each[at] for name, each in own.items()} for at in range(len(result))]
        return rows

    def _conformed(self, result: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        """A result in the types of the sample's."""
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

    def _failure(self, problem: str, seeds: Seeds) -> DataError:
        return failure(self.title, problem, seeds.rows)


def _first_half(batch: pa.RecordBatch, seeds: Seeds) -> tuple[pa.RecordBatch, Seeds]:
    half = slice((len(batch) + 1) // 2)
    return batch[half], seeds.take(half)


def _are_equal(first: pa.RecordBatch, second: pa.RecordBatch) -> bool:
    """Compares the bytes, by which NaN equals NaN."""
    return bool(first.equals(second) or first.serialize().equals(second.serialize()))


def _stats(field: pa.Field, array: pa.Array, given: pa.Schema) -> ColumnStats:
    """The stats of a result's column. One that replaces a stored column may have its nulls."""
    if kept := ColumnStats.of(field):
        return kept
    before = ColumnStats.of(given.field(field.name)) if field.name in given.names else None
    seen = observe(array)
    return replace(seen, nulls=True) if before and before.nulls else seen


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts without changing any value. Arrow's own check lets floats round."""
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
    """Whether an array has only the nulls and lengths that `stats` allow."""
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
