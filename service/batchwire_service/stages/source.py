"""The `source` stage: the rows of a user's map-style dataset, by their numbers.

Seeding three generators costs several times what a simple row does. So a source that drew nothing
in its sample is read a frame at a time, by `__getitems__` if that gave the same rows. Such a frame
is kept only if the generators have not moved, which shows that seeds would have changed nothing.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.stages.base import Seeds, Upstream
from batchwire_service.stages.row_by_row import Digests, Maker, RowByRowStage, digests
from batchwire_service.user_code import generators
from batchwire_service.user_code.source import Source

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
        # `__getitems__` may pad a row to its neighbours in ways that the sample has not shown.
        ways = [_in_turn] if settings.row_schema else [_together, _in_turn]
        sample = self._learn(settings, upstream)
        (self._unseeded,) = upstream.call(self.title, self._find_unseeded, [(ways, sample)])

    def _makers(self, batch: pa.RecordBatch, augment: bool) -> Iterator[Maker]:
        look_up = self._source.open()[0].__getitem__
        return (partial(look_up, index) for index in batch.column(0).to_pylist())

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        if self._unseeded:
            rows = seeds.rows.tolist()
            made = self._without_seeds(self._unseeded, rows, self._layout.snapshot)
            if made is not None:
                return pa.RecordBatch.from_arrays(self._layout.columns(made), schema=self.schema)
            self._unseeded = None
        return super().__call__(batch, seeds)

    def _without_seeds(
        self, look_up: _Lookup, rows: list[int], keep: Callable[[Any], Any]
    ) -> list[Any] | None:
        """What `keep` makes of each row, or None if they must be made one by one."""
        dataset = self._source.open()[0]
        # Made singly, the row at fault fails again, and is named.
        with contextlib.suppress(BaseException):
            kept = generators.without_draws(lambda: list(map(keep, look_up(dataset, rows))))
            if kept and len(kept) == len(rows):
                return kept
        return None

    def _find_unseeded(self, ways: list[_Lookup], sample: dict[int, Digests]) -> _Lookup | None:
        """Code may read a generator's seed and draw nothing, so the rows are compared too."""

        def agrees(way: _Lookup, rows: list[int]) -> bool:
            return self._without_seeds(way, rows, digests) == [sample[row] for row in rows]

        # One row shows most sources that draw, and rows may be slow to make.
        return next((w for w in ways if agrees(w, [0]) and agrees(w, list(sample))), None)


def _together(dataset: Any, rows: list[int]) -> Any:
    return dataset.__getitems__(list(rows))


def _in_turn(dataset: Any, rows: list[int]) -> Iterator[Any]:
    return map(dataset.__getitem__, rows)
