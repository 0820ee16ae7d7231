"""`Source`: all that a loader asks of its data, for a `Dataset` and a `Mixture` alike."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from batchwire._data.routing import Routing
from batchwire._net.options import Buffers
from batchwire._net.replicas import Replicas
from batchwire_proto import column_stats
from batchwire_proto.errors import OptionError


class Source:
    """Rows that can be received at any positions of any epoch. It keeps no position itself.

    Attributes:
        parts: The `DatasetSource` of each dataset that it reads.
        identity: What a loader's state holds of the data: the fingerprint, and any code's identity.
        stored_selection: What a loader's state holds of the choice of rows.
        routing: Says which servers have its rows. Its schema is that of the frames, in which
            integers may be narrower than users see them.
    """

    name: str
    rows: int
    fingerprint: str
    identity: str
    stored_selection: dict[str, Any]
    parts: Sequence[Any]
    routing: Routing

    @property
    def servers(self) -> list[Replicas]:
        """The replicas of each dataset and shard that it reads."""
        return [segment.replicas for segment in self.routing.segments]

    def buffers(self, prefetch_bytes: int) -> Buffers:
        """Divides a loader's prefetch budget, by the number and the distance of the servers."""
        servers = self.servers
        round_trip = max(replicas.round_trip for replicas in servers)
        several = servers[0].may_be_several
        return Buffers.of(prefetch_bytes, round_trip, self.routing.count, may_be_several=several)


class BaseDataset:
    """The base of `Dataset` and `Mixture`. It wraps a `Source`, whose names are not public."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._schema = column_stats.widened(source.routing.schema)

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
        return self._source.fingerprint

    def __len__(self) -> int:
        return self._source.rows


def source_of(data: object) -> Source:
    if not isinstance(data, BaseDataset):
        raise OptionError(f"dataset must be a batchwire.Dataset or Mixture, not {data!r}.")
    return data._source
