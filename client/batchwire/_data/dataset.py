"""`Dataset`, a selection of a server's dataset, and the source behind it."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from batchwire._core import checks
from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data.cursor import Cursor
from batchwire._data.source import BaseDataset, Source
from batchwire._net.backoff import Backoff
from batchwire._net.receiver import ReadOptions, Receiver
from batchwire._net.replicas import Replicas
from batchwire._net.security import Security, Tls
from batchwire._net.transports import choice
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import filters as filter_form
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import CODECS
from batchwire_proto.steps import Runs


class Dataset(BaseDataset):
    """One of a server's datasets. It holds no rows: give it to a `Loader`.

    It connects when it is made, and waits for a server that is starting or preparing.

    Args:
        address: The server's gRPC address, as `host:port`, or a list of them. The loader reads
            from all at once, and from every address that a name resolves to.
        name: The dataset's name. Optional if the server has only one.
        columns: The columns to send, in this order. The default is all.
        filters: Keep the rows that pass these, in the tuple form of `pyarrow.parquet`.
        split: Keep a stable random part: `(0.0, 0.9)` is nine tenths, and `(0.9, 1.0)` the rest.
        row_ids: Add an int64 `row_id`: the index in the unfiltered dataset, or of the packed row.
        augment: Apply the server's random steps, such as crops and flips.
        token: The server's token. Defaults to that in `BATCHWIRE_TOKEN_FILE` or `BATCHWIRE_TOKEN`.
        tls: True to trust the public authorities, the path of a CA certificate, or for mutual TLS
            a dict of the paths `ca`, `cert` and `key`.
        compression: "lz4" or "zstd", for a link that is slower than the server.
        transport: How rows travel. "auto" takes shared memory on one host, else the server's plain
            socket if it has one, else gRPC. Any other is used alone, or is an error.
        timeout: Seconds to keep trying a server that does not answer, now or in an epoch.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        name: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        filters: Sequence[Any] | None = None,
        split: tuple[float, float] | None = None,
        row_ids: bool = False,
        augment: bool = False,
        token: str | None = None,
        tls: Tls = None,
        compression: Literal["lz4", "zstd"] | None = None,
        transport: Literal["auto", "grpc", "socket", "shared_memory"] = "auto",
        timeout: float = 60,
    ) -> None:
        if compression is not None and compression not in CODECS:
            raise OptionError(f"compression must be 'lz4', 'zstd' or None, not {compression!r}.")
        if not isinstance(name, str | None) or not (name or "").isprintable():
            raise OptionError(f"name must be a dataset's name, not {name!r}.")
        wanted = None if columns is None else checks.names("columns", columns)
        if wanted == []:
            raise OptionError("columns is empty. Name at least one, or leave it out to get all.")
        selection = pb.Selection(
            dataset=name,
            columns=wanted,
            filters=None if filters is None else filter_form.encode(filters),
            split=_split(split),
            row_ids=checks.flag("row_ids", row_ids),
            augment=checks.flag("augment", augment),
        )
        replicas = Replicas(address, Security(token, tls), timeout, selection)
        super().__init__(RemoteSource(replicas, compression, choice.named(transport)))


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
        self.wire_schema = pa.ipc.read_schema(pa.py_buffer(found.schema))
        self.servers = [replicas]
        self.selection = replicas.selection
        self.stored_selection: dict[str, Any] = {}
        if text := self.selection.filters:
            short = text if len(text) <= 500 else hashlib.sha256(text.encode()).hexdigest()
            self.stored_selection["filters"] = short
        if self.selection.HasField("split"):
            split = self.selection.split
            self.stored_selection["split"] = f"{split.start!r}:{split.stop!r}"
        self._compression, self._transport = compression, transport

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} at {self.servers[0]}, {self.rows} rows>"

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
        described = self.description, self.wire_schema
        return Receiver(self.servers[0], self._transport, *described, request, options, meter)


def _split(given: Any) -> pb.Split | None:
    if given is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        start, stop = given
        if 0 <= start <= stop <= 1:
            return None if (start, stop) == (0, 1) else pb.Split(start=start + 0.0, stop=stop)
    raise OptionError(f"split must be a range within 0 to 1, such as (0.0, 0.9), not {given!r}.")


def served_names(address: str, tls: Tls, timeout: float) -> list[str]:
    return Replicas(address, Security(None, tls), timeout, pb.Selection()).names()
