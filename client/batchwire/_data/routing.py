"""`Routing`: which route has each row of some sources."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire._net.route import Route, Segment
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting, scatter
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks

# Every call names all the segments of its route, filters included.
_MAX_NAMING_BYTES = 2**17


class Routing:
    """Divides the rows of some sources, each of which is a list of segments, among routes.

    Attributes:
        schema: Holds the rows of every source.
        is_alike: Every route sends just the columns and types of `schema`.
    """

    def __init__(
        self, sources: Sequence[Sequence[Segment]], schema: pa.Schema, row_bytes: float
    ) -> None:
        self.schema, self.row_bytes = schema, max(1, row_bytes)
        self.segments = segments = [segment for source in sources for segment in source]
        columns = schema.names, schema.types
        self.is_alike = all((s.schema.names, s.schema.types) == columns for s in segments)
        counts = np.array(list(map(len, sources)))
        self._owners = np.repeat(np.arange(len(sources)), counts).tolist()
        # All segments lie end to end, from these indices.
        self._starts = nesting.offsets_of(np.array([each.description.rows for each in segments]))
        self._source_starts = self._starts[nesting.offsets_of(counts)]
        self._groups = _grouped(segments)
        self._routes, self._members = np.empty((2, len(segments)), np.int64)
        for number, group in enumerate(self._groups):
            self._routes[group], self._members[group] = number, np.arange(len(group))

    @property
    def count(self) -> int:
        return len(self._groups)

    def routes(self, seeds: Sequence[int], common: pb.ReadRequest) -> list[Route]:
        """The routes of one pass, given the seed of each source."""
        segments, owners = self.segments, self._owners
        return [
            Route([segments[at] for at in group], [seeds[owners[at]] for at in group], common)
            for group in self._groups
        ]

    def divide(self, picks: Picks) -> Iterator[tuple[int, Indices | None, Picks]]:
        """Divides picks among routes: each one's number, its rows' places and its own picks.

        The places are None if the route has all the rows.
        """
        if len(self.segments) == 1:
            yield 0, None, replace(picks, sources=None)
            return
        indices, segments = picks.indices, picks.sources
        if segments is None or len(self.segments) >= len(self._source_starts):
            indices = indices if segments is None else indices + self._source_starts.take(segments)
            segments = self._starts.searchsorted(indices, "right") - 1
            indices = indices - self._starts.take(segments)
        own = Picks(indices, picks.laps, picks.places, self._members.take(segments))
        if self.count == 1:
            yield 0, None, own
            return
        for route, slots in scatter.slots_by_owner(self._routes.take(segments)):
            some = own if len(self._groups[route]) > 1 else replace(own, sources=None)
            yield (route, None, some) if len(slots) == len(own) else (route, slots, some[slots])


def _grouped(segments: Sequence[Segment]) -> list[list[int]]:
    """The numbers of the segments of each route."""
    groups: list[list[int]] = []
    latest: dict[object, tuple[list[int], int]] = {}
    for number, segment in enumerate(segments):
        key, own = segment.sharing_key(), segment.source.ByteSize()
        group, size = latest.get(key, ([], _MAX_NAMING_BYTES))
        if size + own > _MAX_NAMING_BYTES:
            group, size = [], 0
            groups.append(group)
        group.append(number)
        latest[key] = group, size + own
    return groups
