"""`Holding`: one split of a dataset of files, as it is now and as it was before files arrived.

A *snapshot* is the files that a split had at some time. Its fingerprint ends with its
`SnapshotName`. So a server that has only gained files can often tell which were the snapshot's
without any record: the first or the oldest, if they hash to that name.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import pyarrow as pa

from batchwire_service.ingest.parts import digest
from batchwire_service.ingest.parts.crew import Progress
from batchwire_service.ingest.parts.digest import Digest
from batchwire_service.tables.base import Fingerprint, Table

# In `FileList.rows`: another shard has the file.
ELSEWHERE = -1

_SHORT = 2**32
_NAMED = re.compile("[0-9a-f]{32}-([0-9]{1,12})-([0-9a-f]{8})([0-9a-f]{8})")


class SnapshotName(NamedTuple):
    """Identifies a set of files by their number, a hash of the first and a hash of them all.

    Loader states hold it, so **it may never change** for the same files.
    """

    files: int
    first: int
    whole: int

    @classmethod
    def of(cls, files: int, first: int, whole: Digest) -> Self:
        return cls(files, first % _SHORT, whole.value % _SHORT)

    @classmethod
    def within(cls, fingerprint: str) -> Self | None:
        """The name that a fingerprint ends with. Those of released states have none."""
        found = _NAMED.fullmatch(fingerprint)
        return cls(int(found[1]), int(found[2], 16), int(found[3], 16)) if found else None

    def __str__(self) -> str:
        return f"{self.files}-{self.first:08x}{self.whole:08x}"


class FileList(NamedTuple):
    """A snapshot's files in row order, with their sizes, their rows and the hashes of those.

    A hash is 0 if the file has no rows, or another shard has it. A stamp is as in `FileGroup`.
    """

    names: Sequence[str]
    sizes: Sequence[int]
    rows: Sequence[int]
    hashes: Sequence[int]
    stamps: Sequence[int]

    @property
    def first(self) -> int:
        """The hash of the first file that has rows."""
        return next(filter(None, self.hashes), 0)

    def take(self, places: Sequence[int]) -> "FileList":
        columns: list[list[Any]] = [[own[at] for at in places] for own in self]
        return FileList(*columns)

    def name(self) -> SnapshotName:
        """The snapshot's name, if this server has all of its files."""
        return SnapshotName.of(len(self.names), self.first, digest.of_files(self.hashes))

    def has_first_of(self, name: SnapshotName) -> bool:
        return any(own and own % _SHORT == name.first for own in self.hashes)


@dataclass(frozen=True)
class Sought:
    """An earlier snapshot that a client has asked for.

    Attributes:
        names: Its files, from a record of it, or else the likeliest of today's.
        stamps: The files' stamps in that record. There are none without a record.
        schemas: The columns that records have for it.
        is_it: Whether a table with this fingerprint is served as the snapshot.
    """

    name: SnapshotName | None
    names: Sequence[str]
    stamps: Sequence[int]
    schemas: Sequence[pa.Schema]
    is_it: Callable[[Fingerprint], bool]


class Holding(Protocol):
    """A split's files, from which the table of today's or an earlier snapshot is made.

    Attributes:
        table: The rows of today's files. On a shard, only its own, as if they were all.
        settings: A hash of all but `encode` that decides how files become rows.
        refusal: Why a shard has no rows until it hears of the others, if it has none.
    """

    table: Table
    files: FileList
    settings: str
    refusal: str = ""

    def learned(self) -> list[str]:
        """The columns whose classes follow the files, since the settings do not list them."""
        return []

    def ages(self) -> list[int]:
        """When each file was last modified, on any scale."""

    def earlier(self, sought: Sought, progress: Progress) -> tuple[Table | None, FileList]:
        """The snapshot's table, if it can be had, and its files as they are now."""

    def released(self, is_it: Callable[[Fingerprint], bool], progress: Progress) -> int | None:
        """How many of the first files a state of an earlier release was saved on, if any."""
        return None
