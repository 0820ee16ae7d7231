"""The source behind a `Dataset`: one selection of one dataset, and its kind on whole servers."""

import copy
import functools
import hashlib
import logging
from abc import abstractmethod
from typing import Any, Self

import pyarrow as pa

from batchwire._core import arrow
from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import states
from batchwire._data.cursor import Cursor
from batchwire._data.source import Source
from batchwire._net.receiver import ReadOptions, Receiver, RowReceiver
from batchwire._net.replicas import Replicas
from batchwire._net.scheduler import Rests
from batchwire._net.transports import choice
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.steps import SAMPLED_ORDER_VERSION, Runs

log = logging.getLogger("batchwire")


class DatasetSource(Source[Cursor]):
    """The rows of one selection. A kind says only how they are received.

    Attributes:
        identity: What a loader's state holds of the data: the fingerprint, and any code's identity.
        stored_selection: What a loader's state holds of the choice of rows.
    """

    def __init__(
        self,
        found: pb.Description,
        schema: pa.Schema,
        selection: pb.Selection,
        compression: str | None,
    ) -> None:
        self.description, self.wire_schema, self.selection = found, schema, selection
        self.name = selection.dataset = found.dataset
        self.rows, self.fingerprint = found.rows, found.fingerprint
        self.identity = states.with_code(found.fingerprint, found.code)
        self.row_bytes, self.rows_at_once = found.row_bytes, found.rows_at_once
        self.stored_selection: dict[str, Any] = {}
        if text := selection.filters:
            short = text if len(text) <= 500 else hashlib.sha256(text.encode()).hexdigest()
            self.stored_selection["filters"] = short
        if selection.HasField("split"):
            self.stored_selection["split"] = f"{selection.split.start!r}:{selection.split.stop!r}"
        for option in ("weights", "balance"):
            if column := getattr(selection, option):
                self.stored_selection[option] = column
        self._compression = compression
        _pass_on_warnings(found)

    @abstractmethod
    def receiver(
        self, order: pb.Order, options: ReadOptions, meter: Meter, rests: Rests
    ) -> RowReceiver:
        """`order` completes the loader's own."""

    def plain(self) -> Self:
        """The same rows, each once and without augmentation. It connects when it is read."""
        other = copy.copy(self)
        other.selection = selection = copy.deepcopy(self.selection)
        selection.weights, selection.balance, selection.augment = "", "", False
        return other

    def cursor(self, selection: dict[str, Any], seed: int) -> Cursor:
        return Cursor(self.rows, self.identity, selection | self.stored_selection, seed)

    def frames(
        self, cursor: Cursor, options: ReadOptions, epoch: int, runs: list[Runs], meter: Meter
    ) -> Frames:
        order = pb.Order(seed=cursor.seed, epoch=epoch)
        return self.receiver(order, options, meter, {}).receive(runs)

    def _request(self, order: pb.Order, options: ReadOptions) -> pb.ReadRequest:
        request = pb.ReadRequest(order=order, compression=self._compression)
        request.MergeFrom(options.request)
        if self.selection.weights or self.selection.balance:
            request.order.version = SAMPLED_ORDER_VERSION
        return request


def _pass_on_warnings(found: pb.Description) -> None:
    """Logs what the server's own log says of the rows, which the trainer's owner may never see."""
    skipped = f'{found.skipped_rows:,} malformed row(s) are left out, under on_error = "skip".'
    for warning in [*found.recognised.warnings, *[skipped] * bool(found.skipped_rows)]:
        _warn_once(found.dataset, warning)


@functools.cache
def _warn_once(name: str, warning: str) -> None:
    log.warning("Dataset %r: %s", name, warning)


class ReplicatedSource(DatasetSource):
    """Reads from any of the servers that each have all rows, and work out the order."""

    def __init__(
        self,
        replicas: Replicas,
        found: pb.Description,
        compression: str | None,
        transport: Transport,
    ) -> None:
        replicas.measure_round_trip()
        choice.check(transport, replicas.live)
        super().__init__(found, arrow.read_schema(found.schema), replicas.selection, compression)
        self.servers, self._transport = [replicas], transport

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} at {self.servers[0]}, {self.rows} rows>"

    def plain(self) -> Self:
        other = super().plain()
        other.servers = [self.servers[0].of(other.selection)]
        return other

    def receiver(
        self, order: pb.Order, options: ReadOptions, meter: Meter, rests: Rests
    ) -> RowReceiver:
        request = self._request(order, options)
        request.selection.CopyFrom(self.selection)
        request.fingerprint, request.types = self.fingerprint, self.description.types
        request.code = self.description.code
        known = self.servers[0], self._transport, self.description, self.wire_schema
        return Receiver(*known, request, options, meter, rests)
