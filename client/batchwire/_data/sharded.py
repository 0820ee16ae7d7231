"""The source behind a `Dataset` whose rows are divided among shards.

No shard has all rows, so the order is worked out here, with the code that one server would use.
Each shard is then asked for its rows by their indices.
"""

import contextlib
import copy
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, starmap
from typing import Self

import numpy as np
import pyarrow as pa

from batchwire._core.frames import Frames, ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._data.remote import DatasetSource
from batchwire._data.shard_rows import Picks, ShardRows
from batchwire._net.backoff import Admission
from batchwire._net.cancellation import Cancellation
from batchwire._net.receiver import ReadOptions, RowReceiver
from batchwire._net.scheduler import Rests
from batchwire._net.shards import Fleet
from batchwire._net.transports.base import Transport
from batchwire._net.transports.idle import IdleConnections
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import code_identity
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Indices
from batchwire_proto.order import sampling
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.sequence import EpochOrder
from batchwire_proto.steps import ORDER_VERSION, Runs

_MEASURING_BYTES = 8 * FRAME_BYTES


class ShardedSource(DatasetSource):
    """The rows of one selection, on all shards. It connects when it is made."""

    def __init__(
        self, fleet: Fleet, selection: pb.Selection, compression: str | None, transport: Transport
    ) -> None:
        self._fleet, self._transport = fleet, transport
        self._undrawn = copy.deepcopy(selection)
        self._undrawn.weights = self._undrawn.balance = ""
        self._rows = rows = ShardRows(fleet, self._undrawn, transport)
        if len({each.fingerprint for each in rows.descriptions}) > 1:
            raise BatchwireError(
                f"The shards of {fleet.name!r} make different data of the same files. "
                "Run one release of batchwire on all of them."
            )
        codes = {each.code for each in rows.descriptions}
        for difference in filter(None, starmap(code_identity.difference, combinations(codes, 2))):
            raise BatchwireError(
                f"One shard of {fleet.name!r} is unlike another: {difference}. "
                "Restart all with the same code."
            )
        whole = pb.Description()
        whole.CopyFrom(rows.descriptions[0])
        whole.rows, whole.row_bytes = rows.rows, rows.row_bytes
        whole.rows_at_once = rows.rows_at_once
        whole.skipped_rows = sum(each.skipped_rows for each in rows.descriptions)
        warnings = (warning for each in rows.descriptions for warning in each.recognised.warnings)
        whole.recognised.warnings[:] = list(dict.fromkeys(warnings))
        super().__init__(whole, rows.schema, selection, compression)
        self.servers = list(rows.servers)
        self._lengths: dict[str, ShardRows] = {}
        self._draws = self._make_draws()

    def __repr__(self) -> str:
        where = f"{len(self._fleet.shards)} shards at {self._fleet.addresses}"
        return f"<Dataset {self.name!r} on {where}, {self.rows} rows>"

    def plain(self) -> Self:
        other = super().plain()
        other._draws, other._rows = None, self._rows.unaugmented()
        other.servers = list(other._rows.servers)
        return other

    def receiver(
        self, order: pb.Order, options: ReadOptions, meter: Meter, rests: Rests
    ) -> RowReceiver:
        request = self._request(order, options)
        order, check = request.order, options.cancellation.check
        lengths = partial(self._lengths_of, order.group_by, options) if order.group_by else None
        indices = EpochOrder(self.rows, order, lengths, check, self._draws)

        def locate(positions: Indices) -> Picks:
            if not self.rows_at_once:
                return Picks(indices(positions))
            laps, places = np.divmod(positions, self.rows)
            return Picks(
                indices(positions), laps if order.run_on else None, places if self._draws else None
            )

        frames = partial(self._rows.frames, locate, request=request, options=options)
        return _ShardReceiver(partial(frames, meter=meter, rests=rests))

    def _measures(self, kind: str, column: str, within: Cancellation | None = None) -> ShardRows:
        selection = copy.deepcopy(self._undrawn)
        selection.columns[:], selection.shard.measure = [column], kind
        selection.row_ids = selection.augment = False
        return ShardRows(self._fleet, selection, self._transport, within)

    def _lengths_of(self, column: str, options: ReadOptions, indices: Indices) -> Indices:
        if column not in self._lengths:
            self._lengths[column] = self._measures("lengths", column, options.cancellation)
        found = _values(self._lengths[column], indices, options)
        return np.concatenate([array.to_numpy() for array in found])

    def _make_draws(self) -> Draws | None:
        for option, make in sampling.BY_OPTION.items():
            if column := getattr(self.selection, option):
                measures = self._measures(option, column)
                if refusal := sampling.too_many(option, self.rows):
                    raise BatchwireError(refusal)
                if not self.rows:
                    return None
                rows, idle = np.arange(self.rows, dtype=np.uint32), IdleConnections()
                request = pb.ReadRequest(trainer=pb.Trainer(world_size=1))
                options = ReadOptions(
                    request, FRAME_BYTES, _MEASURING_BYTES, Cancellation(), Admission(), idle
                )
                with contextlib.closing(idle):
                    values = _values(measures, rows, options)
                    return make(column, rows, values, sampling.Workspace())
        return None


@dataclass
class _ShardReceiver(RowReceiver):
    frames: partial[Frames]

    def receive(self, runs: list[Runs]) -> Frames:
        return self.frames([run for run in runs if run.length])

    def receive_whole(self, runs: list[Runs]) -> Generator[ReceivedFrame, None, None]:
        with contextlib.closing(self.receive(runs)) as frames:
            for frame in frames:
                yield frame.whole()


def _values(measures: ShardRows, indices: np.ndarray, options: ReadOptions) -> Iterator[pa.Array]:
    request = pb.ReadRequest(trainer=options.request.trainer, order=pb.Order(version=ORDER_VERSION))
    options = options._replace(ahead_bytes=min(options.ahead_bytes, _MEASURING_BYTES))

    def locate(positions: Indices) -> Picks:
        return Picks(indices[positions].astype(np.int64))

    frames = measures.frames(locate, [Runs(0, len(indices))], request, options, Meter(), {})
    with contextlib.closing(frames):
        for frame in frames:
            yield frame.owned().batch().column(0)
