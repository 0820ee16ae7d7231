"""Receiving the rows of some runs, each exactly once, across lost connections and replicas."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from batchwire._core.meter import Meter
from batchwire._data.dataset import Dataset
from batchwire._net.backoff import Backoff, Cancellation
from batchwire._net.endpoint import Endpoint, FullError, UnavailableError
from batchwire._net.scheduler import LANES, ReplicaScheduler
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import frames, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.steps import Runs

# Enough to hide the cost of a call, and little to wait for when a replica fails.
_TASK_BYTES = 4 * frames.FRAME_BYTES
# A server takes a moment to free a cancelled stream, so a loader can find its own place taken.
_CROWDED_SECONDS = 10


class Received(NamedTuple):
    """One record batch, as its IPC message."""

    rows: int
    body: memoryview
    schema: pa.Schema
    server_seconds: float

    def batch(self) -> pa.RecordBatch:
        return pa.ipc.read_record_batch(pa.py_buffer(self.body), self.schema)


class Buffers(NamedTuple):
    """The bytes that gRPC may hold for a stream, and that several replicas may send ahead."""

    window: int
    spread: int


@dataclass
class Admission:
    """Whether a loader has received any row. If so, it waits a while for a server that is full."""

    granted: bool = False


@dataclass
class Receiver:
    """`request` has all but the runs."""

    dataset: Dataset
    request: pb.ReadRequest
    buffers: Buffers
    cancellation: Cancellation
    meter: Meter
    admission: Admission

    def receive(self, runs: list[Runs]) -> Generator[Received, None, None]:
        replicas, waited = self.dataset._replicas, self.meter.receiving
        patience = Backoff(replicas.timeout, self.cancellation)
        crowding = Backoff(min(replicas.timeout, _CROWDED_SECONDS), self.cancellation)
        expected, received = steps.total(runs), 0
        while received < expected:
            began = time.perf_counter()
            if not replicas.live:
                replicas.connect(patience)
                waited.server += time.perf_counter() - began
                began = time.perf_counter()
            before, live = received, replicas.live
            left = steps.skip(runs, received)
            source = self._alone(live[0], left) if len(live) == 1 else self._spread(left, len(live))
            failure = "every replica failed"
            try:
                with contextlib.closing(source):
                    for frame in source:
                        seconds = time.perf_counter() - began
                        waited.server += min(seconds, frame.server_seconds)
                        waited.network += max(0, seconds - frame.server_seconds)
                        self.meter.received_bytes += len(frame.body)
                        self.meter.received_rows += frame.rows
                        self.admission.granted = True
                        received += frame.rows
                        yield frame
                        began = time.perf_counter()
            except UnavailableError as error:
                failure = str(error)
            except FullError as error:
                if len(live) > 1 or not self.admission.granted:
                    raise
                crowding.wait(f"The server at {replicas} is full", str(error), "See its /memory.")
            if received > before:
                patience.reset()
                crowding.reset()
            elif not replicas.live:
                # The server may well answer, while its own source of data does not.
                patience.wait(f"Reading from {replicas} failed", failure, "See the server's log.")
            waited.network += time.perf_counter() - began

    def _alone(self, endpoint: Endpoint, runs: list[Runs]) -> Generator[Received, None, None]:
        """One call for everything, until other replicas appear."""
        replicas = self.dataset._replicas
        try:
            with contextlib.closing(self._read(endpoint, runs, self.cancellation)) as source:
                for frame in source:
                    replicas.poke()
                    yield frame
                    if replicas.live != (endpoint,):
                        return
        except UnavailableError as error:
            self.cancellation.check()
            replicas.lose(endpoint, error)
            raise
        except BatchwireError:
            if not replicas.is_at_fault(endpoint, self.cancellation):
                raise

    def _spread(self, runs: list[Runs], count: int) -> Generator[Received, None, None]:
        lanes, row_bytes = LANES * max(1, count), max(1, self.dataset._row_bytes)
        largest = max(_TASK_BYTES, self.buffers.window // LANES)
        size = min(largest, max(frames.FRAME_BYTES, self.buffers.spread // (2 * lanes)))
        rows = self.dataset._rows_at_once or int(size / row_bytes)
        rows = max(
            1,
            min(
                rows,
                -(-steps.total(runs) // lanes),
                int(max(size, self.buffers.spread / lanes) / row_bytes),
            ),
        )
        most = max(2, int(self.buffers.spread / (rows * row_bytes)))
        return ReplicaScheduler(self.dataset._replicas, self._read, runs, rows, most).frames(
            self.cancellation
        )

    def _read(
        self, endpoint: Endpoint, runs: list[Runs], cancellation: Cancellation
    ) -> Generator[Received, None, None]:
        request = pb.ReadRequest(
            runs=[pb.Runs(start=a, length=b, stride=c, count=d) for a, b, c, d in runs]
        )
        request.MergeFrom(self.request)
        pieces: list[memoryview] = []
        rows, seconds = 0, 0.0
        with contextlib.closing(
            endpoint.read(request, self.buffers.window, cancellation)
        ) as messages:
            for message in messages:
                frame = frames.decode(message)
                pieces.append(frame.body)
                seconds += frame.server_seconds
                if not frame.remaining_bytes:
                    body = frame.body if len(pieces) == 1 else memoryview(b"".join(pieces))
                    pieces.clear()
                    rows += frame.rows
                    yield Received(frame.rows, body, self.dataset._wire_schema, seconds)
                    seconds = 0.0
        if rows != steps.total(runs):
            raise BatchwireError(f"{endpoint} sent {rows} rows, not {steps.total(runs)}.")
