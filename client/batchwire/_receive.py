"""Receiving the rows of some runs as record batches, across lost connections."""

import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from batchwire._connection import Cancellation, Patience, UnavailableError
from batchwire._dataset import Dataset
from batchwire._meter import Meter
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import frames, steps
from batchwire_proto.errors import BatchwireError
from batchwire_proto.steps import Runs


class Received(NamedTuple):
    """One record batch, as its IPC message."""

    rows: int
    body: memoryview
    schema: pa.Schema

    def batch(self) -> pa.RecordBatch:
        return pa.ipc.read_record_batch(pa.py_buffer(self.body), self.schema)


@dataclass
class Receiver:
    dataset: Dataset
    order: pb.Order
    trainer: pb.Trainer
    window_bytes: int
    cancellation: Cancellation
    meter: Meter

    def receive(self, runs: list[Runs]) -> Generator[Received, None, None]:
        """Each row of `runs` exactly once. After a failure it asks again from the next row."""
        connection = self.dataset._connection
        patience = Patience(connection.timeout, self.cancellation)
        expected, received = sum(group.length * group.repeats for group in runs), 0
        while received < expected:
            request = self._request(steps.skip(runs, received))
            try:
                call = connection.read(request, self.window_bytes, self.cancellation)
                for frame in self._decode(call):
                    received += frame.rows
                    self.meter.received_rows += frame.rows
                    patience.reset()
                    yield frame
            except UnavailableError as error:
                began = time.perf_counter()
                connection.wait_after(error, patience)
                connection.describe(request.selection, patience)
                self.meter.receiving.server += time.perf_counter() - began
            else:
                if received != expected:
                    raise BatchwireError(f"The server sent {received} rows, not {expected}.")

    def _request(self, runs: list[Runs]) -> pb.ReadRequest:
        return pb.ReadRequest(
            selection=self.dataset._selection,
            fingerprint=self.dataset.fingerprint,
            order=self.order,
            runs=[pb.Runs(start=a, length=b, stride=c, count=d) for a, b, c, d in runs],
            trainer=self.trainer,
        )

    def _decode(self, messages: Iterable[bytes]) -> Iterator[Received]:
        pieces: list[memoryview] = []
        began = time.perf_counter()
        for message in messages:
            waited = time.perf_counter() - began
            frame = frames.decode(message)
            on_server = min(waited, frame.server_seconds)
            self.meter.received_bytes += len(message)
            self.meter.receiving.server += on_server
            self.meter.receiving.network += waited - on_server
            pieces.append(frame.body)
            if not frame.remaining_bytes:
                body = frame.body if len(pieces) == 1 else memoryview(b"".join(pieces))
                pieces.clear()
                yield Received(frame.rows, body, self.dataset._wire_schema)
            began = time.perf_counter()
