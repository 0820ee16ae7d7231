"""What a table format must provide, and what it is given.

A format's module has one function, `load(folder: TableFolder) -> Snapshot`. It imports its library
at the top, so it is itself imported only once such a table has been found.
"""

import dataclasses
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from posixpath import basename
from typing import TypeVar

from batchwire_proto.errors import BatchwireError, choices
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.readers.base import Context, Part, Reader
from batchwire_service.storage import sources, threads, urls
from batchwire_service.storage.base import NoSuchPathError, SourceFile
from batchwire_service.storage.s3 import without_secrets

T = TypeVar("T")

# A store's answer may quote the key, a library's its own source, and either may be in colour.
_NOISE = re.compile(
    r"(<\?xml.*?)?<Error><Code>|</Code>.*</Error>|,? \S+\.rs:\d+:\d+|\x1b\[[0-9;]*m"
)


class Snapshot(ABC):
    """One version of a table. Later commits do not change it.

    Attributes:
        record: A metadata file that identifies the version. It stands in if there are no `units`.
        facts: JSON values that all rows depend on, such as the schema.
        units: A file, or a stand-in for one, for each run of rows in order. It is the same in every
            version that has those rows.
    """

    version: str
    record: SourceFile
    facts: object
    units: list[SourceFile]
    warnings: Sequence[str] = ()

    @abstractmethod
    def parts(self, files: Sequence[SourceFile], context: Context) -> list[Part]:
        """One part for each of these `units`, or one without rows for the `record`."""

    @abstractmethod
    def facts_of(self, unit: SourceFile) -> object:
        """JSON values that the rows of one unit depend on, such as which of them are deleted."""


class SnapshotReader(Reader):
    """The reader of any table format."""

    # The metadata has each partition's values, with their types.
    partitioned = False

    def __init__(self, snapshot: Snapshot, files: Sequence[SourceFile], context: Context) -> None:
        super().__init__(files, context)
        self._snapshot = snapshot

    def parts(self) -> list[Part]:
        return self._snapshot.parts(self.files, self.context)


@dataclasses.dataclass(frozen=True)
class TableFolder:
    """A table's folder, with its files and the settings that name it.

    Attributes:
        kind: The format's name in messages.
        root: An absolute path or a URL.
        marks: The metadata files by which the format was recognised.
        named: The metadata file that the dataset's path names, if it names a file.
    """

    kind: str
    root: str
    files: Sequence[SourceFile]
    marks: Sequence[SourceFile]
    named: SourceFile | None
    settings: DatasetSettings
    stopping: threading.Event

    def __str__(self) -> str:
        return f"the {self.kind} table {self.settings.path}"

    @cached_property
    def listed(self) -> dict[str, SourceFile]:
        return {file.relative: file for file in self.files}

    def file(self, path: str) -> SourceFile:
        """Finds a file by its absolute path or that within the table, even if it is not listed."""
        if path in self.listed:
            return self.listed[path]
        whole = path if is_absolute(path) else f"{self.root}/{path}"
        if urls.scheme(whole) != urls.scheme(self.root):
            raise self.error(f"it refers to {whole}, in another kind of store", "Read it there.")
        try:
            found = sources.find(self.settings.location._replace(path=whole), self.stopping)
        except NoSuchPathError:
            found = None
        if found is None or found.kind != "file":
            raise self.error(
                f"its file {whole} is missing",
                "Copy the whole table, or choose a `version` whose files have not been cleaned up.",
            )
        # A file outside the table is known by its name alone, which shows nothing of this machine.
        inner = whole.removeprefix(f"{self.root}/")
        known = basename(whole) if inner == whole else inner
        return dataclasses.replace(found.files[0], relative=path, known_as=known)

    def error(self, problem: str, remedy: str) -> DataError:
        return DataError(f"Cannot read {self}: {problem}. {remedy}")

    def no_version(self, known: Iterable[object]) -> DataError:
        return self.error(
            f"it has no version {self.settings.version!r}",
            f"{choices('', map(str, known))} For the current one, leave out `version`.",
        )

    def call(self, work: Callable[[], T], tick: Callable[[], None]) -> T:
        """Runs a library's `work`, and calls `tick` while it waits.

        Whatever the library raises, even a Rust panic, becomes a `DataError` with no secret.
        """

        def translated() -> T:
            try:
                return work()
            except BatchwireError:
                raise
            except BaseException as error:
                said = _NOISE.sub("", " ".join(str(error).split())).rstrip(".") or repr(error)
                remedy = "Check that the table is whole"
                if urls.scheme(self.root):
                    remedy += (
                        ", and the store, the AWS_* variables and the dataset setting `endpoint`"
                    )
                # Not chained, since only this text has been cleared of credentials.
                raise self.error(without_secrets(said), f"{remedy}.") from None

        return threads.abandonable(translated, tick)


def is_absolute(path: str) -> bool:
    return path.startswith("/") or bool(urls.scheme(path))


def plain_path(uri: str) -> str:
    """Normalises Hadoop's spellings of a path: `file:/x` is `/x`, and `s3a://x` is `s3://x`."""
    return re.sub(r"^s3[an]://", "s3://", re.sub(r"^file:(//)?", "", uri)).rstrip("/")


def as_number(version: int | str) -> int | None:
    return int(version) if str(version).isdecimal() else None
