"""The source behind a `Mixture`: the rows of several datasets, interleaved in the blend's order."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import fetching, joined_schema
from batchwire._data.blend import whole_weights
from batchwire._data.interleaving import MAX_FRAME_BYTES, MAX_FRAME_ROWS, FrameQueue, interleave
from batchwire._data.mixture_cursor import MixtureCursor
from batchwire._data.remote import DatasetSource
from batchwire._data.source import Source
from batchwire._net.receiver import ReadOptions, RowReceiver
from batchwire._net.scheduler import Rests
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.steps import Runs

# Each stream takes about this much of the budget, for its window and its frames.
_STREAM_BYTES, _MIN_STREAMS, _MAX_STREAMS = 8 * FRAME_BYTES, 2, 8


class MixedSource(Source[MixtureCursor]):
    """Draws by weight from several sources, each of which runs on through its own epochs."""

    def __init__(self, parts: Sequence[DatasetSource], weights: Sequence[float], rows: int) -> None:
        self._parts, self._weights, self.rows = parts, whole_weights(weights), rows
        self.name = " + ".join(part.name for part in parts)
        joined = " ".join(part.fingerprint for part in parts)
        self.fingerprint = hashlib.sha256(joined.encode()).hexdigest()[:32]
        self.wire_schema = joined_schema.of_mixture(parts)
        self.row_bytes = float(np.average([p.row_bytes for p in parts], weights=self._weights))
        self.rows_at_once = min(filter(None, (part.rows_at_once for part in parts)), default=0)
        self.servers = [replicas for part in parts for replicas in part.servers]
        columns = self.wire_schema.names, self.wire_schema.types
        self._alike = all((p.wire_schema.names, p.wire_schema.types) == columns for p in parts)

    def __repr__(self) -> str:
        return f"<Mixture of {len(self._parts)} datasets, {self.rows} rows an epoch>"

    def cursor(self, selection: dict[str, Any], seed: int) -> MixtureCursor:
        own = selection | {"rows_per_epoch": self.rows}
        return MixtureCursor(self._parts, self._weights, self.rows, self.fingerprint, own, seed)

    def frames(
        self,
        cursor: MixtureCursor,
        options: ReadOptions,
        epoch: int,
        runs: list[Runs],
        meter: Meter,
    ) -> Frames:
        blend, row_bytes = cursor.blend, max(1, self.row_bytes)
        runs = [run._replace(start=run.start + epoch * self.rows) for run in runs]
        drawn = sum(weight > 0 for weight in blend.weights)
        streams = min(max(options.ahead_bytes // _STREAM_BYTES, _MIN_STREAMS), _MAX_STREAMS, drawn)
        window = max(FRAME_BYTES // 4, options.window_bytes // streams)
        # A block takes the budget that the replicas of a few sources would share.
        ahead = options.ahead_bytes // streams if drawn == streams else 0
        share = options._replace(
            window_bytes=window, ahead_bytes=ahead, short_calls=drawn > streams
        )
        # What one source learns of a slow replica holds for the others.
        rests: Rests = {}

        def connect(source: int, meter: Meter) -> RowReceiver:
            order = pb.Order(seed=cursor.seed_of(source), run_on=True)
            return self._parts[source].receiver(order, share, meter, rests)

        # Interleaving has a cost for each frame, so frames grow with the prefetch budget.
        size = min(max(window * streams // 2, FRAME_BYTES), MAX_FRAME_BYTES)
        rows = max(1, min(int(size / row_bytes), self.rows_at_once or MAX_FRAME_ROWS))
        if drawn == streams:
            blocks = fetching.by_streams(connect, blend, runs, meter)
        else:
            limit = max(options.ahead_bytes, 2 * size)
            fetcher = fetching.BlockFetcher(connect, blend, meter, streams, limit)
            blocks = fetcher.blocks(runs, rows, drawn * (self.rows_at_once or MAX_FRAME_ROWS))
        # `runs` count from the start of the whole run here, not of an epoch.
        if runs and min(blend.used(runs[0].start)) < 0:
            raise BatchwireError("That position is before the mixture's weights last changed.")
        with contextlib.closing(blocks):
            for block, frames in blocks:
                queues = [FrameQueue(own, 2 * size) for own in frames]
                for some in steps.blocks(block, rows, steps.MAX_RUNS_IN_FRAME):
                    slots = list(blend.slots(positions := nesting.expand(*some)))
                    schema, alike = self.wire_schema, self._alike
                    yield from interleave(queues, slots, len(positions), schema, alike=alike)
                del queues
