"""`PartIndex`: the prepared rows of some files, and which of them each file has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_service.cache.origins import FileStarts
from batchwire_service.cache.rows import CachedRows
from batchwire_service.cache.volume import StoredPart, Volume
from batchwire_service.ingest.parts.groups import FileGroup
from batchwire_service.ingest.parts.making import PartRecord
from batchwire_service.ingest.parts.outline import PartOutline


@dataclass(eq=False)
class HeldPart:
    """A part that is in the cache, or one that could not be read without the other parts.

    Attributes:
        places: Where its groups of files stand in their split.
        volume, stored: Where its rows are. None if its outline has an error.
    """

    split: str
    places: Indices
    outline: PartOutline
    volume: Volume | None = None
    stored: StoredPart | None = None

    @property
    def record(self) -> PartRecord:
        return PartRecord(**self.stored.record if self.stored else {})


class FileRows(NamedTuple):
    """For each of some groups of files: where its rows lie in their volume, and their hash."""

    starts: Indices
    rows: Indices
    skipped: Indices
    hashes: Any

    def take(self, places: Indices) -> "FileRows":
        return FileRows(*(values[places] for values in self))


@dataclass(frozen=True)
class IndexedSplit:
    """One split's files and their rows. `mapped` is the whole volume, in its own order."""

    groups: Sequence[FileGroup]
    files: FileRows
    volume: Volume
    mapped: CachedRows

    @classmethod
    def of(
        cls,
        groups: Sequence[FileGroup],
        parts: Sequence[HeldPart],
        volume: Volume,
        mapped: CachedRows,
    ) -> "IndexedSplit":
        starts, rows, skipped = np.zeros((3, len(groups)), np.int64)
        hashes = np.zeros(len(groups), object)
        for part in parts:
            places, record = part.places, part.record
            rows[places], skipped[places] = record.rows, record.skipped
            hashes[places] = record.hashes
            first = part.stored.start if part.stored else 0
            starts[places] = first + np.cumsum(record.rows) - record.rows
        mapped.file_starts = FileStarts([group.files[0] for group in groups], starts, rows)
        return cls(groups, FileRows(starts, rows, skipped, hashes), volume, mapped)

    def rows(self, files: FileRows | None = None) -> CachedRows:
        """The rows of all files, or of some, in row order."""
        files = files or self.files
        rows = self.mapped.ranges(files.starts, files.rows)
        rows.skipped = int(files.skipped.sum())
        return rows


@dataclass(frozen=True)
class PartIndex:
    """All splits of a dataset, or a shard's share of them, under one outline.

    Attributes:
        attached: The names of the files that rows name.
    """

    splits: dict[str, IndexedSplit]
    outline: PartOutline
    notes: dict[str, Any]
    attached: set[str]
