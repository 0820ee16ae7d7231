"""The interface of a layout: one way in which a dataset's files may be arranged."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from posixpath import basename, dirname

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.ingest.layouts import names
from batchwire_service.readers import formats
from batchwire_service.readers.base import Context, Reader, Unit
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.names import PathKind, is_glob

# A dataset's files by split, in row order. It has the one key "" if there are no splits.
Splits = dict[str, list[SourceFile]]


@dataclass(frozen=True)
class Listing:
    """A dataset's settings, and what its path holds: the fields of `storage.base.Found`."""

    settings: DatasetSettings
    stopping: threading.Event
    files: Sequence[SourceFile]
    kind: PathKind
    others: Sequence[str]
    version: str | None

    @property
    def format(self) -> str | None:
        """The format that the settings ask for. With one, other files need no accounting."""
        return self.settings.format or ("tokens" if self.settings.dtype else None)

    @property
    def root(self) -> str:
        """The folder from which the files' relative paths start."""
        path = self.settings.path.rstrip("/")
        if self.kind == "glob":
            return "/".join(takewhile(lambda part: not is_glob(part), path.split("/"))) or "."
        return (dirname(path) or ".") if self.kind == "file" else path

    def glob(self, like: SourceFile) -> str:
        """A glob for all files that end as `like` does."""
        name = basename(like.relative)
        ending = name.removeprefix(formats.stem(like))
        return f"{self.root}/**/{'*' + ending if ending else name}"

    @cached_property
    def candidates(self) -> list[SourceFile]:
        """The files that may be served. One that the path names by itself always may."""
        return [f for f in self.files if self.kind == "file" or _may_be_served(f, self._media)]

    @cached_property
    def _media(self) -> set[str]:
        """The formats whose files are rows under any name. Videos beside other data are not."""
        plain = (file for file in self.files if _may_be_served(file, set()))
        are_videos = (formats.BY_SUFFIX.get(formats.suffix(file)) == "videos" for file in plain)
        wants_videos = self.settings.video or self.format == "videos" or all(are_videos)
        return set(formats.MEDIA_COLUMNS) - (set() if wants_videos else {"videos"})

    @cached_property
    def visible(self) -> list[SourceFile]:
        """The files that must be accounted for: the candidates, and such as `_labels.csv`.

        Hadoop and its like begin the names of their markers and work folders with an underscore.
        """
        candidates = {file.relative for file in self.candidates}
        has_media = bool(self._media & self.by_format.keys())

        def is_visible(file: SourceFile) -> bool:
            is_marker = not formats.suffix(file) or (_has_mark(folder_of(file)) and not has_media)
            return not (is_marker or names.is_standard(file))

        return [file for file in self.files if file.relative in candidates or is_visible(file)]

    @cached_property
    def by_format(self) -> dict[str | None, list[SourceFile]]:
        """The candidates in each format. None has those that are in no known one."""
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
    """The files that a layout has found, by split, and the way to read them.

    Attributes:
        layout: The layout's name, which operators see.
        reader: Makes a reader for the files of some units.
        left_out: Files that are not served, which operators are told of.
        warnings: Logged at every start.
        attachments: Files that rows refer to, which the reader fetches by itself.
        names_attachments: Rows name their attachments, so one that none names is left out.
        facts: Anything but files and settings that all rows depend on, fit for JSON.
        facts_of: Likewise for the rows of one file.
        has_labels: `facts_of` gives each file's label.
        version: The version that was read, if the source has versions. Its rows never change.
        streamable: False if the files alone are not the rows, whatever their format.
        unit: What parts and shards divide the files by.
        is_stacked: The files are one table only because they share a folder, so their columns
            must be checked.
        is_portable: `reader` is a small pickle, so that worker processes can prepare the files.
    """

    layout: str
    reader: Callable[[Sequence[SourceFile], Context], Reader]
    splits: Splits
    left_out: Sequence[SourceFile] = ()
    warnings: list[str] = field(default_factory=list)
    attachments: Sequence[SourceFile] = ()
    names_attachments: bool = False
    facts: object = None
    facts_of: Callable[[SourceFile], object] = lambda _: None
    has_labels: bool = False
    version: str | None = None
    streamable: bool = True
    unit: Unit = field(default_factory=Unit)
    is_stacked: bool = False
    is_portable: bool = False

    @property
    def files(self) -> list[SourceFile]:
        return [file for files in self.splits.values() for file in files]


# Gives None for a listing that is not laid out in its way, and raises for one that it refuses.
Layout = Callable[[Listing], DatasetFiles | None]
# Applies the first layout that fits.
Recognise = Callable[[Listing], DatasetFiles]


def folder_of(file: SourceFile) -> str:
    """The path of a file's folder within the dataset. Several times as fast as `dirname`."""
    return file.relative.rpartition("/")[0]


def _may_be_served(file: SourceFile, media: set[str]) -> bool:
    if _has_mark(file.relative):
        # Cameras name photographs so too.
        return formats.BY_SUFFIX.get(formats.suffix(file)) in media
    return not names.is_standard(file)


def _has_mark(path: str) -> bool:
    """Whether a name on a path begins with an underscore, and is no Hive partition."""
    return any(name.startswith("_") and "=" not in name for name in path.split("/"))
