"""What a layout is given, and what it makes of that."""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import basename

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.readers import formats
from batchwire_service.readers.base import Context, Reader, Unit
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.names import PathKind

# A dataset's files by split, in row order. It has the one key "" if there are no splits.
Splits = dict[str, list[SourceFile]]

_NOTES = re.compile(
    r"((?i:readme|licen[cs]e)|COPYING|NOTICE|CHANGELOG|CITATION)(?i:\.(md|txt|rst|cff))?"
    r"|dataset_infos?\.json"
)


@dataclass(frozen=True)
class Listing:
    """A dataset's settings, and what its path holds: the fields of `storage.base.Found`."""

    settings: DatasetSettings
    stopping: threading.Event
    files: Sequence[SourceFile]
    kind: PathKind
    others: Sequence[str]
    version: str | None

    @cached_property
    def candidates(self) -> list[SourceFile]:
        """The files that may be data. One that the path names by itself always may."""
        return [file for file in self.files if self.kind == "file" or not _is_clutter(file)]

    @cached_property
    def by_format(self) -> dict[str | None, list[SourceFile]]:
        return formats.group(self.candidates)

    @cached_property
    def marks(self) -> set[str]:
        """The name of every file, each suffix as `*.suffix`, and of every folder as `name/`."""
        marks = {basename(file.relative) for file in self.files}
        marks |= {f"*{formats.suffix(file)}" for file in self.files}
        return marks | {
            basename(path.rstrip("/")) + "/" * path.endswith("/") for path in self.others
        }


@dataclass(frozen=True)
class DatasetFiles:
    """What a layout has found.

    Attributes:
        layout: Its name, which operators see.
        reader: Is given the files of all splits. Each of its parts belongs to its file's split.
        left_out: Files that might have been data, and are not served.
        warnings: Logged at every start.
        attachments: Files that rows refer to, which the reader fetches by itself.
        facts: Anything but files and settings that the rows depend on, fit for JSON.
        version: Of a source that has versions. What one of them holds never changes.
        streamable: False if the files alone are not the rows, whatever their format.
        unit: What shards divide it by. Each one's reader is given the files of its own units.
    """

    layout: str
    reader: Callable[[Sequence[SourceFile], Context], Reader]
    splits: Splits
    left_out: Sequence[SourceFile] = ()
    warnings: list[str] = field(default_factory=list)
    attachments: Sequence[SourceFile] = ()
    facts: object = None
    version: str | None = None
    streamable: bool = True
    unit: Unit = field(default_factory=Unit)

    @property
    def files(self) -> list[SourceFile]:
        return [file for files in self.splits.values() for file in files]

    def stamp(self) -> object:
        """Differs whenever the rows may."""
        groups = [*self.splits.items(), (None, self.attachments)]
        files = [(key, [(f.relative, f.size, f.times) for f in own]) for key, own in groups]
        return [self.layout, self.version, self.facts, files]


# Gives None for a listing that is not laid out in its way, and raises for one that it refuses.
Layout = Callable[[Listing], DatasetFiles | None]


def folder_of(file: SourceFile) -> str:
    """Its path within the dataset. Several times as fast as `dirname`, for millions of files."""
    return file.relative.rpartition("/")[0]


def _is_clutter(file: SourceFile) -> bool:
    parts = file.relative.split("/")
    # Hadoop marks its own files with an underscore, but cameras name photographs so too.
    hidden = any(part.startswith("_") and "=" not in part for part in parts)
    is_media = hidden and formats.BY_SUFFIX.get(formats.suffix(file)) in ("images", "audio")
    return bool(_NOTES.fullmatch(parts[-1])) or (hidden and not is_media)
