"""What a reader may ask of a file, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.storage.names import PathKind

# A start and a size.
Range = tuple[int, int]


@dataclass(frozen=True)
class SourceFile(ABC):
    """One of a dataset's files, on disk or in a store.

    Attributes:
        times: With the size, they tell this version of the file from any other.
    """

    relative: str
    size: int
    times: tuple[int, ...]

    @abstractmethod
    def open(self) -> pa.NativeFile:
        """Opens the file for reading mostly in order."""

    @abstractmethod
    def read(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """The bytes in each range, all from the file as it was when it was found. Thread-safe."""

    @abstractmethod
    def content(self) -> bytes:
        """All of a small file, by the cheapest way, which may not notice that it has changed."""

    @abstractmethod
    def mapped(self) -> pa.Buffer:
        """All of a file of any size, at no cost in RAM."""

    def head(self, size: int) -> bytes:
        return bytes(self.read([(0, size)])[0])


def changed(file: SourceFile) -> DataError:
    return DataError(f"{file} changed while it was read. Start the server again.")


class Location(NamedTuple):
    """A path or URL, and the dataset settings that say how to reach it."""

    path: str
    endpoint: str | None = None
    virtual_hosted: bool = False
    version: int | str | None = None


class Found(NamedTuple):
    """What a location holds.

    Attributes:
        others: The relative paths of its hidden files and of its folders, which end in a slash.
        version: The revision that was listed, if the store has revisions.
    """

    files: Sequence[SourceFile]
    kind: PathKind
    others: Sequence[str] = ()
    version: str | None = None
