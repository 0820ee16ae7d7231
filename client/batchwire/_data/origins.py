"""Asking the servers where rows come from."""

import numpy as np
import pyarrow as pa

from batchwire._data.course import RankBatch
from batchwire._data.measures import Measure
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.origins import MEASURE, ORIGINS, lines

# A server that lacks the measure refuses this column, in place of sending the rows.
_ORIGINS = Measure(MEASURE, pa.field(MEASURE, ORIGINS))


def origins(batch: RankBatch) -> pa.Table:
    """The `index`, `dataset`, `file` and `row` of each row of a batch, or of each document."""
    cursor, epoch, _, picks = batch
    parts, options = cursor.source.parts, ReadOptions.without_loader(cursor.source.routing.count)
    # Only draws depend on an order, by its seed and its epoch.
    orders = [pb.Order(seed=order.seed, epoch=order.epoch) for order in cursor.orders(epoch)]
    found = _ORIGINS.of([part.routing for part in parts], orders, picks, options)
    sources = np.zeros(len(picks), np.int64) if picks.sources is None else picks.sources
    return lines(found, pa.array([part.name for part in parts]).take(sources))
