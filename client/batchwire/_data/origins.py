"""Asking the servers where rows come from."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire._core.meter import Meter
from batchwire._data import feeds, fetch
from batchwire._data.measures import measuring
from batchwire._data.remote import DatasetSource
from batchwire._data.routing import Routing
from batchwire._net.endpoint import refuse_fork
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.order.picks import Picks
from batchwire_proto.origins import MEASURE, ORIGINS, lines

# A server that lacks the measure refuses this column, in place of sending the rows.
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
    segments = [[measuring(s, MEASURE, _SCHEMA) for s in part.routing.segments] for part in parts]
    routing = Routing(segments, _SCHEMA, _ROW_BYTES)
    options = ReadOptions.without_loader(_BUFFER_BYTES, routing.count)
    # Only draws depend on the order, by its epoch and their source's seed.
    fetching = fetch.Fetch(routing, pb.Order(epoch=order.epoch), seeds, options, follows_order=True)
    with contextlib.closing(fetching.frames(feeds.given(picks), Meter())) as frames:
        found = pa.chunked_array([frame.batch().column(0) for frame in frames], ORIGINS)
    sources = np.zeros(len(picks), np.int64) if picks.sources is None else picks.sources
    return lines(found.combine_chunks(), pa.array([part.name for part in parts]).take(sources))
