"""The rows of one selection on all shards, of which any can be received in any order.

A row's *index* is its place in the whole selection. Each shard has a range of them. The rows of a
block of indices are asked of their shards, and interleaved as they come.
"""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchwire._core import arrow
from batchwire._core.frames import Frames, ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._data import joined_schema
from batchwire._data.interleaving import MAX_FRAME_BYTES, MAX_FRAME_ROWS, FrameQueue, interleave
from batchwire._net import scheduler
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.lanes import Lanes
from batchwire._net.receiver import ReadOptions, Receiver
from batchwire._net.scheduler import Rests
from batchwire._net.shards import Fleet, ShardReplicas
from batchwire._net.transports import choice
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import manifests, nesting, steps
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs

# One block is being interleaved while the others come.
_BLOCKS_AHEAD = 3
# The first block is small, so that the first batch comes soon. Each is at most this much larger.
_FIRST_BLOCK_BYTES, _GROWTH = 2 * FRAME_BYTES, 4
# A larger call saves nothing more.
_CALL_BYTES = 4 * FRAME_BYTES
# The arrays that say where a row is and where it goes.
_BOOKKEEPING_BYTES = 48
_CONNECTING_AT_ONCE = 32


class Picks(NamedTuple):
    """Some indices, and if they are needed, the fields of `pb.Picks` that key their seeds."""

    indices: Indices
    laps: Indices | None = None
    places: Indices | None = None

    def take(self, some: Indices) -> "Picks":
        laps, places = (None if each is None else each[some] for each in self[1:])
        return Picks(self.indices[some], laps, places)


# Gives the picks at some positions.
Locate = Callable[[Indices], Picks]


class _Shard(NamedTuple):
    replicas: ShardReplicas
    description: pb.Description
    schema: pa.Schema
    first_row: int


@dataclass
class _PickReceiver(Receiver):
    """Its positions count the picks, so that a call goes on from the exact row as any other."""

    picks: Picks = field(default_factory=lambda: Picks(np.empty(0, np.int64)))

    def receive_after(self, rows: int) -> Generator[ReceivedFrame, None, None]:
        return self.receive_whole([Runs(rows, len(self.picks.indices) - rows)])

    def _asking_for(self, runs: list[Runs]) -> pb.ReadRequest:
        some = slice(runs[0].start, runs[0].start + steps.total(runs))
        arrays = {k: v[some].tobytes() for k, v in self.picks._asdict().items() if v is not None}
        return pb.ReadRequest(picks=pb.Picks(**arrays))


class ShardRows:
    """It connects to every shard when it is made.

    Attributes:
        schema: Holds the rows of all shards.
    """

    def __init__(
        self,
        fleet: Fleet,
        selection: pb.Selection,
        transport: Transport,
        within: Cancellation | None = None,
    ) -> None:
        def connect(replicas: ShardReplicas) -> pb.Description:
            found = replicas.connect(Backoff(replicas.timeout, cancellation))
            replicas.measure_round_trip()
            choice.check(transport, replicas.live)
            return found

        self.servers, cancellation = fleet.replicas(selection), Cancellation()
        if within:
            within.watch(cancellation)
        with ThreadPoolExecutor(_CONNECTING_AT_ONCE, "batchwire-connect") as pool:
            try:
                self.descriptions = found = list(pool.map(connect, self.servers))
            finally:
                cancellation.cancel()
        schemas = [arrow.read_schema(each.schema) for each in found]
        first_rows = nesting.offsets_of(np.array([each.shard.row_ids for each in found])).tolist()
        self._shards = list(map(_Shard, self.servers, found, schemas, first_rows))
        self._starts = nesting.offsets_of(np.array([each.rows for each in found]))
        self.rows = int(self._starts[-1])
        self.row_bytes = sum(each.row_bytes * each.rows for each in found) / max(1, self.rows)
        self.rows_at_once = sum(each.rows_at_once for each in found)
        self.schema = joined_schema.of_shards(found, schemas)
        self._alike = all(each.types == self.schema.types for each in schemas)
        self._transport, self._key = transport, manifests.key(fleet.manifests)

    def unaugmented(self) -> Self:
        """The same rows, without the random steps. It connects when it is read."""
        other, selection = copy.copy(self), copy.deepcopy(self.servers[0].selection)
        selection.augment = False
        other.servers = [each.of(selection) for each in self.servers]
        other._shards = [
            s._replace(replicas=own) for s, own in zip(self._shards, other.servers, strict=True)
        ]
        return other

    def frames(
        self,
        locate: Locate,
        runs: list[Runs],
        request: pb.ReadRequest,
        options: ReadOptions,
        meter: Meter,
        rests: Rests,
    ) -> Frames:
        """The rows that `locate` gives for these positions. `request` has the order."""
        limit = max(options.ahead_bytes * 3 // 4, _BLOCKS_AHEAD * FRAME_BYTES // 2)
        count = self._lanes_for(limit)
        block_bytes = min(limit // _BLOCKS_AHEAD, _CALL_BYTES * len(self._shards))
        if self.rows_at_once:
            block_bytes = limit // _BLOCKS_AHEAD
        with Lanes(count, limit, meter) as lanes:
            options.cancellation.watch(lanes.cancellation)
            share = self._share(options, limit, count)._replace(cancellation=lanes.cancellation)
            requests = [self._request(shard, request, share) for shard in self._shards]

            def call(number: int, picks: Picks) -> Iterator[ReceivedFrame]:
                replicas, description, schema, _ = self._shards[number]
                known = replicas, self._transport, description, schema, requests[number]
                receiver = _PickReceiver(*known, share, Meter(), rests, picks)
                return lanes.submit(
                    number, receiver.receive_after, len(picks.indices), receiver.meter
                )

            ahead = deque[tuple[list[Indices], list[Iterator[ReceivedFrame]]]]()
            row_bytes = max(1, self.row_bytes)
            wanted = self.rows_at_once or int(_FIRST_BLOCK_BYTES / row_bytes)
            while runs or ahead:
                while runs and len(ahead) < _BLOCKS_AHEAD:
                    fitting = int(block_bytes / (row_bytes + _BOOKKEEPING_BYTES))
                    block = steps.first(runs, max(1, min(wanted, fitting, MAX_FRAME_ROWS)))
                    runs, wanted = steps.skip(runs, steps.total(block)), _GROWTH * wanted + 1
                    ahead.append(self._ask(locate(_positions(block)), call))
                    wanted = min(wanted, MAX_FRAME_ROWS)
                rows, size = lanes.taken_rows, lanes.taken_bytes
                yield from self._interleaved(*ahead.popleft(), row_bytes, request, block_bytes)
                seen = (lanes.taken_bytes - size) / (lanes.taken_rows - rows)
                row_bytes = max(seen, (row_bytes + seen) / 2)

    def _lanes_for(self, limit: int) -> int:
        """A second call hides the start of the next. Slow stages need all the rows that fit."""
        if self.rows_at_once:
            return _BLOCKS_AHEAD
        return 2 if limit >= 2 * FRAME_BYTES * len(self._shards) else 1

    def _share(self, options: ReadOptions, limit: int, lanes: int) -> ReadOptions:
        """Each connection's part. Several replicas of a shard divide each call once more."""
        several = (len(each.live) for each in self.servers)
        connections = lanes * sum(scheduler.LANES * n if n > 1 else 1 for n in several)
        most = max(limit // connections, FRAME_BYTES // 16)
        return options._replace(
            window_bytes=min(most, options.window_bytes),
            connection_bytes=most,
            ahead_bytes=limit // (_BLOCKS_AHEAD * len(self._shards)),
            short_calls=True,
        )

    def _request(self, shard: _Shard, common: pb.ReadRequest, share: ReadOptions) -> pb.ReadRequest:
        # Rows may be far larger than was guessed, and a frame of every shard is held at once.
        picks = pb.Picks(
            first_row=shard.first_row,
            shard=shard.replicas.index,
            frame_bytes=share.connection_bytes // 2,
        )
        request = pb.ReadRequest(
            selection=shard.replicas.selection,
            fingerprint=shard.description.fingerprint,
            types=shard.description.types,
            code=shard.description.code,
            picks=picks,
        )
        request.selection.shard.manifests, request.selection.shard.key = b"", self._key
        request.MergeFrom(common)
        return request

    def _ask(
        self, picks: Picks, call: Callable[[int, Picks], Iterator[ReceivedFrame]]
    ) -> tuple[list[Indices], list[Iterator[ReceivedFrame]]]:
        """For each shard: the places of its rows among `picks`, and their frames."""
        owners = (self._starts.searchsorted(picks.indices, "right") - 1).astype(np.uint16)
        ends = np.bincount(owners, minlength=len(self._shards)).cumsum()
        slots = np.split(owners.argsort(kind="stable").astype(np.int64, copy=False), ends[:-1])
        frames: list[Iterator[ReceivedFrame]] = []
        for number, own in enumerate(slots):
            some = picks.take(own)
            some = some._replace(indices=some.indices - self._starts[number])
            frames.append(call(number, some) if len(own) else iter(()))
        return slots, frames

    def _interleaved(
        self,
        slots: Sequence[Indices],
        frames: Sequence[Iterator[ReceivedFrame]],
        row_bytes: float,
        request: pb.ReadRequest,
        block_bytes: int,
    ) -> Frames:
        senders = [number for number, own in enumerate(slots) if len(own)]
        if len(senders) == 1 and self._alike:
            left = len(slots[senders[0]])
            while left:
                yield (frame := next(frames[senders[0]]))._replace(schema=self.schema)
                left -= frame.rows
            return
        rows = max(1, min(int(MAX_FRAME_BYTES / row_bytes), self.rows_at_once or MAX_FRAME_ROWS))
        # A batch that lies within one frame is the quickest to make.
        rows = rows - rows % request.batch_size if 0 < request.batch_size < rows else rows
        queues = [FrameQueue(own, max(1, block_bytes // len(senders))) for own in frames]
        yield from interleave(
            queues, slots, rows, self.schema, alike=self._alike, most_bytes=block_bytes
        )


def _positions(runs: list[Runs]) -> Indices:
    starts = (start + stride * np.arange(repeats) for start, _, stride, repeats in runs)
    lengths = (np.full(run.repeats, run.length) for run in runs)
    return nesting.expand(np.concatenate(list(starts)), np.concatenate(list(lengths)))
