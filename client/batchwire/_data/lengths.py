"""Asking the servers for the lengths of rows, which grouping and `max_tokens` go by."""

import contextlib
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._core.meter import Meter
from batchwire._data import feeds, fetch
from batchwire._data.measures import measuring
from batchwire._data.routing import Routing
from batchwire._data.source import Source
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.options import ReadOptions
from batchwire._net.route import Segment
from batchwire_proto import batchwire_pb2 as pb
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


def longest(source: Source[Any], column: str) -> Longest:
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


class Lengths:
    """Gives the lengths in `order.group_by` of the rows at some indices in an epoch, as int64.

    Args:
        served: Count a list's items or a clip's samples, and refuse any other column. Otherwise
            the lengths only serve to sort by, and may be of bytes.
        alone: The rows will not be read next, so stream mode's windows need only this column.
    """

    def __init__(
        self,
        routing: Routing,
        rows: int,
        order: pb.Order,
        options: ReadOptions,
        *,
        served: bool = False,
        alone: bool = False,
    ) -> None:
        self._routing, self._rows, self._order, self._options = routing, rows, order, options
        self._served, self._alone = served, alone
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
        # A server refuses `group_by` without groups, though picks make no use of them.
        order.epoch, order.group_rows = epoch, order.group_rows or 1
        schema = pa.schema({order.group_by: pa.uint32() if self._served else pa.int64()})
        segments = [self._measuring(each, schema) for each in self._routing.segments]
        request = pb.ReadRequest(trainer=self._options.request.trainer)
        options = dataclasses.replace(self._options, request=request)
        fetching = fetch.Fetch(
            Routing([segments], schema, 8), order, [order.seed], options, follows_order=True
        )
        lengths, at = np.empty(len(indices), np.int64), 0
        with contextlib.closing(fetching.frames(feeds.given(Picks(indices)), Meter())) as frames:
            for frame in frames:
                lengths[at : at + frame.rows] = frame.batch().column(0).to_numpy()
                at += frame.rows
        return lengths

    def _measuring(self, segment: Segment, schema: pa.Schema) -> Segment:
        names = segment.schema.names[: len(segment.schema) - segment.source.selection.row_ids]
        kind = "served_lengths" if self._served else "lengths"
        # An older server would send the column itself, were it not told which types to have.
        return measuring(segment, kind, schema, [] if self._alone else names, kind * self._served)
