"""`Source`: all that a loader asks of its data, for a `Dataset` and a `Mixture` alike."""

from typing import Any, Protocol, TypeVar

import pyarrow as pa

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data.cursor import Cursor
from batchwire._net.receiver import ReadOptions
from batchwire._net.replicas import Replicas
from batchwire_proto import column_stats
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.steps import Runs

C = TypeVar("C", bound=Cursor)

# A window is sent once for each round trip, so this many bytes a second need a large one far away.
_WINDOW_RATE = 2e9


class Source(Protocol[C]):
    """Rows that can be received at any positions of any epoch. It keeps no position itself.

    Attributes:
        name: What its servers call it.
        wire_schema: That of its frames, in which integers may be narrower than users see them.
        row_bytes: The mean size of a row.
        rows_at_once: Set if a server decodes or transforms rows, which may be slow however small.
        servers: The replicas of each dataset that it reads.
    """

    name: str
    rows: int
    fingerprint: str
    wire_schema: pa.Schema
    row_bytes: float
    rows_at_once: int
    servers: list[Replicas]

    def cursor(self, selection: dict[str, Any], seed: int) -> C:
        """At the start. `selection` is the loader's own part of what decides the order."""

    def frames(
        self, cursor: C, options: ReadOptions, epoch: int, runs: list[Runs], meter: Meter
    ) -> Frames:
        """The rows at these positions, each exactly once, in the order that `cursor` is in."""


class BaseDataset:
    """What `Dataset` and `Mixture` show to users, which keeps `Source` out of the public names."""

    def __init__(self, source: Source[Any]) -> None:
        self._source = source
        self._schema = column_stats.widened(source.wire_schema)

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


def source_of(data: object) -> Source[Any]:
    if not isinstance(data, BaseDataset):
        raise OptionError(f"dataset must be a batchwire.Dataset or Mixture, not {data!r}.")
    return data._source


def receive_buffers(source: Source[Any], prefetch_bytes: int) -> tuple[int, int]:
    """The budget's parts for undecoded rows: a transport's window, and what is sent ahead."""
    window = min(max(prefetch_bytes // 32, FRAME_BYTES // 4), 16 * FRAME_BYTES)
    on_the_way = int(_WINDOW_RATE * max(replicas.round_trip for replicas in source.servers))
    first = source.servers[0]
    several = len(source.servers) > 1 or first.may_be_several or first.is_shard
    return max(window, min(on_the_way, prefetch_bytes // 4)), prefetch_bytes // 4 * several


def batch_room(source: Source[Any], prefetch_bytes: int) -> int:
    """What the budget leaves for batches that are ready."""
    window, ahead = receive_buffers(source, prefetch_bytes)
    # Calls that run side by side each have a ring or a window, which cannot be very small.
    # With shards there are more of them, and each may be a frame past its share.
    extra = 2 * ahead if any(each.is_shard for each in source.servers) else ahead // 2
    return max(0, prefetch_bytes - window - ahead - extra)
