"""Asking the servers where rows come from."""

import contextlib
import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire._core.meter import Meter
from batchwire._data import feeds, fetch
from batchwire._data.remote import DatasetSource
from batchwire._data.routing import Routing
from batchwire._net.endpoint import refuse_fork
from batchwire._net.options import ReadOptions
from batchwire._net.route import Segment
from batchwire._net.transports import choice
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.order.picks import Picks
from batchwire_proto.origins import MEASURE, ORIGINS, lines

_SCHEMA = pa.schema({MEASURE: ORIGINS})
_ROW_BYTES, _BUFFER_BYTES = 128, 32 * 2**20


def origins(
    parts: Sequence[DatasetSource], picks: Picks, order: pb.Order, seeds: Sequence[int]
) -> pa.Table:
    """The `index`, `dataset`, `file` and `row` of each picked row, or of each of its documents.

    Args:
        picks: What the plan of `order` gave. Its `sources` index `parts` and `seeds`.
    """
    refuse_fork()
    segments = [list(map(_measuring, part.routing.segments)) for part in parts]
    routing = Routing(segments, _SCHEMA, _ROW_BYTES)
    options = ReadOptions.without_loader(_BUFFER_BYTES, routing.count)
    fetching = fetch.Fetch(routing, order, seeds, options, follows_order=True)
    with contextlib.closing(fetching.frames(feeds.given(picks), Meter())) as frames:
        found = pa.chunked_array([frame.batch().column(0) for frame in frames], ORIGINS)
    sources = np.zeros(len(picks), np.int64) if picks.sources is None else picks.sources
    return lines(found.combine_chunks(), pa.array([part.name for part in parts]).take(sources))


def _measuring(segment: Segment) -> Segment:
    """A segment's rows as their origins, which no stage makes and no window holds."""
    source, found = copy.deepcopy(segment.source), segment.description
    # A server that lacks the measure refuses this column, in place of sending the rows.
    source.selection.columns[:], source.selection.shard.measure = [MEASURE], MEASURE
    source.types = ""
    shard = pb.Shard(index=found.shard.index)
    brief = pb.Description(rows=found.rows, row_bytes=_ROW_BYTES, shard=shard)
    transport = choice.named("grpc")
    return Segment(segment.replicas, brief, _SCHEMA, source, transport, None, segment.is_drawn)
