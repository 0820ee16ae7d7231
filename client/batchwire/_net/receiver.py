"""Receiving the rows of some runs, each exactly once, across lost connections and replicas."""

import contextlib
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import pyarrow as pa

from batchwire._core.frames import Frames, ReceivedFrame
from batchwire._core.meter import Meter
from batchwire._net.backoff import Admission, Backoff, FullServerWait
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, FullError, UnavailableError
from batchwire._net.replicas import Replicas
from batchwire._net.scheduler import LANES, ReplicaScheduler, Rests, TaskSizes
from batchwire._net.transports.base import Read, Transport
from batchwire._net.transports.idle import IdleConnections
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import frames, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.steps import Runs

# Enough to hide the cost of a call, and little to wait for when a replica fails.
_MIN_TASK_BYTES, _TASK_BYTES = frames.FRAME_BYTES // 4, 4 * frames.FRAME_BYTES


class ReadOptions(NamedTuple):
    """What a loader gives to all the Reads of one pass.

    Attributes:
        request: The loader's part of each request: the trainer, the batch size and the order.
        window_bytes: What a transport may hold for a stream.
        ahead_bytes: What several replicas, or the sources of a mixture, may send ahead.
        short_calls: The pass is made of many brief Reads, and holds no stream between them.
        connection_bytes: The most that a transport may set aside for one connection.
    """

    request: pb.ReadRequest
    window_bytes: int
    ahead_bytes: int
    cancellation: Cancellation
    admission: Admission
    idle: IdleConnections
    short_calls: bool = False
    connection_bytes: int = sys.maxsize


class RowReceiver(Protocol):
    """Receives the rows at any positions of one order."""

    def receive(self, runs: list[Runs]) -> Frames: ...

    def receive_whole(self, runs: list[Runs]) -> Generator[ReceivedFrame, None, None]:
        """The same, each frame as one message that is not compressed, to be interleaved."""


@dataclass
class Receiver(RowReceiver):
    """Receives the rows of one Read in order, retrying on any replica.

    `request` is the template for each call.
    """

    replicas: Replicas
    transport: Transport
    description: pb.Description
    schema: pa.Schema
    request: pb.ReadRequest
    options: ReadOptions
    meter: Meter
    rests: Rests = field(default_factory=dict)

    def receive(self, runs: list[Runs]) -> Generator[ReceivedFrame, None, None]:
        replicas, cancellation = self.replicas, self.options.cancellation
        waited = self.meter.receiving
        backoff = Backoff(replicas.timeout, cancellation)
        admission, short_calls = self.options.admission, self.options.short_calls
        full = FullServerWait(str(replicas), replicas.timeout, admission, short_calls=short_calls)
        expected, received = steps.total(runs), 0
        while received < expected:
            began = time.perf_counter()
            if not replicas.live:
                replicas.connect(backoff)
                waited.server += time.perf_counter() - began
                began = time.perf_counter()
            before, live = received, replicas.live
            left = steps.skip(runs, received)
            if len(live) == 1:
                source = self._from_one(live[0], left)
            else:
                source = self._scheduler(left, len(live)).frames(cancellation, full)
            failure = "every replica failed"
            try:
                with contextlib.closing(source):
                    for frame in source:
                        seconds = time.perf_counter() - began
                        waited.server += min(seconds, frame.server_seconds)
                        waited.network += max(0, seconds - frame.server_seconds)
                        self.meter.received_bytes += len(frame.body)
                        self.meter.received_rows += frame.rows
                        full.admitted()
                        received += frame.rows
                        yield frame
                        began = time.perf_counter()
            except UnavailableError as error:
                failure = str(error)
            except FullError as error:
                cancellation.pause(full.refused(error, several=False))
            if received > before:
                backoff.reset()
            elif not replicas.live:
                # The server may well answer, while its own source of data does not.
                backoff.wait(f"Reading from {replicas} failed", failure, "See the server's log.")
            waited.network += time.perf_counter() - began

    def receive_whole(self, runs: list[Runs]) -> Generator[ReceivedFrame, None, None]:
        with contextlib.closing(self.receive(runs)) as coming:
            yield from (
                map(ReceivedFrame.decompressed, coming) if self.request.compression else coming
            )

    def _from_one(
        self, endpoint: Endpoint, runs: list[Runs]
    ) -> Generator[ReceivedFrame, None, None]:
        """One call for everything, until other replicas appear."""
        replicas, cancellation = self.replicas, self.options.cancellation
        try:
            with contextlib.closing(self._read(endpoint, runs, cancellation)) as source:
                for frame in source:
                    replicas.refresh()
                    yield frame
                    if replicas.live != (endpoint,):
                        return
        except UnavailableError as error:
            cancellation.check()
            replicas.lose(endpoint, error)
            raise
        except FullError:
            raise
        except BatchwireError:
            if not replicas.is_at_fault(endpoint, cancellation):
                raise

    def _scheduler(self, runs: list[Runs], count: int) -> ReplicaScheduler:
        lanes, row_bytes = LANES * max(1, count), max(1, self.description.row_bytes)
        window, ahead = self.options.window_bytes, self.options.ahead_bytes
        largest = min(max(_TASK_BYTES, window // LANES), self.options.connection_bytes)
        size = min(largest, max(frames.FRAME_BYTES, ahead // (2 * lanes)))
        wanted = self.description.rows_at_once or int(size / row_bytes)
        fitting = int(max(size, ahead / lanes) / row_bytes)
        # Rows that cost the server nothing but a copy are not worth a call for every few.
        least = 1 if self.description.rows_at_once else int(_MIN_TASK_BYTES / row_bytes)
        rows = max(1, min(wanted, fitting, max(least, -(-steps.total(runs) // lanes))))
        task_bytes = max(size, int(rows * row_bytes))
        tasks = max(2, int(ahead / (rows * row_bytes)))
        sizes = TaskSizes(rows, task_bytes, max(ahead, 2 * task_bytes), tasks)
        return ReplicaScheduler(self.replicas, self._read, runs, sizes, self.rests)

    def _read(
        self, endpoint: Endpoint, runs: list[Runs], cancellation: Cancellation
    ) -> Generator[ReceivedFrame, None, None]:
        request = self._asking_for(runs)
        request.MergeFrom(self.request)
        rows, size = 0, int(steps.total(runs) * self.description.row_bytes)
        window, idle = self.options.window_bytes, self.options.idle
        read = Read(
            request, self.schema, window, size, cancellation, idle, self.options.connection_bytes
        )
        with contextlib.closing(self.transport.read(endpoint, read)) as coming:
            for frame in coming:
                rows += frame.rows
                yield frame
        if rows != steps.total(runs):
            raise BatchwireError(f"{endpoint} sent {rows} rows, not {steps.total(runs)}.")

    def _asking_for(self, runs: list[Runs]) -> pb.ReadRequest:
        return pb.ReadRequest(
            runs=[pb.Runs(start=a, length=b, stride=c, count=d) for a, b, c, d in runs]
        )
