"""The source behind a `Dataset`: one selection of one dataset, on any servers."""

import copy
import dataclasses
import functools
import hashlib
import logging
from typing import Self

import numpy as np

from batchwire._core import arrow
from batchwire._data import states
from batchwire._data.lengths import Lengths
from batchwire._data.routing import Routing
from batchwire._data.source import Source
from batchwire._net.options import ReadOptions
from batchwire._net.replicas import Replicas
from batchwire._net.route import Segment
from batchwire._net.transports import choice
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import splits
from batchwire_proto.order import grouped
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.picks import Plan
from batchwire_proto.order.plan import Extent, plan_of
from batchwire_proto.order.windowed import GroupSizes

log = logging.getLogger("batchwire")


class DatasetSource(Source):
    """The rows of one selection.

    Args:
        found: Describes all of its rows, also if they lie on shards.
        where: Names its servers, for messages.
        draws: The draws of `weights` or `balance`, unless the servers make them.
    """

    def __init__(
        self,
        found: pb.Description,
        selection: pb.Selection,
        routing: Routing,
        where: str,
        draws: Draws | None = None,
    ) -> None:
        self.description, self.selection, self.routing = found, selection, routing
        self._where, self._draws = where, draws
        self.name = selection.dataset = found.dataset
        self.rows, self.fingerprint = found.rows, found.fingerprint
        self.identity = states.with_code(found.fingerprint, found.code)
        self.stored_selection = {}
        if text := selection.filters:
            short = text if len(text) <= 500 else hashlib.sha256(text.encode()).hexdigest()
            self.stored_selection["filters"] = short
        if selection.HasField("split"):
            self.stored_selection["split"] = f"{selection.split.start!r}:{selection.split.stop!r}"
        if split_by := splits.column(selection):
            self.stored_selection["split_by"] = split_by
        for option in ("weights", "balance"):
            if column := getattr(selection, option):
                self.stored_selection[option] = column
        _pass_on_warnings(found)

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} {self._where}, {self.rows} rows>"

    def plain(self) -> Routing:
        """The routing of the same rows, each once and without augmentation."""

        def undrawn(given: pb.Selection) -> pb.Selection:
            selection = copy.deepcopy(given)
            selection.weights, selection.balance, selection.augment = "", "", False
            return selection

        def plain(segment: Segment) -> Segment:
            source = copy.deepcopy(segment.source)
            source.selection.CopyFrom(undrawn(source.selection))
            replicas = segment.replicas.of(undrawn(segment.replicas.selection))
            return dataclasses.replace(segment, replicas=replicas, source=source, is_drawn=False)

        routing = self.routing
        return Routing([list(map(plain, routing.segments))], routing.schema, routing.row_bytes)

    @property
    def parts(self) -> list[Self]:  # type: ignore[override]
        return [self]

    @property
    def is_drawn(self) -> bool:
        return bool(self.selection.weights or self.selection.balance)

    def group_sizes(self) -> GroupSizes | None:
        """In stream mode, the sizes of the row groups."""
        found = self.description
        return GroupSizes.from_message(found.row_groups) if found.HasField("row_groups") else None

    def plan(self, order: pb.Order, options: ReadOptions) -> Plan:
        """The plan of an order. If the order groups rows, `options` are for reading lengths."""
        lengths = Lengths(self.routing, self.rows, order, options)
        extent = Extent(self.rows, lengths, self.group_sizes(), self._draws)
        return plan_of(order, extent, options.cancellation.check)

    def grouped_rows(self, request: pb.ReadRequest) -> int:
        """The most of a rank's rows to group at once, which needs all ranks' lengths."""
        positions, groups = grouped.ROWS_AT_ONCE, self.description.row_groups
        if weight := int(np.frombuffer(groups.weights, "<i8").sum()):
            # Lengths from far ahead would fill windows too early.
            positions = min(positions, self.rows * groups.window_bytes // weight // 4)
        return max(1, request.batch_size, positions // request.trainer.world_size)


def segment_of(
    replicas: Replicas, found: pb.Description, compression: str | None, transport: Transport
) -> Segment:
    """The segment of replicas that have just described it. Raises if `transport` cannot be had."""
    replicas.measure_round_trip()
    # From here on the servers may gain files, and still give these rows.
    replicas.selection.snapshot = found.fingerprint
    choice.check(transport, replicas.live)
    source = pb.Source(
        selection=replicas.selection,
        fingerprint=found.fingerprint,
        types=found.types,
        code=found.code,
    )
    return Segment(replicas, found, arrow.read_schema(found.schema), source, transport, compression)


def _pass_on_warnings(found: pb.Description) -> None:
    """Logs what the server's own log says of the rows, which the trainer's owner may never see."""
    skipped = f'{found.skipped_rows:,} malformed row(s) are left out, under on_error = "skip".'
    for warning in [*found.recognised.warnings, *[skipped] * bool(found.skipped_rows)]:
        _warn_once(found.dataset, warning)


@functools.cache
def _warn_once(name: str, warning: str) -> None:
    log.warning("Dataset %r: %s", name, warning)
