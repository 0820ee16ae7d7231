"""Token files: integers, perhaps after a header, and perhaps with an index of their documents."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.readers import arrays, numpy, spool, token_headers
from batchwire_service.readers.base import CHUNK_BYTES, Chunk, Context, FileReader, numbered
from batchwire_service.readers.token_headers import AS_RAW, HEAD_BYTES, TokenHeader
from batchwire_service.readers.token_indexes import Index
from batchwire_service.storage.base import SourceFile

COLUMN = "input_ids"

# For each token file that has an index, a function that opens the index.
Indexes = Mapping[SourceFile, Callable[[], Index]]


class Tokens(FileReader):
    """The reader of token files. A row is one token, or up to `row_length` of them."""

    partitioned = False

    def __init__(
        self, files: Sequence[SourceFile], context: Context, indexes: Indexes | None = None
    ) -> None:
        super().__init__(files, context)
        self._indexes = indexes or {}

    def schema(self, file: SourceFile) -> pa.Schema:
        kind = self._kind(file)
        return pa.schema({COLUMN: pa.list_(kind) if self.context.settings.row_length else kind})

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        tokens = self._tokens(file)
        if not (length := self.context.settings.row_length):
            yield from arrays.chunks({COLUMN: tokens})
            return
        whole = len(tokens) - len(tokens) % length
        yield from arrays.chunks({COLUMN: tokens[:whole].reshape(-1, length)})
        if whole < len(tokens):
            yield from arrays.chunks({COLUMN: tokens[None, whole:]})

    def _kind(self, file: SourceFile) -> pa.DataType:
        """The type of a file's tokens. The `dtype` setting is checked only when it is read."""
        if given := self.context.settings.dtype:
            return pa.type_for_alias(given)
        header = self._header(file, spool.start(file, HEAD_BYTES, self.context), file.size)
        return pa.type_for_alias(self._dtype(file, header).name)

    def _tokens(self, file: SourceFile) -> Array:
        content = spool.content(file, self.context)
        header = self._header(file, content[:HEAD_BYTES].to_pybytes(), len(content))
        dtype = self._dtype(file, header)
        if header is None:
            if len(content) % dtype.itemsize:
                raise DataError(
                    f"{file} has {len(content)} bytes, which is no whole number of {dtype} tokens. "
                    "Check the dataset setting `dtype`."
                )
            return np.frombuffer(content, dtype)
        end = header.size + header.tokens * dtype.itemsize
        numpy.refuse_second_array(content, end)
        if end != len(content):
            raise DataError(
                f"{file} {'is cut short' if len(content) < end else 'is too long'}: by "
                f"{self._witness(file)} it has {header.tokens:,} {dtype.name} tokens in {end:,} "
                f"bytes, but there are {len(content):,} bytes. Replace it. {AS_RAW}"
            )
        return np.frombuffer(content, dtype, header.tokens, header.size)

    def _header(self, file: SourceFile, start: bytes, size: int) -> TokenHeader | None:
        if self.context.settings.header is False:
            return None
        if file in self._indexes:
            index = self._indexes[file]()
            return TokenHeader(index.dtype, 0, index.tokens)
        return token_headers.parse(start, size, file)

    def _dtype(self, file: SourceFile, header: TokenHeader | None) -> np.dtype[np.generic]:
        given = self.context.settings.dtype
        if header is None and not given:
            raise DataError(
                f"{file} is taken for raw tokens, which do not say their type. "
                'Give it with a dataset setting such as dtype = "uint16".'
            )
        if header and header.tokens and given not in (None, header.dtype.name):
            raise DataError(
                f"By {self._witness(file)}, {file} holds {header.dtype.name} tokens, but `dtype` "
                f"is {given}. Leave `dtype` out. To convert the tokens, use `types`."
            )
        return header.dtype if header else np.dtype(given)

    def _witness(self, file: SourceFile) -> str:
        """Names what gave a file's type and length, for messages."""
        return "its index" if file in self._indexes else "its header"


class Documents(Tokens):
    """The reader of token files that all have an index. A row is a document."""

    may_be_ended = True

    def schema(self, file: SourceFile) -> pa.Schema:
        return pa.schema({COLUMN: pa.list_(self._kind(file))})

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        tokens, start, count = self._tokens(file), 0, 0
        for ends in self._indexes[file]().ends(self.context):
            bounds, start = np.append(start, ends), ends[-1]
            numbers, count = np.arange(count, count + len(ends)), count + len(ends)
            if self.context.settings.pack:
                # An empty document would become an end token that its writer did not put there.
                numbers = numbers[np.diff(bounds) > 0]
                bounds = bounds[np.diff(bounds, prepend=-1) > 0]
            while len(bounds) > 1:
                limit = bounds[0] + CHUNK_BYTES // tokens.itemsize
                rows = max(1, int(bounds.searchsorted(limit, "right")) - 1)
                own, bounds = bounds[: rows + 1], bounds[rows:]
                self.context.check_row(int(np.diff(own).max()) * tokens.itemsize, str(file))
                offsets = pa.array(own - own[0], pa.int32())
                documents = pa.ListArray.from_arrays(offsets, tokens[own[0] : own[-1]])
                batch = numbered(pa.record_batch({COLUMN: documents}), numbers[:rows])
                yield batch, int(own[-1]) / max(1, len(tokens))
                numbers = numbers[rows:]
