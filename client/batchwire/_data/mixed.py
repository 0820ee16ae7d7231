"""The source behind a `Mixture`: the rows of several datasets, in the blend's order."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import feeds, fetch, joined_schema
from batchwire._data.mixture_cursor import MixtureCursor
from batchwire._data.remote import DatasetSource
from batchwire._data.routing import Routing
from batchwire._data.source import Source
from batchwire._net.options import ReadOptions
from batchwire_proto.errors import BatchwireError
from batchwire_proto.order.mixed import Mixed, whole_weights
from batchwire_proto.steps import Runs


class MixedSource(Source[MixtureCursor]):
    """Draws by weight from several datasets, each of which runs on through its own epochs."""

    def __init__(
        self, parts: Sequence[DatasetSource], weights: Sequence[float], rows: int, *, is_sum: bool
    ) -> None:
        """`is_sum` says that `rows` was not given, and so follows the lengths of the parts."""
        self.parts, self._weights, self.rows = parts, whole_weights(weights), rows
        self._given = weights, is_sum
        self.name = " + ".join(part.name for part in parts)
        self.fingerprint = self.identity = joined_fingerprint(part.fingerprint for part in parts)
        row_bytes = np.average([part.routing.row_bytes for part in parts], weights=self._weights)
        segments = [part.routing.segments for part in parts]
        self.routing = Routing(segments, joined_schema.of_mixture(parts), float(row_bytes))

    def __repr__(self) -> str:
        return f"<Mixture of {len(self.parts)} datasets, {self.rows} rows an epoch>"

    def over(self, parts: Sequence[DatasetSource], selection: Any) -> "MixedSource":
        """This mixture over earlier snapshots of its parts, given the `selection` of a state."""
        if list(parts) == list(self.parts):
            return self
        weights, is_sum = self._given
        rows = (
            selection.get("rows_per_epoch") if is_sum and isinstance(selection, Mapping) else None
        )
        is_valid = isinstance(rows, int) and 0 < rows <= self.rows
        return MixedSource(parts, weights, rows if rows and is_valid else self.rows, is_sum=is_sum)

    def cursor(self, selection: dict[str, Any], seed: int) -> MixtureCursor:
        return MixtureCursor(self, self._weights, selection, seed)

    def frames(
        self,
        cursor: MixtureCursor,
        options: ReadOptions,
        epoch: int,
        runs: list[Runs],
        meter: Meter,
    ) -> Frames:
        # The blend counts from the start of the whole run, and not of an epoch.
        runs = [run._replace(start=run.start + epoch * self.rows) for run in runs]
        if runs and min(cursor.blend.used(runs[0].start)) < 0:
            raise BatchwireError("That position is before the mixture's weights last changed.")
        order, seeds, plans = options.request.order, [], []
        for number, part in enumerate(self.parts):
            own = copy.copy(order)
            own.seed = cursor.seed_of(number)
            seeds.append(own.seed)
            plans.append(part.plan(own, options))
        most = min(part.block_rows(options.request) for part in self.parts)
        with_epochs = any(segment.follows_epoch for segment in self.routing.segments)
        feed = feeds.Planner(Mixed(cursor.blend, plans, with_epochs), runs, options, most)
        fetching = fetch.Fetch(self.routing, order, seeds, options, follows_order=True)
        yield from fetching.frames(feed, meter)


def joined_fingerprint(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:32]
