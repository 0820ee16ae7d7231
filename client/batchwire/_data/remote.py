"""The source behind a `Dataset`: one selection, on any of its replicas."""

import copy
import hashlib
from typing import Any, Self

from batchwire._core import arrow
from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data.cursor import Cursor
from batchwire._data.source import Source
from batchwire._net.backoff import Backoff
from batchwire._net.receiver import ReadOptions, Receiver
from batchwire._net.replicas import Replicas
from batchwire._net.transports import choice
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.steps import SAMPLED_ORDER_VERSION, Runs


class RemoteSource(Source[Cursor]):
    """The rows of one selection. It connects when it is made.

    Attributes:
        stored_selection: What a loader's state holds of the choice of rows.
    """

    def __init__(self, replicas: Replicas, compression: str | None, transport: Transport) -> None:
        self.description = found = replicas.connect(Backoff(replicas.timeout))
        replicas.measure_round_trip()
        choice.check(transport, replicas.live)
        self.name = replicas.selection.dataset = found.dataset
        self.rows, self.fingerprint = found.rows, found.fingerprint
        self.row_bytes, self.rows_at_once = found.row_bytes, found.rows_at_once
        self.wire_schema = arrow.read_schema(found.schema)
        self.servers = [replicas]
        self.selection = replicas.selection
        self.stored_selection: dict[str, Any] = {}
        if text := self.selection.filters:
            short = text if len(text) <= 500 else hashlib.sha256(text.encode()).hexdigest()
            self.stored_selection["filters"] = short
        if self.selection.HasField("split"):
            split = self.selection.split
            self.stored_selection["split"] = f"{split.start!r}:{split.stop!r}"
        for option in ("weights", "balance"):
            if column := getattr(self.selection, option):
                self.stored_selection[option] = column
        self._compression, self._transport = compression, transport

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} at {self.servers[0]}, {self.rows} rows>"

    def plain(self) -> Self:
        """The same rows, each once and without augmentation. It connects when it is read."""
        other = copy.copy(self)
        other.selection = selection = copy.deepcopy(self.selection)
        selection.weights, selection.balance, selection.augment = "", "", False
        other.servers = [self.servers[0].of(selection)]
        return other

    def cursor(self, selection: dict[str, Any], seed: int) -> Cursor:
        return Cursor(self.rows, self.fingerprint, selection | self.stored_selection, seed)

    def frames(
        self, cursor: Cursor, options: ReadOptions, epoch: int, runs: list[Runs], meter: Meter
    ) -> Frames:
        return self.receiver(pb.Order(seed=cursor.seed, epoch=epoch), options, meter).receive(runs)

    def receiver(self, order: pb.Order, options: ReadOptions, meter: Meter) -> Receiver:
        """`order` completes the loader's own."""
        request = pb.ReadRequest(
            selection=self.selection,
            fingerprint=self.fingerprint,
            types=self.description.types,
            order=order,
            compression=self._compression,
        )
        request.MergeFrom(options.request)
        if self.selection.weights or self.selection.balance:
            request.order.version = SAMPLED_ORDER_VERSION
        described = self.description, self.wire_schema
        return Receiver(self.servers[0], self._transport, *described, request, options, meter)
