"""A selection of a server's dataset."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from batchwire import _checks
from batchwire._connection import Connection, Patience
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import facts
from batchwire_proto.errors import OptionError


class Dataset:
    """One of a server's datasets. It holds no rows: give it to a `Loader`.

    It connects when it is made, and waits for a server that is starting or preparing.

    Args:
        address: The server's gRPC address, as `host:port`.
        name: The dataset's name. Optional if the server has only one.
        columns: The columns to send, in this order. The default is all.
        row_ids: Add an int64 `row_id`, each row's index in the dataset.
        timeout: Seconds to keep trying a server that does not answer, now or in an epoch.
    """

    def __init__(
        self,
        address: str,
        name: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        row_ids: bool = False,
        timeout: float = 60,
    ) -> None:
        if not isinstance(name, str | None):
            raise OptionError(f"name must be a dataset's name, not {name!r}.")
        wanted = None if columns is None else _checks.names("columns", columns)
        if wanted == []:
            raise OptionError("columns is empty. Name at least one, or leave it out to get all.")
        self._connection = Connection(address, timeout)
        self._selection = pb.Selection(
            dataset=name, columns=wanted, row_ids=_checks.flag("row_ids", row_ids)
        )
        self._description = self._connection.describe(self._selection, Patience(timeout))
        self._selection.dataset = self._description.dataset
        self._schema = pa.ipc.read_schema(pa.py_buffer(self._description.schema))

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the record batches that a `collate_fn` gets."""
        return self._schema

    @property
    def classes(self) -> dict[str, list[Any]]:
        """For each encoded column, the value that each code stands for."""
        return facts.classes(self._schema)

    @property
    def fingerprint(self) -> str:
        """A hash of the content, equal on every server that holds the same data."""
        return self._description.fingerprint

    def __len__(self) -> int:
        return self._description.rows

    def __repr__(self) -> str:
        return (
            f"<Dataset {self._selection.dataset!r} at {self._connection.address}, {len(self)} rows>"
        )


def served_names(address: str, timeout: float) -> list[str]:
    return Connection(address, timeout).names()
