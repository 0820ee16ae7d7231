"""The interface of a reader, which turns the files of one format into Arrow batches."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from batchwire_service.config.dataset import DatasetSettings, arrow_type
from batchwire_service.core.errors import DataError, LimitError, MalformedError, file_errors
from batchwire_service.core.sizes import human
from batchwire_service.readers.evidence import Evidence
from batchwire_service.storage.base import SourceFile

log = logging.getLogger(__name__)

# Large enough to hide the cost of each column's Python calls, small enough to stay in cache.
CHUNK_BYTES = 8 * 2**20
MAX_COLUMNS = 20_000
MAX_DEPTH = 32

# A chunk may have this column, to say where each row is better than its number does.
ORIGIN = "__origin__"

# A batch, and the share of its part that has been read once it is.
Chunk = tuple[pa.RecordBatch, float]


@dataclass(frozen=True)
class Part:
    """Consecutive rows with one schema: usually a file.

    Attributes:
        read: Gives the rows in order, about `CHUNK_BYTES` at a time, with at least the columns
            named. A chunk's types may be narrower than the schema's.
        merged: Names in the file whose values are in another column, since `rename` joins them.
    """

    file: SourceFile
    size: int
    schema: pa.Schema
    read: Callable[[Sequence[str]], Iterator[Chunk]]
    merged: Sequence[str] = ()

    @property
    def narrow_column(self) -> str:
        """A column that is cheap to read, for when only the number of rows is needed."""
        return str(min(self.schema, key=lambda field: not pa.types.is_primitive(field.type)).name)


def _each_alone(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    return [[file] for file in files]


@dataclass(frozen=True)
class Unit:
    """The smallest group of files that a shard can take.

    Attributes:
        noun: What an error calls the units.
        remedy: How to get more units.
        of: Groups a split's files into units, in the order of their rows.
    """

    noun: str = "file(s)"
    remedy: str = "save the data as more files"
    of: Callable[[Sequence[SourceFile]], list[list[SourceFile]]] = _each_alone


class SchemaRevisedError(Exception):
    """Rows have contradicted a schema that was guessed from a sample.

    Preparing starts again, and the same reader's `parts` must then give the right schemas.
    """


@dataclass
class Context:
    """What a reader is given besides its files: the settings, and ways to report on its work.

    Attributes:
        scratch: A folder on the cache's disk for temporary files.
        tick: Call it often in long work that yields no chunk. It raises if the server is stopping.
        skipped: How many malformed rows have been left out.
        left_out: Files that turn out, once all is read, to be in no row.
        needed: Columns that a reader makes others from, and so are read whatever `columns` says.
        all_files: On one of several shards, those of the whole dataset. Otherwise there are none.
        evidence: Takes whatever is decided from several files together, for other shards to check.
        max_logged: How many of the skipped rows the log names.
    """

    settings: DatasetSettings
    scratch: Path
    tick: Callable[[], None]
    skipped: int = 0
    left_out: Sequence[str] = ()
    needed: Callable[[str], object] = lambda _: False
    all_files: Sequence[SourceFile] = ()
    evidence: Evidence = field(default_factory=Evidence)
    max_logged: int = 10
    _logged: set[str] = field(default_factory=set)

    def malformed(self, where: str, problem: str) -> None:
        """Reports a bad row. Raises, unless `on_error = "skip"`: the caller then leaves it out."""
        if self.settings.on_error != "skip":
            raise MalformedError(f"{where}: {problem}.")
        self.skipped += 1
        if len(self._logged) < self.max_logged and where not in self._logged:
            self._logged.add(where)
            log.warning("Skipping %s: %s.", where, problem)

    def require(self, subject: str, found: bool, error: Callable[[], str]) -> bool:
        """Raises `error` unless `subject` was `found`. A shard goes on, as another may have it."""
        if found:
            self.evidence.show(subject)
        elif self.all_files:
            self.evidence.sought[subject] = error()
        else:
            raise DataError(error())
        return found

    def check_row(self, size: int, where: str) -> None:
        if size > self.settings.max_row_size:
            raise LimitError(
                f"{where} has a row of over {human(self.settings.max_row_size)}. "
                "If that is right, raise the dataset setting `max_row_size`."
            )

    def declared_type(self, column: str) -> pa.DataType | None:
        """What the `types` setting says of a column, by its name in the file."""
        types = self.settings.types
        name = types.get(self.settings.rename.get(column, column))
        if name is None and column not in self.settings.rename.values():
            name = types.get(column)
        return None if name is None else arrow_type(name)

    def is_decoded(self, column: str) -> bool:
        """Whether `image` or `audio` decodes a column, by its name in the file."""
        served = self.settings.rename.get(column, column)
        return any(s and s.column == served for s in (self.settings.image, self.settings.audio))

    def is_for_template(self, column: str) -> bool:
        """Whether a chat template may get a column, by its name in the file.

        A template writes out keys and numbers as stored, so no type may be inferred for them.
        """
        tokenize = self.settings.tokenize
        return bool(tokenize and tokenize.is_for_template(self.settings.rename.get(column, column)))

    def is_wanted(self, column: str) -> bool:
        """False if the `columns` setting leaves a column out, by its name in the file."""
        wanted = self.settings.columns
        if wanted is None or self.needed(column):
            return True
        return column in wanted or self.settings.rename.get(column) in wanted


class Reader(ABC):
    """Reads all of a dataset's files, which are in row order."""

    # Columns that are encoded as if the `encode` setting named them, each with any vocabulary.
    encoded: Mapping[str, list[str] | None] = {}
    # Whether each `key=value` folder on a file's path gives its rows a column.
    partitioned: ClassVar[bool] = True
    # Whether its rows are documents that may have their end token, which `pack` must not repeat.
    may_be_ended: ClassVar[bool] = False
    # Whether each row is a file of its own, so that a shard may begin at any.
    rows_are_files: ClassVar[bool] = False
    unit: ClassVar[Unit] = Unit()

    def __init__(self, files: Sequence[SourceFile], context: Context) -> None:
        self.files = files
        self.context = context

    @abstractmethod
    def parts(self) -> list[Part]: ...

    def note_evidence(self) -> None:  # noqa: B027 (most have none)
        """Adds to a shard's evidence what is known only once all its rows are read."""


class FileReader(Reader):
    """A format in which each file is one part."""

    def parts(self) -> list[Part]:
        parts = []
        for file in self.files:
            self.context.tick()
            with file_errors(file):
                parts.append(Part(file, file.size, self.schema(file), partial(self.read, file)))
        return parts

    @abstractmethod
    def schema(self, file: SourceFile) -> pa.Schema: ...

    @abstractmethod
    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]: ...
