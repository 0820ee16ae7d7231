"""The source behind a `Mixture`: one stream from each dataset, interleaved in the blend's order."""

import contextlib
import hashlib
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from batchwire._core.frames import FrameReader, Frames, MixedFrame, ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._core.scatter import Scatter
from batchwire._data.blend import Blend, whole_weights
from batchwire._data.cursor import MAX_SEED
from batchwire._data.dataset import RemoteSource
from batchwire._data.mixture_cursor import MixtureCursor
from batchwire._data.mixture_schema import join_schemas
from batchwire._data.source import Source
from batchwire._net.receiver import ReadOptions, Receiver
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.steps import Runs

# Source i is shuffled with the seed plus i times this. It may never change.
_SEED_STEP = 0x9E3779B97F4A7C15
# A rank's share of a source is irregular, so it is asked for run by run, this many to a call.
_RUNS_IN_CALL = 2048
_MAX_FRAME_ROWS, _MAX_FRAME_BYTES = 65_536, 4 * FRAME_BYTES


class MixedSource(Source[MixtureCursor]):
    """Draws by weight from several sources, each of which runs on through its own epochs."""

    def __init__(self, parts: Sequence[RemoteSource], weights: Sequence[float], rows: int) -> None:
        self._parts, self._weights, self.rows = parts, whole_weights(weights), rows
        self.name = " + ".join(part.name for part in parts)
        joined = " ".join(part.fingerprint for part in parts)
        self.fingerprint = hashlib.sha256(joined.encode()).hexdigest()[:32]
        self.wire_schema = join_schemas(parts)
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
        count = len(self._parts)
        window = max(FRAME_BYTES // 4, options.window_bytes // count)
        share = options._replace(window_bytes=window, ahead_bytes=options.ahead_bytes // count)
        seeds = ((cursor.seed + index * _SEED_STEP) & MAX_SEED for index in range(count))
        receivers = [
            part.receiver(pb.Order(seed=seed, run_on=True), share, meter)
            for part, seed in zip(self._parts, seeds, strict=True)
        ]
        # Interleaving has a cost for each frame, so frames grow with the prefetch budget.
        size = np.clip(window * count // 2, FRAME_BYTES, _MAX_FRAME_BYTES)
        rows = min(int(size / max(1, self.row_bytes)), self.rows_at_once or _MAX_FRAME_ROWS)
        runs = [run._replace(start=run.start + epoch * self.rows) for run in runs]
        return self._interleave(receivers, cursor.blend, runs, max(1, rows))

    def _interleave(
        self, receivers: Sequence[Receiver], blend: Blend, runs: list[Runs], frame_rows: int
    ) -> Frames:
        """`runs` count from the start of the whole run, not of an epoch."""
        if runs and min(blend.used(runs[0].start)) < 0:
            raise BatchwireError("That position is before the mixture's weights last changed.")
        with contextlib.ExitStack() as stack:
            streams = [_stream(each, blend, source, runs) for source, each in enumerate(receivers)]
            readers = [
                FrameReader(stack.enter_context(contextlib.closing(stream)), lambda frame: frame)
                for stream in streams
            ]
            for block in steps.blocks(runs, frame_rows, steps.MAX_RUNS_IN_FRAME):
                pieces, places = [], []
                for source, slots in enumerate(blend.slots(nesting.expand(*block))):
                    for frame, start, stop in readers[source].pieces(len(slots)):
                        pieces.append((source, frame, start, stop))
                        places.append(slots[: stop - start])
                        slots = slots[stop - start :]
                scatter = Scatter(places)
                yield MixedFrame(scatter.rows, pieces, scatter, self.wire_schema, self._alike)


def _stream(
    receiver: Receiver, blend: Blend, source: int, runs: list[Runs]
) -> Generator[ReceivedFrame, None, None]:
    for start, length, stride, repeats in runs:
        if stride == length:
            length, repeats = length * repeats, 1
        for first in range(0, repeats, _RUNS_IN_CALL):
            starts = start + stride * np.arange(first, min(repeats, first + _RUNS_IN_CALL))
            firsts, ends = (blend.used_by(source, at).tolist() for at in (starts, starts + length))
            own = [Runs(a, b - a) for a, b in zip(firsts, ends, strict=True) if b > a]
            yield from receiver.receive(own)
