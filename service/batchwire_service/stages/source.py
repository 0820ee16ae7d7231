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

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import keyed_runs
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.stages.base import Seeds, Upstream
from batchwire_service.stages.row_by_row import Digests, Maker, RowByRowStage
from batchwire_service.user_code import generators
from batchwire_service.user_code.source import PythonSource
from batchwire_service.user_code.values import digests

T = TypeVar("T")

# Quick rows are copied many at once. A slow one may be a view of something large, and is not held.
_ROWS_HELD, _QUICK_SECONDS = 256, 200e-6
_ROWS_COMPARED = 8

# Gives a dataset's rows at some indices.
_Lookup = Callable[[Any, list[int]], Iterable[Any]]


class SourceStage(RowByRowStage):
    """Looks rows up in the dataset that each worker has made."""

    name = "source"
    _code: PythonSource

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        arguments = json.loads(json.dumps(settings.source_args or None, default=str))
        name = self._name_code(settings, arguments)
        self._code = PythonSource(name, settings.source_args, upstream.table.stored.rows)
        sample = self._learn(settings, upstream)
        ways: list[_Lookup] = [_held, _in_turn] if self.row_seconds < _QUICK_SECONDS else [_in_turn]
        # `__getitems__` may pad a row to its neighbours in ways that the sample has not shown.
        ways = ways if settings.row_schema else [_together, *ways]
        (self._unseeded,) = upstream.call(self.title, self._find_unseeded, [(ways, sample)])
        upstream.call(self.title, self._check_set_epoch, [upstream.sample(_ROWS_COMPARED)])

    def follows_epoch(self, *, augment: bool, shuffle: bool) -> bool:
        """A source's seeds always follow the epoch, as they would under `DataLoader`."""
        return True

    def _makers(self, batch: pa.RecordBatch, seeds: Seeds) -> Iterator[Maker]:
        for epoch, rows in _by_epoch(seeds):
            look_up = self._code.at_epoch(epoch).__getitem__
            yield from (partial(look_up, row) for row in rows)

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        if self._unseeded and (made := self._without_seeding(self._unseeded, seeds)):
            return pa.concat_batches(made) if len(made) > 1 else made[0]
        self._unseeded = None
        return super().__call__(batch, seeds)

    def _without_seeding(self, look_up: _Lookup, seeds: Seeds) -> list[pa.RecordBatch] | None:
        """Makes the rows in chunks. Gives None if they must be seeded and made one by one."""

        def chunks(dataset: Any, rows: list[int]) -> list[pa.RecordBatch]:
            runs = (rows[at : at + _ROWS_HELD] for at in range(0, len(rows), _ROWS_HELD))
            return [self._chunk(look_up(dataset, run), run) for run in runs]

        made = []
        for epoch, rows in _by_epoch(seeds):
            if not (own := _without_seeds(partial(chunks, self._code.at_epoch(epoch), rows))):
                return None
            made += own
        return made

    def _check_set_epoch(self, batch: pa.RecordBatch, rows: Indices) -> None:
        """Raises if an epoch's rows depend on earlier epochs, which differ between workers."""
        if not self._code.has_epochs() or not self._is_reproducible:
            return
        seeds = Seeds.fixed(self.name, rows)
        before = self._digests(batch, seeds)
        self._code.at_epoch(1)
        if self._digests(batch, seeds) != before:
            raise DataError(
                f"The rows of {self.title} after set_epoch(0) depend on earlier calls, so its "
                "workers would disagree. Let set_epoch work from the epoch alone, as by shuffling "
                "a fresh list."
            )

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
        """The fastest way that draws nothing and gives the sample's rows, if there is one.

        Code may read a generator's seed without drawing, which only comparing the rows shows.
        """
        dataset = self._code.at_epoch(0)

        def agrees(way: _Lookup, rows: list[int]) -> bool:
            found = _without_seeds(lambda: list(map(digests, way(dataset, rows))))
            return found == [sample[row] for row in rows]

        # One row shows most sources that draw, and rows may be slow to make.
        return next((w for w in ways if agrees(w, [0]) and agrees(w, list(sample))), None)


def _by_epoch(seeds: Seeds) -> Iterator[tuple[int, list[int]]]:
    """The runs of rows that are of one epoch. In a mixture, a frame may cross an epoch's end."""
    epochs = np.zeros_like(seeds.rows) if seeds.epochs is None else seeds.epochs
    return ((epoch, rows.tolist()) for epoch, rows in keyed_runs(epochs, seeds.rows))


def _without_seeds(make: Callable[[], T]) -> T | None:
    """Gives `make()`, or None if it draws or fails. The slow path then names a failing row."""
    with contextlib.suppress(BaseException):
        return generators.without_draws(make)
    return None


def _together(dataset: Any, rows: list[int]) -> Any:
    return dataset.__getitems__(list(rows))


def _held(dataset: Any, rows: list[int]) -> list[Any]:
    """Makes all rows before any is copied. Gives none if the source has overwritten the first."""
    before = digests(first := dataset[rows[0]])
    made = [first, *map(dataset.__getitem__, rows[1:])]
    return made if digests(first) == before else []


def _in_turn(dataset: Any, rows: list[int]) -> Iterator[Any]:
    return map(dataset.__getitem__, rows)
