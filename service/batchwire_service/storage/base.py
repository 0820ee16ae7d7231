"""`SourceFile`, the interface of a local or remote file, and the result of listing a path."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.storage.names import PathKind

# A start and a size.
Range = tuple[int, int]


@dataclass(frozen=True, slots=True)
class SourceFile(ABC):
    """One of a dataset's files, on disk or in a store.

    Attributes:
        relative: Its path from the listed folder, with forward slashes.
        times: Its time of modification and, on disk, of change, in nanoseconds. With the size,
            they tell this version of the file from any other.
        known_as: The path that its user knows, if a layout has given it another `relative`.
    """

    relative: str
    size: int
    times: tuple[int, ...]
    known_as: str = field(default="", kw_only=True, compare=False)

    def renamed(self, relative: str) -> Self:
        return replace(self, relative=relative, known_as=self.known_as or self.relative)

    def origin(self) -> tuple[str | None, int]:
        """The `file` and `row` that its first record has in origins."""
        return (self.known_as or self.relative).encode(errors="backslashreplace").decode(), 0

    @abstractmethod
    def open(self) -> pa.NativeFile:
        """Opens the file for reading mostly in order."""

    @abstractmethod
    def read(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """Reads each range, and raises if the file has changed since it was listed. Thread-safe."""

    @abstractmethod
    def content(self) -> bytes:
        """Reads all of a small file. Cheaper than `read`, but may not notice a change."""

    @abstractmethod
    def mapped(self) -> pa.Buffer:
        """The whole file as a buffer. A large one is mapped from disk, and so takes no RAM."""

    def head(self, size: int) -> bytes:
        return bytes(self.read([(0, size)])[0])


class NoSuchPathError(DataError):
    """A path, glob or URL names no file."""


def changed(file: SourceFile) -> DataError:
    """The error for a file that is no longer the one that was listed."""
    return DataError(f"{file} changed while it was read. Start the server again.")


class Location(NamedTuple):
    """A path or URL, and the dataset settings that say how to reach it."""

    path: str
    endpoint: str | None = None
    virtual_hosted: bool = False
    version: int | str | None = None


class Found(NamedTuple):
    """The result of listing a path or URL: its files, and whether it is a file, folder or glob.

    Attributes:
        others: The relative paths of its hidden files and of its folders, which end in a slash.
        version: The revision that was listed, if the store has revisions.
    """

    files: Sequence[SourceFile]
    kind: PathKind
    others: Sequence[str] = ()
    version: str | None = None
