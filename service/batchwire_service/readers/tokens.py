"""Raw token files: little-endian integers of a given dtype, with no header."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.readers import arrays, spool
from batchwire_service.readers.base import Chunk, FileReader
from batchwire_service.storage.base import SourceFile

COLUMN = "input_ids"


class Tokens(FileReader):
    """The reader of raw tokens. A row is one, or `row_length`; a file's last row may be short."""

    partitioned = False

    def schema(self, file: SourceFile) -> pa.Schema:
        kind = pa.from_numpy_dtype(self._dtype(file))
        return pa.schema({COLUMN: pa.list_(kind) if self.context.settings.row_length else kind})

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        content, dtype = spool.content(file, self.context), self._dtype(file)
        if len(content) % dtype.itemsize:
            raise DataError(
                f"{file} has {len(content)} bytes, which is no whole number of {dtype} tokens. "
                "Check the dataset setting `dtype`."
            )
        tokens: Array = np.frombuffer(content, dtype)
        if not (length := self.context.settings.row_length):
            yield from arrays.chunks({COLUMN: tokens})
            return
        whole = len(tokens) - len(tokens) % length
        yield from arrays.chunks({COLUMN: tokens[:whole].reshape(-1, length)})
        if whole < len(tokens):
            yield from arrays.chunks({COLUMN: tokens[None, whole:]})

    def _dtype(self, file: SourceFile) -> np.dtype[np.generic]:
        if not self.context.settings.dtype:
            raise DataError(
                f"{file} is taken for raw tokens, which do not say their type. "
                'Give it with a dataset setting such as dtype = "uint16".'
            )
        return np.dtype(self.context.settings.dtype)
