"""The interface of a preparing step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.errors import choices
from batchwire_proto.nesting import Indices
from batchwire_service.core.errors import DataError


class Rows(NamedTuple):
    """A chunk.

    Attributes:
        origin: Says where in the source files one of its rows is.
        source_bytes: About how much of those files it stands for, or 0 if that is not known.
        lengths: For a column that a stage will decode, how long each row then is. Only the last
            step can give them.
    """

    arrays: dict[str, pa.Array]
    origin: Callable[[int], str]
    source_bytes: int = 0
    lengths: Mapping[str, Indices] = {}

    def slice(self, start: int, stop: int) -> "Rows":
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return Rows(arrays, lambda index: self.origin(start + index))

    def take(self, kept: Indices) -> "Rows":
        arrays = {name: nesting.take(array, kept) for name, array in self.arrays.items()}
        return Rows(arrays, lambda index: self.origin(int(kept[index])), self.source_bytes)


class Step:
    """Something that is done once to each chunk of rows, before it is cached.

    Attributes:
        schema: Of the rows that it gives.
        notes: What serving needs to know of this step. It is cached with the rows.
        ends_documents: The tokens that it gives are complete, and `pack` adds no end token.
    """

    schema: pa.Schema
    ends_documents = False

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}

    def pieces(self, rows: Rows) -> Iterable[Rows]:
        """A step that makes rows far larger takes a chunk in several pieces."""
        return [rows]

    def __call__(self, rows: Rows) -> Rows:
        raise NotImplementedError

    def flush(self) -> dict[str, pa.Array] | None:
        """The rows that it still holds at the end of a file."""
        return None

    def warnings(self) -> list[str]:
        """What its operator should know, once it has seen all rows."""
        return []


def column_of(schema: pa.Schema, name: str, setting: str) -> pa.Field:
    if name not in schema.names:
        raise DataError(
            f"`{setting}` works on the column {name!r}, which there is not. "
            f"Name another with `{setting}.column`. {choices(name, schema.names)}"
        )
    return schema.field(name)
