"""The base of `source` and `map`, whose code makes one row at a time.

Seeded global generators need a process to themselves, so all but `_learn` runs in a worker.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from batchwire_proto.code_identity import CodeIdentity
from batchwire_proto.column_stats import BARE_KEY
from batchwire_service.config.code import Declared
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError, RowError
from batchwire_service.stages.base import Seeds, Upstream
from batchwire_service.stages.users import UsersStage
from batchwire_service.user_code import functions, generators, identity, learning, modules, values
from batchwire_service.user_code.layouts import RecordLayout
from batchwire_service.user_code.learning import Known
from batchwire_service.user_code.source import PythonSource
from batchwire_service.user_code.values import MisfitError, declaration

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAMPLE_ROWS, _ROWS_MADE_TWICE = 64, 16

# Makes one row.
Maker = Callable[[], object]
# The dotted key and the hash of each value in a row.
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
    _code: functions.UserFunction | PythonSource

    def _makers(self, batch: pa.RecordBatch, seeds: Seeds) -> Iterable[Maker]:
        raise NotImplementedError

    def _passed_on(self, batch: pa.RecordBatch, made: list[Digests]) -> dict[str, Known]:
        """What is known of the keys that the rows `made` took unchanged from `batch`."""
        return {}

    def _learn(self, settings: DatasetSettings, upstream: Upstream) -> dict[int, Digests]:
        """Learns the schema and the identity from a sample. Gives the sample's digests, by row."""
        if not upstream.table.rows:
            raise DataError(f"There are no rows, so {self.title} has none to learn a schema from.")
        upstream.workers.allow(settings.transform_workers)
        sample, rows = upstream.sample(_SAMPLE_ROWS)
        self._inputs = sample.schema.names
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

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        snapshots = self._each(self._layout.snapshot, batch, seeds)
        return pa.RecordBatch.from_arrays(self._layout.columns(snapshots), schema=self.schema)

    def _each(self, use: Callable[[Any], T], batch: pa.RecordBatch, seeds: Seeds) -> list[T]:
        """Makes each row under the global generators, seeded for it, and gives `use(row)`.

        `use` may run users' code too, as it does with a lazy image.
        """
        generators.use_one_thread()
        results, makers = [], self._makers(batch, seeds)
        for row, seed, make in zip(seeds.rows.tolist(), seeds.values.tolist(), makers, strict=True):
            generators.seed(seed)
            try:
                results.append(use(make()))
            except BaseException as error:
                raise self._row_failure(row, error) from None
        return results

    def _row_failure(self, row: int, error: BaseException) -> RowError:
        if isinstance(error, MisfitError):
            return RowError(row, f"{self.title} {error}")
        log.error("On row %d, %s failed.", row, self.title, exc_info=error)
        problem = f"{self.title} {functions.raised(error)}"
        return RowError(row, f"{problem.rstrip('.')}. The server's log has the traceback.")

    def _digests(self, batch: pa.RecordBatch, seeds: Seeds) -> list[Digests]:
        return self._each(values.digests, batch, seeds)

    def _study(
        self, batch: pa.RecordBatch, seeds: Seeds, said: Mapping[str, Declared]
    ) -> _RowStudy:
        """Makes the sample's rows, and learns their layout. `said` is the `row_schema`."""
        rows, began = seeds.rows.tolist(), time.perf_counter()
        numbers = iter(rows)

        def outline(row: Any) -> tuple[Any, Digests, str, float]:
            nonlocal began
            seconds = time.perf_counter() - began
            found = values.hollow(row), values.digests(row), identity.signature(row, next(numbers))
            began = time.perf_counter()
            return *found, seconds

        outlines = self._each(outline, batch, seeds)
        hollows, made, signatures, seconds = map(list, zip(*outlines, strict=True))
        known = self._passed_on(batch, made) | {key: Known.of(each) for key, each in said.items()}
        try:
            layout = learning.learn(hollows, known)
        except MisfitError as error:
            raise DataError(f"In its sample, {self.title} {error}") from None
        if not layout.members:
            raise RowError(rows[0], f"{self.title} gave an empty dict. Give it a key.")
        sizes = []
        for row, hollow in zip(rows, hollows, strict=True):
            try:
                sizes.append(layout.array([layout.snapshot(hollow)]).nbytes)
            except Exception as error:
                raise self._row_failure(row, error) from None
        costs = float(np.mean(sizes)), float(np.median(seconds))
        code = identity.of(self.name, self._code.name, self._code.roots(), signatures)
        return _RowStudy(layout, *costs, made, code, not self._code.takes_augment, modules.Texts())


def _some(batch: pa.RecordBatch, seeds: Seeds, places: Any) -> tuple[pa.RecordBatch, Seeds]:
    return pa.concat_batches([batch.slice(place, 1) for place in places]), seeds.take(places)
