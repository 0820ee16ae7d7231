"""Looking at single rows of a dataset, with no loader."""

import contextlib
import operator
from collections.abc import Generator
from typing import Any

from batchwire._convert.collate import Arrays, Converter, Tensors
from batchwire._convert.memory import Allocator
from batchwire._core import lazy_torch
from batchwire._core.meter import Meter
from batchwire._data.remote import DatasetSource
from batchwire._net.backoff import Admission
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import refuse_fork
from batchwire._net.receiver import ReadOptions
from batchwire._net.transports.idle import IdleConnections
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.steps import ORDER_VERSION, Runs


class NoRowError(BatchwireError, IndexError):
    """An index lies outside the dataset."""


class NoIndexError(OptionError, TypeError):
    """An index is no integer."""


class RowReader:
    """Reads the selected rows in their stored order, each once, and without augmentation."""

    def __init__(self, source: DatasetSource) -> None:
        self._source = source.plain()
        self._converter: Converter
        try:
            lazy_torch.load()
            self._converter = Tensors()
        except BatchwireError:
            self._converter = Arrays()

    def row(self, index: Any) -> Any:
        rows = self._source.rows
        if not -rows <= (number := _integer(index)) < rows:
            shown = number if number.bit_length() <= 64 else "so far out"
            raise NoRowError(f"There is no row {shown}: {self._source!r} counts them from 0.")
        (row,) = self._read([Runs(number % rows, 1)])
        return row

    def rows(self) -> Generator[Any, None, None]:
        return self._read([Runs(0, self._source.rows)])

    def _read(self, runs: list[Runs]) -> Generator[Any, None, None]:
        refuse_fork()
        conversion = self._converter._conversion(self._source.wire_schema)
        memory = Allocator(self._converter._wrapper())
        request = pb.ReadRequest(trainer=pb.Trainer(world_size=1), batch_size=1)
        idle, cancellation = IdleConnections(), Cancellation()
        options = ReadOptions(
            request, FRAME_BYTES, FRAME_BYTES, cancellation, Admission(), idle, short_calls=True
        )
        receiver = self._source.receiver(pb.Order(version=ORDER_VERSION), options, Meter(), {})
        with contextlib.closing(idle), contextlib.closing(receiver.receive(runs)) as frames:
            for frame in frames:
                batch = frame.batch()
                for index in range(len(batch)):
                    yield conversion.row(batch.slice(index, 1), memory)


def _integer(index: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(index, bool):
            return operator.index(index)
    raise NoIndexError(
        f"A Dataset is indexed by one integer, not by a {type(index).__name__}. For several rows "
        "use a Loader, and for some columns give columns=."
    )
