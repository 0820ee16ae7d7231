"""Looking at rows of a dataset, with no loader."""

import contextlib
from collections.abc import Generator
from typing import Any

import pyarrow as pa

from batchwire._convert import assemble
from batchwire._convert.collate import Arrays, Converter, Tensors
from batchwire._convert.conversion import Conversion
from batchwire._convert.memory import Allocator
from batchwire._core import lazy_torch
from batchwire._data import fetch, indices
from batchwire._data.remote import DatasetSource
from batchwire_proto.errors import BatchwireError
from batchwire_proto.order.picks import Picks


class RowReader:
    """Reads the selected rows by their indices, with no draws and no augmentation."""

    def __init__(self, source: DatasetSource) -> None:
        self._source, self._routing = source, source.plain()
        self._converter: Converter
        try:
            lazy_torch.load()
            self._converter = Tensors()
        except BatchwireError:
            self._converter = Arrays()

    def get(self, given: Any) -> Any:
        """The row at one index, or the batch of those at a list or slice of them."""
        given = indices.as_plain(given)
        if isinstance(given, slice):
            given = range(self._source.rows)[given]
        is_batch = isinstance(given, list | range)
        found, error = indices.checked([*given] if is_batch else [given], self._source, "dataset[]")
        if error:
            raise error
        conversion, memory = self._conversion()
        if not len(found):
            schema = self._routing.schema
            empty = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
            return self._converter(empty)
        with contextlib.closing(fetch.stored_rows(self._routing, Picks(found))) as frames:
            if is_batch:
                (chunk,) = assemble.convert(frames, [len(found)], conversion, memory, 0)
                return chunk.batches[0]
            (frame,) = frames
            return conversion.row(frame.batch(), memory)

    def rows(self) -> Generator[Any, None, None]:
        conversion, memory = self._conversion()
        with contextlib.closing(fetch.stored_rows(self._routing)) as frames:
            for frame in frames:
                batch = frame.batch()
                for index in range(len(batch)):
                    yield conversion.row(batch.slice(index, 1), memory)

    def _conversion(self) -> tuple[Conversion, Allocator]:
        converter = self._converter
        return converter._conversion(self._routing.schema), Allocator(converter._wrapper())
