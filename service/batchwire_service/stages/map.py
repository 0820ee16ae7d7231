"""The `map` stage: the user's own function of one stored row."""

import copy
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.stages.base import Upstream
from batchwire_service.stages.row_by_row import Digests, Maker, RowByRowStage
from batchwire_service.user_code import functions, generators, stored_values, values
from batchwire_service.user_code.learning import Known


class MapStage(RowByRowStage):
    """Calls the function with each row, as a dict of NumPy values that it may change."""

    name = "map"

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        self._function, version = str(settings.map), settings.map_version
        self.fingerprint = [self._function, None if version is None else str(version)]
        self.title = f"the map {self._function}"
        # Frames may have lost them, and the function must get the same values from every one.
        self._stats = {field.name: stats_of(field) for field in upstream.schema}
        self._learn(settings, upstream)
        self.schema = upstream.labelled(self.schema)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker imports it as it loads a call, when the pool allows it longer than for rows."""
        vars(self).update(state)
        generators.seed_for_setup()
        functions.with_augment(self._function, self.name, False)

    def _columns(self, batch: pa.RecordBatch) -> dict[str, Any]:
        return {name: stored_values.values(batch[name], its) for name, its in self._stats.items()}

    def _makers(self, batch: pa.RecordBatch, augment: bool) -> Iterator[Maker]:
        function = functions.with_augment(self._function, self.name, augment)
        columns = self._columns(batch).items()

        def maker(at: int) -> Maker:
            return lambda: function({name: copy.deepcopy(each[at]) for name, each in columns})

        return map(maker, range(len(batch)))

    def _passed_on(self, batch: pa.RecordBatch, made: list[Digests]) -> dict[str, Known]:
        """A column that comes back unchanged may have any null or length that is stored."""
        known: dict[str, Known] = {}
        for name, column in self._columns(batch).items():
            given = [list(values.digests(value, name)) for value in column]
            back = [[each for each in row if f"{each[0]}.".startswith(f"{name}.")] for row in made]
            if given == back and any(given):
                known.update(stored_values.known(name, batch[name].type, self._stats[name]))
        return known
