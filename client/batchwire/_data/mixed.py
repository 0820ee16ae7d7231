"""The source behind a `Mixture`: the rows of several datasets, in the blend's order."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwire._data import joined_schema
from batchwire._data.remote import DatasetSource
from batchwire._data.routing import Routing
from batchwire._data.source import Source
from batchwire._data.weighting import Schedule


class MixedSource(Source):
    """Draws by weight from several datasets, each of which runs on through its own epochs.

    Args:
        is_sum: `rows` was not given, and so follows the lengths of the parts.
    """

    def __init__(
        self, parts: Sequence[DatasetSource], schedule: Schedule, rows: int, *, is_sum: bool
    ) -> None:
        self.parts, self.schedule, self.rows, self._is_sum = parts, schedule, rows, is_sum
        self.name = " + ".join(part.name for part in parts)
        self.stored_selection = {"rows_per_epoch": rows}
        self.fingerprint = self.identity = joined_fingerprint(part.fingerprint for part in parts)
        row_bytes = np.average([part.routing.row_bytes for part in parts], weights=schedule[0][1])
        segments = [part.routing.segments for part in parts]
        self.routing = Routing(segments, joined_schema.of_mixture(parts), float(row_bytes))

    def __repr__(self) -> str:
        return f"<Mixture of {len(self.parts)} datasets, {self.rows} rows an epoch>"

    def over(self, parts: Sequence[DatasetSource], selection: Any) -> "MixedSource":
        """This mixture over earlier snapshots of its parts, given the `selection` of a state."""
        if list(parts) == list(self.parts):
            return self
        follows = self._is_sum and isinstance(selection, Mapping)
        rows = selection.get("rows_per_epoch") if follows else None
        rows = rows if isinstance(rows, int) and 0 < rows <= self.rows else self.rows
        return MixedSource(parts, self.schedule, rows, is_sum=self._is_sum)


def joined_fingerprint(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:32]
