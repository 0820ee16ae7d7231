"""Asking the servers for the lengths of rows, which grouping and `max_tokens` go by."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._data.measures import Measure
from batchwire._data.routing import Routing
from batchwire._data.source import Source
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.options import ReadOptions
from batchwire._net.route import Segment
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.errors import BatchwireError
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks

# A mixture goes through so small a dataset many times in a block, so all its lengths are kept.
_KEPT_UP_TO = 2**14
_SHARDS_AT_ONCE = 32


class Longest(NamedTuple):
    """The greatest served length of some rows, and text that names a row of that length."""

    length: int
    origin: str


def longest(source: Source, column: str) -> Longest:
    """The longest selected row in a column, drawn or not. It is (0, "") if there are no rows.

    Raises `OptionError` if the column has no lengths that `max_tokens` can go by.
    """
    cancellation = Cancellation()

    def ask(segment: Segment) -> Longest:
        selection = copy.deepcopy(segment.replicas.selection)
        selection.longest = column
        replicas = segment.replicas.of(selection)
        found = replicas.connect(Backoff(replicas.timeout, cancellation))
        if not found.HasField("longest"):
            raise BatchwireError(
                f"The server at {replicas} is too old for max_tokens. Upgrade the server."
            )
        return Longest(found.longest.length, found.longest.origin)

    with ThreadPoolExecutor(_SHARDS_AT_ONCE, "batchwire-longest") as pool:
        try:
            each = list(pool.map(ask, source.routing.segments))
        finally:
            cancellation.cancel()
    return max(each, key=lambda own: (own.length, bool(own.origin)))


def served_lengths(
    parts: Sequence[Source],
    orders: Sequence[pb.Order],
    picks: Picks,
    options: ReadOptions,
    *,
    alone: bool,
) -> Indices:
    """The items or samples that the picked rows have in the orders' `group_by`.

    Args:
        alone: The rows will not be read next.
    """
    # An older server would send the column itself, were it not told which types to have.
    kind, field = "served_lengths", pa.field(orders[0].group_by, pa.uint32())
    measure = Measure(kind, field, types=kind, precedes_rows=not alone)
    found = measure.of([part.routing for part in parts], orders, picks, options)
    return nesting.values(found, np.dtype(np.uint32)).astype(np.int64)


class Lengths:
    """Gives what grouping sorts the rows at some indices in an epoch by. It may count bytes."""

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
        measure = Measure("lengths", pa.field(order.group_by, pa.int64()), precedes_rows=True)
        found = measure.of([self._routing], [order], Picks(indices), self._options)
        return nesting.values(found, np.dtype(np.int64))
