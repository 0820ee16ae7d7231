"""The interface of a preparing step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.errors import choices
from batchwire_proto.nesting import Indices
from batchwire_service.core.errors import DataError
from batchwire_service.readers.base import RecordNumbers, numbers_at
from batchwire_service.storage.base import SourceFile


class ChunkOrigin(NamedTuple):
    """Where the rows of a chunk come from. Calling it with a row's index says so, for messages.

    Attributes:
        texts: The reader's own words for each row, if it has any.
    """

    file: SourceFile
    numbers: RecordNumbers
    texts: pa.Array | None = None

    def __call__(self, index: int) -> str:
        if self.texts is not None:
            return str(self.texts[index])
        return f"{self.file}, row {self.numbers[index]}"

    def take(self, kept: Indices) -> "ChunkOrigin":
        texts = None if self.texts is None else self.texts.take(kept)
        return ChunkOrigin(self.file, numbers_at(self.numbers, kept), texts)


class Rows(NamedTuple):
    """A chunk of rows on its way from a reader to the cache.

    Attributes:
        source_bytes: About how many bytes of the source files the chunk came from, or 0 if unknown.
        lengths: For a column that a stage will decode, how long each row then is. No later step
            may drop rows, since `take` and `slice` lose these.
        hashed: For a column that is cached in another form, the values that count for the
            fingerprint. Steps that come later may drop rows, but must not replace that column.
    """

    arrays: dict[str, pa.Array]
    origin: ChunkOrigin
    source_bytes: int = 0
    lengths: Mapping[str, Indices] = {}
    hashed: Mapping[str, pa.Array] = {}

    def slice(self, start: int, stop: int) -> "Rows":
        origin = self.origin.take(np.arange(start, stop))
        return self._with(lambda array: array[start:stop], origin)

    def take(self, kept: Indices) -> "Rows":
        rows = self._with(lambda array: nesting.take(array, kept), self.origin.take(kept))
        return rows._replace(source_bytes=self.source_bytes)

    def _with(self, change: Callable[[pa.Array], pa.Array], origin: ChunkOrigin) -> "Rows":
        arrays, hashed = (
            {name: change(array) for name, array in each.items()}
            for each in (self.arrays, self.hashed)
        )
        return Rows(arrays, origin, hashed=hashed)


class IngestStep:
    """Something that is done once to each chunk of rows, before it is cached.

    Attributes:
        schema: The schema of the rows that the step gives.
        notes: What serving needs to know of this step. It is cached with the rows.
        choice: Which columns the step reads, and as what types. If parts differ in that, all are
            prepared again under the whole dataset's columns.
        only_recodes: It keeps every row and its meaning, and changes only the form that is cached.
        ends_documents: The tokens that it gives are complete, and `pack` adds no end token.
    """

    schema: pa.Schema
    choice: object = None
    only_recodes = ends_documents = False

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}

    def pieces(self, rows: Rows) -> Iterable[Rows]:
        """Divides a chunk before the step takes it. Override it if the step enlarges rows."""
        return [rows]

    def __call__(self, rows: Rows) -> Rows:
        raise NotImplementedError

    def flush(self) -> Rows | None:
        """Gives the rows that the step has held back, at the end of a file."""
        return None

    def warnings(self) -> dict[str, int]:
        """Warnings for the operator, each with the number of rows that is to stand before it."""
        return {}


def column_of(schema: pa.Schema, name: str, setting: str) -> pa.Field:
    """The column that a setting works on, or an error that says how to name another."""
    if name not in schema.names:
        raise DataError(
            f"`{setting}` works on the column {name!r}, which the data lacks. "
            f"Name another with `{setting}.column`. {choices(name, schema.names)}"
        )
    return schema.field(name)
