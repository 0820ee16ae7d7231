"""A selection of a server's dataset."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from batchwire._core import checks
from batchwire._net.backoff import Backoff
from batchwire._net.replicas import Replicas
from batchwire._net.security import Security, Tls
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import column_stats
from batchwire_proto import filters as filter_form
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import CODECS


class Dataset:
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
        timeout: float = 60,
    ) -> None:
        if compression is not None and compression not in CODECS:
            raise OptionError(f"compression must be 'lz4', 'zstd' or None, not {compression!r}.")
        self._compression = compression
        if not isinstance(name, str | None) or not (name or "").isprintable():
            raise OptionError(f"name must be a dataset's name, not {name!r}.")
        wanted = None if columns is None else checks.names("columns", columns)
        if wanted == []:
            raise OptionError("columns is empty. Name at least one, or leave it out to get all.")
        self._selection = pb.Selection(
            dataset=name,
            columns=wanted,
            filters=None if filters is None else filter_form.encode(filters),
            split=_split(split),
            row_ids=checks.flag("row_ids", row_ids),
            augment=checks.flag("augment", augment),
        )
        self._replicas = Replicas(address, Security(token, tls), timeout, self._selection)
        self._description = self._replicas.connect(Backoff(timeout))
        self._round_trip = self._replicas.round_trip()
        self._selection.dataset = self._description.dataset
        self._wire_schema = pa.ipc.read_schema(pa.py_buffer(self._description.schema))
        self._schema = column_stats.widened(self._wire_schema)
        self._row_bytes = self._description.row_bytes
        # Set if the server decodes or transforms rows, which may be slow however small they are.
        self._rows_at_once = self._description.rows_at_once

    @property
    def _stored_selection(self) -> dict[str, Any]:
        """What a loader's state holds of the choice of rows. Long filters are hashed."""
        stored: dict[str, Any] = {}
        if text := self._selection.filters:
            stored["filters"] = (
                text if len(text) <= 500 else hashlib.sha256(text.encode()).hexdigest()
            )
        if self._selection.HasField("split"):
            stored["split"] = f"{self._selection.split.start!r}:{self._selection.split.stop!r}"
        return stored

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the record batches that a `collate_fn` gets."""
        return self._schema

    @property
    def classes(self) -> dict[str, list[Any]]:
        """For each encoded column, the value that each code stands for."""
        return column_stats.classes(self._schema)

    @property
    def fingerprint(self) -> str:
        """A hash of the content, equal on every server that holds the same data."""
        return self._description.fingerprint

    def __len__(self) -> int:
        return self._description.rows

    def __repr__(self) -> str:
        return f"<Dataset {self._selection.dataset!r} at {self._replicas}, {len(self)} rows>"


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
