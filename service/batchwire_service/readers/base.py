"""What a file format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchwire_service.settings import DatasetSettings
from batchwire_service.sources import SourceFile

# Large enough to hide the cost of each column's Python calls, small enough to stay in cache.
CHUNK_BYTES = 8 * 2**20

# A batch, and the share of its file that has been read once it is.
Chunk = tuple[pa.RecordBatch, float]


class Reader(ABC):
    def __init__(self, settings: DatasetSettings) -> None:
        self.settings = settings

    @abstractmethod
    def schema(self, file: SourceFile) -> pa.Schema:
        """The columns of one file."""

    @abstractmethod
    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        """The file's rows in order, about `CHUNK_BYTES` at a time, with at least `columns`."""
