"""`Dataset`, a selection of a server's dataset."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from batchwire._core import checks
from batchwire._data import summary
from batchwire._data.connecting import connect
from batchwire._data.remote import DatasetSource
from batchwire._data.rows import RowReader
from batchwire._data.source import BaseDataset
from batchwire._net.addresses import Addresses
from batchwire._net.security import Security, Tls
from batchwire._net.transports import choice
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import filters as filter_form
from batchwire_proto import splits
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import CODECS


class Dataset(BaseDataset):
    """One of a server's datasets. It holds no rows: give it to a `Loader`.

    It connects when it is made, and waits for a server that is starting or preparing. To look at
    the data, index it or iterate over it: that gives rows in their stored order, unaugmented.

    Args:
        address: The server's gRPC address, as `host:port`, or a list of them. The loader reads
            from all at once, and from every address that a name resolves to. They may be replicas,
            or all the shards of a dataset.
        name: The dataset's name. Optional if the server has only one.
        columns: The columns to send, in this order. The default is all.
        filters: Keep the rows that pass these, in the tuple form of `pyarrow.parquet`.
        split: Keep a stable random part: `(0.0, 0.9)` is nine tenths, and `(0.9, 1.0)` the rest.
        split_by: A column whose value decides a row's place in `split`, so that equal values stay
            together whatever files come and go. "row_id" is the row's number, as by default.
        weights: A number column. Each epoch draws rows in proportion to it, and keeps its length.
        balance: A column of classes. Each epoch draws every class equally often.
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

    _source: DatasetSource

    def __init__(
        self,
        address: str | Sequence[str],
        name: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        filters: Sequence[Any] | None = None,
        split: tuple[float, float] | None = None,
        split_by: str | None = None,
        weights: str | None = None,
        balance: str | None = None,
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
        if weights is not None and balance is not None:
            raise OptionError("weights and balance cannot be combined. Give one of them.")
        selection = pb.Selection(
            dataset=name,
            columns=wanted,
            filters=None if filters is None else filter_form.encode(filters),
            split=splits.message(_split(split), _column("split_by", split_by)),
            split_by=split_by,
            weights=_column("weights", weights),
            balance=_column("balance", balance),
            row_ids=checks.flag("row_ids", row_ids),
            augment=checks.flag("augment", augment),
        )
        addresses = Addresses(address, Security(token, tls), timeout)
        super().__init__(connect(addresses, selection, compression, choice.named(transport)))

    def __getitem__(self, index: int | Sequence[int] | slice) -> Any:
        """Those rows of the selection as one batch, on the CPU. One row has no batch dimension.

        `weights`, `balance` and `augment` do not apply. Without torch the values are NumPy's.
        """
        return self._reader.get(index)

    def __iter__(self) -> Iterator[Any]:
        """Every row in turn, as indexing gives it."""
        return self._reader.rows()

    def __getitems__(self, indices: object) -> NoReturn:
        """Refuses torch's `DataLoader`, which calls this for each batch."""
        raise OptionError(
            "A batchwire Dataset cannot go inside a torch DataLoader, which would make a call for "
            "each batch, and ignore augment, weights and balance. "
            "Use batchwire.Loader(dataset, ...) in its place: it takes the same samplers."
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the reader, since a copy may go where there is no torch."""
        return {key: value for key, value in vars(self).items() if key != "_reader"}

    def __repr__(self) -> str:
        source = self._source
        return summary.summary(
            repr(source), summary.options(source.selection), source.routing.schema
        )

    @functools.cached_property
    def _reader(self) -> RowReader:
        return RowReader(self._source)


def _column(option: str, given: Any) -> str | None:
    if given is None or (isinstance(given, str) and given):
        return given
    shown = repr(given) if isinstance(given, str | int) else f"a {type(given).__name__}"
    raise OptionError(f"{option} must be the name of a stored column, not {shown}.")


def _split(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        start, stop = given
        if 0 <= start <= stop <= 1:
            return float(start), float(stop)
    raise OptionError(f"split must be a range within 0 to 1, such as (0.0, 0.9), not {given!r}.")


def served_names(address: Sequence[str], tls: Tls, timeout: float) -> list[str]:
    return Addresses(address, Security(None, tls), timeout).dataset_names()
