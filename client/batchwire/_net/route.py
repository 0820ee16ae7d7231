"""`Route`: the rows that one call can ask for, and the replicas that can answer it.

A dataset has one *segment* for each shard, or one in all. Segments that lie on the same servers and
have the same columns share a route, whatever their number, and the server interleaves their rows.
"""

import contextlib
import copy
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from batchwire._core.frames import ReceivedFrame
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint
from batchwire._net.replicas import Replicas
from batchwire._net.transports.base import Read, Transport
from batchwire._net.transports.idle import IdleConnections
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError
from batchwire_proto.order.picks import Picks

# With the names of its segments, a request then stays under the 1 MiB that proxies allow.
_MAX_PICKS_BYTES = 900_000


@dataclass
class Segment:
    """The rows of one selection that one set of replicas has.

    Attributes:
        source: Names the segment in a Read. The seed is still to be set.
        is_drawn: The dataset has `weights` or `balance`, so a row's seeds follow its place.
    """

    replicas: Replicas
    description: pb.Description
    schema: pa.Schema
    source: pb.Source
    transport: Transport
    compression: str | None
    is_drawn: bool = False

    @property
    def follows_epoch(self) -> bool:
        """Whether a server must know each pick's epoch: for seeds, draws or windows."""
        found = self.description
        return bool(found.rows_at_once) or self.is_drawn or found.HasField("row_groups")

    def sharing_key(self) -> object:
        """Equal for segments that one call can read together."""
        found = self.description
        # A stage or a window makes whole frames of one dataset.
        if found.rows_at_once or found.HasField("row_groups"):
            return object()
        servers = self.replicas.addresses.identity, frozenset(self.replicas.live)
        columns = found.types, *self.schema.names, *map(str, self.schema.types)
        return servers, found.shard.index, columns, self.transport.name, self.compression


class Allowance(NamedTuple):
    """The bytes that one call may take: its transport's window, and its connection in all.

    Attributes:
        frame: The most in a frame of several rows, or 0 for the server's own limit.
    """

    window: int
    connection: int
    frame: int


class Route:
    """Some segments with equal sharing keys, each with its seed, for the calls of one pass.

    Args:
        common: The trainer, the batch size and the order, and whether picks follow that.

    Attributes:
        segments: The number of its segments.
        max_rows: The most that one call may pick.
    """

    def __init__(
        self, segments: Sequence[Segment], seeds: Sequence[int], common: pb.ReadRequest
    ) -> None:
        self._first = first = segments[0]
        self._replicas = list(dict.fromkeys(segment.replicas for segment in segments))
        self.segments, self.timeout = len(segments), first.replicas.timeout
        self.rows_at_once = first.description.rows_at_once
        self._request = request = copy.deepcopy(common)
        request.compression = first.compression or ""
        request.picks.shard = first.description.shard.index
        for segment, seed in zip(segments, seeds, strict=True):
            request.sources.append(segment.source)
            request.sources[-1].seed = seed
        self._needs_laps = any(each.follows_epoch for each in segments)
        is_placed = first.is_drawn or not request.picks.follow_order
        self._needs_places = bool(self.rows_at_once) and is_placed
        index_bytes = 4 if max(each.description.rows for each in segments) < 2**32 else 8
        others = 2 * (len(segments) > 1) + 4 * self._needs_laps + 8 * self._needs_places
        self.max_rows = _MAX_PICKS_BYTES // (index_bytes + others)

    def __str__(self) -> str:
        return str(self._first.replicas)

    @property
    def live(self) -> tuple[Endpoint, ...]:
        """The servers that have every segment."""
        live = self._first.replicas.live
        for theirs in {each.live for each in self._replicas} - {live}:
            live = tuple(each for each in live if each in theirs)
        return live

    def connect(self, backoff: Backoff) -> None:
        for replicas in self._replicas:
            replicas.connect(backoff)

    def refresh(self) -> None:
        """Looks for servers that have come or gone. The first segment looks for all."""
        first, *others = self._replicas
        first.refresh()
        for replicas in others if first.may_be_several else ():
            if replicas.live != first.live and not set(replicas.live) >= set(first.live):
                replicas.refresh()

    def finds_several(self) -> bool:
        """Looks for servers, and gives whether there are several."""
        if not self._first.replicas.may_be_several:
            return False
        self.refresh()
        return len(self._first.replicas.live) > 1 and len(self.live) > 1

    def lose(self, endpoint: Endpoint, error: BatchwireError) -> None:
        for replicas in self._replicas:
            replicas.lose(endpoint, error, quietly=replicas is not self._first.replicas)

    def is_at_fault(self, endpoint: Endpoint, cancellation: Cancellation) -> bool:
        return any(each.is_at_fault(endpoint, cancellation) for each in self._replicas)

    def read(
        self,
        endpoint: Endpoint,
        picks: Picks,
        allowance: Allowance,
        cancellation: Cancellation,
        idle: IdleConnections,
    ) -> Generator[ReceivedFrame, None, None]:
        """Reads these rows in one call. `picks.sources` number this route's segments."""
        laps = picks.laps if self._needs_laps else None
        places = picks.places if self._needs_places else None
        request = copy.copy(self._request)
        Picks(picks.indices, laps, places, picks.sources).write(request.picks)
        request.picks.frame_bytes = allowance.frame
        first, left = self._first, len(picks)
        size = int(left * first.description.row_bytes)
        read = Read(
            request, first.schema, allowance.window, size, cancellation, idle, allowance.connection
        )
        with contextlib.closing(first.transport.read(endpoint, read)) as coming:
            for frame in coming:
                if (left := left - frame.rows) < 0:
                    break
                yield frame
        if left:
            raise BatchwireError(f"{endpoint} sent {len(picks) - left} rows, not {len(picks)}.")
