"""Safetensors files, plain or Snappy-compressed. Each tensor's first dimension is the row.

The `safetensors` package cannot give bfloat16 without torch, so the header is read here: eight
bytes of length, then JSON with each tensor's dtype, shape and place.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence

import cramjam
import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.readers import arrays, spool
from batchwire_service.readers.base import Chunk, FileReader
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.staging import BLOCK_BYTES, RemoteFile

_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in (("u", (1, 2, 4, 8)), ("i", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}
_MAX_HEADER = 100_000_000


class Safetensors(FileReader):
    """The reader of safetensors files."""

    def schema(self, file: SourceFile) -> pa.Schema:
        tensors, halves = self._load(file, _header_alone(file) or spool.content(file, self.context))
        return pa.schema(
            ColumnStats(bfloat16=True).attach(field) if field.name in halves else field
            for field in arrays.schema_of(tensors, file, self.context)
        )

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        tensors, _ = self._load(file, spool.content(file, self.context))
        return arrays.chunks({name: tensors[name] for name in columns})

    def _load(self, file: SourceFile, content: pa.Buffer) -> tuple[dict[str, Array], set[str]]:
        """The tensors by name, and the names of those that are bfloat16."""
        if _header_end(content, len(content)) is None:
            with contextlib.suppress(cramjam.DecompressionError):
                content = spool.snappy_block(content, file, self.context)
        if (end := _header_end(content, len(content))) is None:
            raise ValueError("it is cut short, or is neither safetensors nor that in Snappy")
        header = json.loads(content[8:end].to_pybytes())
        header.pop("__metadata__", None)
        tensors = {}
        try:
            for name, entry in sorted(header.items()):
                if entry["dtype"] in _DTYPES:
                    tensors[name] = _tensor(content[end:], name, **entry)
                elif self.context.is_wanted(name):
                    raise DataError(
                        f"{name!r} in {file} has the dtype {entry['dtype']}, which Arrow lacks. "
                        "Convert it, or leave it out with the dataset setting `columns`."
                    )
        except (KeyError, TypeError) as error:
            raise ValueError(f"its header is malformed ({error})") from error
        return tensors, {name for name in tensors if header[name]["dtype"] == "BF16"}


def _header_alone(file: SourceFile) -> pa.Buffer | None:
    """A stand-in for a large, uncompressed file in a store: its header, with zeros for its tensors.

    The schema needs no more, so the tensors are fetched only once. None for any other file.
    """
    if not isinstance(file, RemoteFile) or file.size <= BLOCK_BYTES:
        return None
    with file.open() as opened:
        end = _header_end(opened.read_buffer(9), file.size)
    return file.staging.sparse(file, [(0, end)]) if end else None


def _header_end(content: pa.Buffer, file_size: int) -> int | None:
    start = bytes(memoryview(content)[:9])
    size = int.from_bytes(start[:8], "little")
    return 8 + size if start[8:] == b"{" and size <= min(_MAX_HEADER, file_size - 8) else None


def _tensor(
    body: pa.Buffer, name: str, dtype: str, shape: list[int], data_offsets: list[int]
) -> Array:
    kind, (start, stop) = np.dtype(_DTYPES[dtype]), data_offsets
    if not 0 <= start <= stop <= len(body) or stop - start != math.prod(shape) * kind.itemsize:
        raise ValueError(f"the tensor {name!r} is cut short, or its header is wrong")
    return np.frombuffer(body, kind, math.prod(shape), start).reshape(shape)
