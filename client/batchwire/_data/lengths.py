"""Asking the servers for the lengths of rows, which grouping sorts by."""

import contextlib
import copy
import dataclasses

import numpy as np
import pyarrow as pa

from batchwire._core.meter import Meter
from batchwire._data import feeds, fetch
from batchwire._data.routing import Routing
from batchwire._net.options import ReadOptions
from batchwire._net.route import Segment
from batchwire._net.transports import choice
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks

# A mixture goes through so small a dataset many times in a block, so all its lengths are kept.
_KEPT_UP_TO = 2**14


class Lengths:
    """Gives the lengths in `order.group_by` of the rows at some indices in an epoch."""

    def __init__(self, routing: Routing, rows: int, order: pb.Order, options: ReadOptions) -> None:
        self._routing, self._rows, self._order, self._options = routing, rows, order, options
        self._all: Indices | None = None

    def __call__(self, epoch: int, indices: Indices) -> Indices:
        found = self._routing.segments[0].description
        # A draw is another row in each epoch, and a window must not be filled out of turn.
        if self._rows > _KEPT_UP_TO or found.sampled or found.HasField("row_groups"):
            return self._fetched(epoch, indices)
        if self._all is None:
            self._all = self._fetched(epoch, np.arange(self._rows))
        return self._all[indices]

    def _fetched(self, epoch: int, indices: Indices) -> Indices:
        order = copy.copy(self._order)
        order.epoch = epoch
        schema = pa.schema({order.group_by: pa.int64()})
        segments = [_measuring(each, schema) for each in self._routing.segments]
        request = pb.ReadRequest(trainer=self._options.request.trainer)
        options = dataclasses.replace(self._options, request=request)
        fetching = fetch.Fetch(
            Routing([segments], schema, 8), order, [order.seed], options, follows_order=True
        )
        with contextlib.closing(fetching.frames(feeds.given(Picks(indices)), Meter())) as frames:
            return np.concatenate([np.array(frame.batch().column(0)) for frame in frames])


def _measuring(segment: Segment, schema: pa.Schema) -> Segment:
    """A segment's rows as their lengths in the one column of `schema`.

    So few bytes are not worth a connection of their own, so they come over gRPC.
    """
    source, found = copy.deepcopy(segment.source), segment.description
    selection = source.selection
    names = segment.schema.names[: len(segment.schema) - selection.row_ids]
    selection.columns[:], selection.shard.measure = [*schema.names, *names], "lengths"
    source.types = ""
    brief = pb.Description(rows=found.rows, row_bytes=8, shard=pb.Shard(index=found.shard.index))
    return Segment(segment.replicas, brief, schema, source, choice.named("grpc"), None)
