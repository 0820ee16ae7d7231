"""The `map` stage: the user's own function of one stored row."""

import copy
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.stages.base import Seeds, Upstream
from batchwire_service.stages.row_by_row import Digests, Maker, RowByRowStage
from batchwire_service.user_code import stored_values, values
from batchwire_service.user_code.functions import UserFunction
from batchwire_service.user_code.learning import Known


class MapStage(RowByRowStage):
    """Calls the function with each row, as a dict of NumPy values that it may change."""

    name = "map"
    _code: UserFunction

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        self._code = UserFunction(self._name_code(settings), self.name)
        # A frame may lack its columns' stats, which decide the values that the function gets.
        self._stats = {field.name: stats_of(field) for field in upstream.schema}
        self._learn(settings, upstream)
        self.schema = upstream.labelled(self.schema)

    def _columns(self, batch: pa.RecordBatch) -> dict[str, Any]:
        return {name: stored_values.values(batch[name], its) for name, its in self._stats.items()}

    def _makers(self, batch: pa.RecordBatch, seeds: Seeds) -> Iterator[Maker]:
        function = self._code.told(seeds.augment)
        columns = self._columns(batch).items()

        def maker(at: int) -> Maker:
            return lambda: function({name: copy.deepcopy(each[at]) for name, each in columns})

        return map(maker, range(len(batch)))

    def _passed_on(self, batch: pa.RecordBatch, made: list[Digests]) -> dict[str, Known]:
        """Finds the columns that come back unchanged, and so have the stored nulls and lengths."""
        known: dict[str, Known] = {}
        for name, column in self._columns(batch).items():
            given = [values.digests(value, name) for value in column]
            back = [[each for each in row if f"{each[0]}.".startswith(f"{name}.")] for row in made]
            if given == back and any(given):
                known.update(stored_values.known(name, batch[name].type, self._stats[name]))
        return known
