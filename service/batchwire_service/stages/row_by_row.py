"""The base of `source` and `map`, whose code makes one row at a time.

Seeded global generators need a process to themselves, so all but `_learn` runs in a worker.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto.code_identity import CodeIdentity
from batchwire_proto.column_stats import BARE_KEY
from batchwire_service.config.code import Declared
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError, RowError
from batchwire_service.stages.base import Seeds, Upstream
from batchwire_service.stages.users import Maker, UsersStage
from batchwire_service.user_code import identity, learning, modules, values
from batchwire_service.user_code.layouts import RecordLayout
from batchwire_service.user_code.learning import Known
from batchwire_service.user_code.values import MisfitError, declaration

SAMPLE_ROWS, _ROWS_MADE_TWICE = 64, 16

Digests = list[tuple[str, int]]


class _RowStudy(NamedTuple):
    """What a worker has learned from the sample."""

    layout: RecordLayout
    row_bytes: float
    row_seconds: float
    made: list[Digests]
    code: CodeIdentity
    varies_when_shuffled: bool
    texts: modules.Texts


class RowByRowStage(UsersStage):
    """Turns the rows of a subclass's `_makers` into a batch, in the layout of a sample."""

    in_workers = True

    def _makers(self, batch: pa.RecordBatch, seeds: Seeds) -> Iterable[Maker]:
        raise NotImplementedError

    def _identity(self, signatures: Sequence[str]) -> CodeIdentity:
        raise NotImplementedError

    def _takes_augment(self) -> bool:
        return False

    def _passed_on(self, batch: pa.RecordBatch, made: list[Digests]) -> dict[str, Known]:
        """What is known of the keys that the rows `made` took unchanged from `batch`."""
        return {}

    def _learn(self, settings: DatasetSettings, upstream: Upstream) -> dict[int, Digests]:
        """Learns the schema and the identity from a sample. Gives the sample's digests, by row."""
        if not upstream.table.rows:
            raise DataError(f"There are no rows, so {self.title} has none to learn a schema from.")
        upstream.workers.allow(settings.transform_workers)
        sample, rows = upstream.sample(SAMPLE_ROWS)
        self._inputs: list[str] = sample.schema.names
        # Random steps, such as a crop that loses every box, belong in the sample.
        seeds = Seeds.fixed(self.name, rows)._replace(augment=True)
        (study,) = upstream.call(self.title, self._study, [(sample, seeds, settings.row_schema)])
        self._layout, self.row_bytes, self.row_seconds, made, code = study[:5]
        self.varies_when_shuffled = study.varies_when_shuffled
        self.schema, self.has_one_size = self._layout.schema(), self._layout.has_one_size
        self.warnings = [self._long_list(each) for each in self._layout.long_lists()][:1]
        few = np.unique(np.linspace(0, len(rows) - 1, _ROWS_MADE_TWICE).astype(np.int64))
        forth, back = (_some(sample, seeds, order) for order in (few, few[::-1].copy()))
        first, second = upstream.call(self.title, self._digests, [forth, back])
        for row, ours, theirs in zip(rows[few], first, reversed(second), strict=True):
            if differing := sorted(set(ours) ^ set(theirs)):
                where = f" at {key!r}" if (key := differing[0][0]) else ""
                evidence = f"row {row} was made twice from one seed, and differed{where}"
                self.warnings.append(self._not_reproducible(evidence))
                code = code._replace(rows="")
                break
        self._is_reproducible = bool(code.rows)
        self.code = None if self._is_versioned else code
        return dict(zip(rows.tolist(), made, strict=True))

    def _long_list(self, layout: RecordLayout) -> str:
        key, length = layout.key or BARE_KEY, len(layout.members)
        return (
            f"In every row, {self.title} gives {key!r} as a {layout.container} of {length}. "
            f"As under torch's collation, a batch has {length} tensors for it, which is slow. For "
            f"one tensor, give an array, or set {declaration(key, f'shape = [{length}]')}."
        )

    def inputs(self, names: Sequence[str]) -> Sequence[str]:
        return self._inputs

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        return self._batch(seeds.rows.tolist(), self._rows(batch, seeds))

    def _rows(self, batch: pa.RecordBatch, seeds: Seeds) -> Iterator[Any]:
        return self._seeded(self._makers(batch, seeds), seeds)

    def _batch(self, rows: list[int], made: Iterable[Any]) -> pa.RecordBatch:
        snapshots = self._each(self._layout.snapshot, rows, made)
        return pa.RecordBatch.from_arrays(self._layout.columns(snapshots), schema=self.schema)

    def _each(self, function: Callable[[Any], Any], rows: list[int], made: Iterable[Any]) -> Any:
        """Applies `function` to each row. That may run users' code too, as a lazy image does."""
        results = []
        for row, value in zip(rows, made, strict=True):
            try:
                results.append(function(value))
            except Exception as error:
                raise self._row_failure(row, error) from None
        return results

    def _digests(self, batch: pa.RecordBatch, seeds: Seeds) -> list[Digests]:
        return list(self._each(digests, seeds.rows.tolist(), self._rows(batch, seeds)))

    def _study(
        self, batch: pa.RecordBatch, seeds: Seeds, said: Mapping[str, Declared]
    ) -> _RowStudy:
        rows, began = seeds.rows.tolist(), time.perf_counter()

        numbers = iter(rows)

        def outline(row: Any) -> tuple[Any, Digests, str, float]:
            nonlocal began
            seconds = time.perf_counter() - began
            found = values.hollow(row), digests(row), identity.signature(row, next(numbers))
            began = time.perf_counter()
            return *found, seconds

        outlines = self._each(outline, rows, self._rows(batch, seeds))
        hollows, made, signatures, seconds = map(list, zip(*outlines, strict=True))
        known = self._passed_on(batch, made) | {key: Known.of(each) for key, each in said.items()}
        try:
            layout = learning.learn(hollows, known)
        except MisfitError as error:
            raise DataError(f"In its sample, {self.title} {error}") from None
        if not layout.members:
            raise RowError(rows[0], f"{self.title} gave an empty dict. Give it a key.")

        def size(row: Any) -> int:
            return int(layout.array([layout.snapshot(row)]).nbytes)

        costs = float(np.mean(self._each(size, rows, hollows))), float(np.median(seconds))
        code, varies = self._identity(signatures), not self._takes_augment()
        return _RowStudy(layout, *costs, made, code, varies, modules.Texts())


def digests(row: Any) -> Digests:
    return list(values.digests(row))


def _some(batch: pa.RecordBatch, seeds: Seeds, places: Any) -> tuple[pa.RecordBatch, Seeds]:
    some = pa.concat_batches([batch.slice(place, 1) for place in places])
    return some, Seeds(seeds.values[places], seeds.rows[places], seeds.augment)
