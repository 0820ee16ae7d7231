"""The `source` stage: the rows of a user's map-style dataset, by their numbers.

Seeding three generators costs several times what a simple row does. So a source that drew nothing
in its sample is read a frame at a time, by `__getitems__` if that gave the same rows. Such a frame
is kept only if the generators have not moved, which shows that seeds would have changed nothing.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.stages.base import Seeds, Upstream
from batchwire_service.stages.row_by_row import Digests, Maker, RowByRowStage, digests
from batchwire_service.user_code import generators
from batchwire_service.user_code.source import Source

T = TypeVar("T")

# Quick rows are copied many at once. A slow one may be a view of something large, and is not held.
_ROWS_HELD, _QUICK_SECONDS = 256, 200e-6

# Gives a dataset's rows at some indices.
_Lookup = Callable[[Any, list[int]], Iterable[Any]]


class SourceStage(RowByRowStage):
    """Looks rows up in the dataset that each worker has made."""

    name = "source"
    always_augments = True

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        name, version = str(settings.source), settings.source_version
        arguments = json.loads(json.dumps(settings.source_args or None, default=str))
        self.fingerprint = [name, arguments, None if version is None else str(version)]
        self.title = f"the source {name}"
        self._source = Source(name, settings.source_args, upstream.table.stored.rows)
        sample = self._learn(settings, upstream)
        ways: list[_Lookup] = [_held, _in_turn] if self.row_seconds < _QUICK_SECONDS else [_in_turn]
        # `__getitems__` may pad a row to its neighbours in ways that the sample has not shown.
        ways = ways if settings.row_schema else [_together, *ways]
        (self._unseeded,) = upstream.call(self.title, self._find_unseeded, [(ways, sample)])

    def _makers(self, batch: pa.RecordBatch, augment: bool) -> Iterator[Maker]:
        look_up = self._source.open()[0].__getitem__
        return (partial(look_up, index) for index in batch.column(0).to_pylist())

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        if look_up := self._unseeded:
            rows, dataset = seeds.rows.tolist(), self._source.open()[0]
            chunks = (rows[at : at + _ROWS_HELD] for at in range(0, len(rows), _ROWS_HELD))
            made = _without_seeds(lambda: [self._chunk(look_up(dataset, c), c) for c in chunks])
            if made:
                return pa.concat_batches(made) if len(made) > 1 else made[0]
            self._unseeded = None
        return super().__call__(batch, seeds)

    def _chunk(self, made: Iterable[Any], rows: list[int]) -> pa.RecordBatch:
        layout = self._layout
        if isinstance(made, list):
            columns = layout.columns_of(made)
        else:
            columns = layout.columns(list(map(layout.snapshot, made)))
        if len(columns[0]) != len(rows):
            raise IndexError
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def _find_unseeded(self, ways: list[_Lookup], sample: dict[int, Digests]) -> _Lookup | None:
        """Code may read a generator's seed and draw nothing, so the rows are compared too."""
        dataset = self._source.open()[0]

        def agrees(way: _Lookup, rows: list[int]) -> bool:
            found = _without_seeds(lambda: list(map(digests, way(dataset, rows))))
            return found == [sample[row] for row in rows]

        # One row shows most sources that draw, and rows may be slow to make.
        return next((w for w in ways if agrees(w, [0]) and agrees(w, list(sample))), None)


def _without_seeds(make: Callable[[], T]) -> T | None:
    """None if the rows must be made one by one. A row at fault then fails again, and is named."""
    with contextlib.suppress(BaseException):
        return generators.without_draws(make)
    return None


def _together(dataset: Any, rows: list[int]) -> Any:
    return dataset.__getitems__(list(rows))


def _held(dataset: Any, rows: list[int]) -> list[Any]:
    """A source that takes its buffers in turn may have written over the first row."""
    before = digests(first := dataset[rows[0]])
    made = [first, *map(dataset.__getitem__, rows[1:])]
    return made if digests(first) == before else []


def _in_turn(dataset: Any, rows: list[int]) -> Iterator[Any]:
    return map(dataset.__getitem__, rows)
