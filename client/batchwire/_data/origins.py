"""Asking the servers where rows come from."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire._data.measures import Measure
from batchwire._data.remote import DatasetSource
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.order.picks import Picks
from batchwire_proto.origins import MEASURE, ORIGINS, lines

# A server that lacks the measure refuses this column, in place of sending the rows.
_ORIGINS = Measure(MEASURE, pa.field(MEASURE, ORIGINS))


def origins(
    parts: Sequence[DatasetSource], orders: Sequence[pb.Order], picks: Picks, options: ReadOptions
) -> pa.Table:
    """The `index`, `dataset`, `file` and `row` of each picked row, or of each of its documents."""
    # Only draws depend on an order, by its seed and its epoch.
    orders = [pb.Order(seed=order.seed, epoch=order.epoch) for order in orders]
    found = _ORIGINS.of([part.routing for part in parts], orders, picks, options)
    sources = np.zeros(len(picks), np.int64) if picks.sources is None else picks.sources
    return lines(found, pa.array([part.name for part in parts]).take(sources))
