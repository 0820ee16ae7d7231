"""Asking for a measure of rows, such as their lengths, in place of the rows."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence

import pyarrow as pa

from batchwire._core.meter import Meter
from batchwire._data import feeds
from batchwire._data.fetch import Fetch
from batchwire._data.routing import Routing
from batchwire._net.options import ReadOptions
from batchwire._net.route import Segment
from batchwire._net.transports import choice
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.order.picks import Picks


@dataclasses.dataclass(frozen=True)
class Measure:
    """One value for each row, which servers give as the column `field`.

    Attributes:
        types: What a server must say of the measure's types, if anything.
        precedes_rows: The rows will be read next, so stream mode fills one window for both.
    """

    kind: str
    field: pa.Field
    types: str = ""
    precedes_rows: bool = False

    def of(
        self,
        parts: Sequence[Routing],
        orders: Sequence[pb.Order],
        picks: Picks,
        options: ReadOptions,
    ) -> pa.Array:
        """The values of the picked rows, given the routing and the order of each source."""
        segments = [list(map(self._measuring, part.segments)) for part in parts]
        routing = Routing(segments, pa.schema([self.field]), 8)
        request = pb.ReadRequest(trainer=options.request.trainer)
        fetching = Fetch(routing, orders, dataclasses.replace(options, request=request))
        with contextlib.closing(fetching.frames(feeds.given(picks), Meter())) as frames:
            return pa.concat_arrays([frame.batch().column(0) for frame in frames])

    def _measuring(self, segment: Segment) -> Segment:
        """A segment's rows as their values. So few bytes come over gRPC, with no new connection."""
        source, found = copy.deepcopy(segment.source), segment.description
        following = segment.schema.names[: len(segment.schema) - source.selection.row_ids]
        source.selection.columns[:] = [self.field.name, *following * self.precedes_rows]
        source.selection.shard.measure, source.types = self.kind, self.types
        brief = pb.Description(rows=found.rows, row_bytes=8, shard={"index": found.shard.index})
        if found.HasField("row_groups"):
            brief.row_groups.SetInParent()
        schema, transport = pa.schema([self.field]), choice.named("grpc")
        return Segment(segment.replicas, brief, schema, source, transport, None, segment.is_drawn)
