"""The interface of a reader, which turns the files of one format into Arrow batches."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Indices
from batchwire_service.config.dataset import DatasetSettings, arrow_type
from batchwire_service.core.errors import DataError, LimitError, MalformedError, file_errors
from batchwire_service.core.sizes import human
from batchwire_service.readers.evidence import Evidence, Shown
from batchwire_service.storage.base import SourceFile

log = logging.getLogger(__name__)

T = TypeVar("T")

# Large enough to hide the cost of each column's Python calls, small enough to stay in cache.
CHUNK_BYTES = 8 * 2**20
MAX_COLUMNS = 20_000
MAX_DEPTH = 32
_MAX_LOGGED = 10

# A chunk may have this column, to say where each row is better than its number does.
ORIGIN = "__origin__"
_RECORD = "__batchwire_record__"

# A batch, and the share of its part that has been read once it is.
Chunk = tuple[pa.RecordBatch, float]
# Which of a file's records some rows are, counted from 0.
RecordNumbers = range | Indices


def numbered(batch: pa.RecordBatch, numbers: Indices) -> pa.RecordBatch:
    """Adds its rows' record numbers to a batch. A reader that may leave records out must do so."""
    return batch.append_column(_RECORD, pa.array(numbers, pa.int64()))


def with_numbers(chunks: Iterable[Chunk]) -> Iterator[tuple[pa.RecordBatch, RecordNumbers, float]]:
    """A part's chunks, each with its rows' record numbers apart from its batch."""
    count = 0
    for batch, done in chunks:
        if _RECORD in batch.schema.names:
            yield batch.drop_columns(_RECORD), batch.column(_RECORD).to_numpy(), done
        else:
            yield batch, range(count, count + len(batch)), done
        count += len(batch)


def numbers_at(numbers: RecordNumbers, indices: Indices) -> Indices:
    return np.add(indices, numbers.start) if isinstance(numbers, range) else numbers[indices]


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
    """The smallest group of files that is read by itself, and so that a part or a shard can take.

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


class WarningLog:
    """Logs the first few different warnings of each kind, however many parts give them."""

    def __init__(self) -> None:
        self._logged = defaultdict[str, set[str]](set)

    def __call__(self, kind: str, text: str, most: int = 1) -> None:
        if len(self._logged[kind]) < most and text not in self._logged[kind]:
            self._logged[kind].add(text)
            log.warning("%s", text)


@dataclass
class Context:
    """What a reader is given besides its files: the settings, and ways to report on its work.

    Attributes:
        scratch: A folder on the cache's disk for temporary files.
        tick: Call it often in long work that yields no chunk. It raises if the server is stopping.
        warn: Logs a warning, as `WarningLog` does.
        file_count: How many files the whole dataset has.
        threads: How many cores the work may take.
        facts: What the layout has found out about each file, such as its label.
        is_part: The files may be only some of the dataset's.
        elsewhere: What all parts have shown, if an earlier attempt has come that far.
        columns_elsewhere: Likewise the names of their columns.
        evidence: Takes what these files show, and whatever is decided from several together.
        skipped: How many malformed rows have been left out.
        attached: The files that rows have named.
        needed: Columns that a reader makes others from, and so are read whatever `columns` says.
    """

    settings: DatasetSettings
    scratch: Path
    tick: Callable[[], None]
    warn: Callable[..., None] = field(default_factory=WarningLog)
    file_count: int = 1
    threads: int = 1
    facts: Mapping[SourceFile, object] = field(default_factory=dict)
    is_part: bool = False
    elsewhere: Shown = field(default_factory=dict)
    columns_elsewhere: Sequence[str] = ()
    evidence: Evidence = field(default_factory=Evidence)
    skipped: int = 0
    attached: set[SourceFile] = field(default_factory=set)
    needed: Callable[[str], object] = lambda _: False

    def malformed(self, where: str, problem: str) -> None:
        """Reports a bad row. Raises, unless `on_error = "skip"`: the caller then leaves it out."""
        if self.settings.on_error != "skip":
            raise MalformedError(f"{where}: {problem}.")
        self.skipped += 1
        if self.skipped <= _MAX_LOGGED:
            self.warn("skipped", f"Skipping {where}: {problem}.", _MAX_LOGGED)

    def require(self, subject: str, found: bool, error: Callable[[], str]) -> bool:
        """Raises `error` unless `subject` was `found`. A part goes on, as another may have it."""
        if found:
            self.evidence.show(subject)
        elif self.is_part:
            self.evidence.sought[subject] = error()
        else:
            raise DataError(error())
        return found

    def decide(self, rule: Callable[[Sequence[str]], T], subject: str, own: Iterable[str]) -> T:
        """Applies an `evidence.rule` to what these files and all others show of a subject."""
        self.evidence.show(subject, own)
        result = rule([*self.elsewhere.get(subject, ()), *self.evidence.shown[subject]])
        self.evidence.note(rule, subject, [], result)
        return result

    def check_row(self, size: int, where: str) -> None:
        if size > self.settings.max_row_size:
            raise LimitError(
                f"{where} has a row of over {human(self.settings.max_row_size)}. "
                "If that is right, raise the dataset setting `max_row_size`."
            )

    def served(self, column: str) -> str:
        """The name that `rename` gives a column of the file."""
        return self.settings.rename.get(column, column)

    def setting_of(self, column: str, by_name: Mapping[str, T]) -> T | None:
        """A column's entry in a setting such as `types`, under its served name or the file's."""
        own = None if column in self.settings.rename.values() else by_name.get(column)
        return by_name.get(self.served(column), own)

    def declared_type(self, column: str) -> pa.DataType | None:
        """What the `types` setting says of a column, by its name in the file."""
        name = self.setting_of(column, self.settings.types)
        return None if name is None else arrow_type(name)

    def is_decoded(self, column: str) -> bool:
        """Whether `image`, `audio` or `video` decodes a column, by its name in the file."""
        served = self.served(column)
        if self.settings.image and served in self.settings.image.masks:
            return True
        media = self.settings.image, self.settings.audio, self.settings.video
        return any(each and each.column == served for each in media)

    def is_for_template(self, column: str, columns: Iterable[str]) -> bool:
        """Whether a chat template may get one of a file's columns, by their names there.

        A template writes out keys and numbers as stored, so no type may be inferred for them.
        """
        tokenize, served = self.settings.tokenize, self.served
        return bool(tokenize and tokenize.is_for_template(served(column), [*map(served, columns)]))

    def is_wanted(self, column: str) -> bool:
        """False if the `columns` setting leaves a column out, by its name in the file."""
        wanted = self.settings.columns
        if wanted is None or self.needed(column):
            return True
        return column in wanted or self.settings.rename.get(column) in wanted


class Reader(ABC):
    """Reads some of a dataset's files, which are in row order."""

    # Columns that are encoded as if the `encode` setting named them, each with any vocabulary.
    encoded: Mapping[str, list[str] | None] = {}
    # Whether each `key=value` folder on a file's path gives its rows a column.
    partitioned: ClassVar[bool] = True
    # Whether its rows are documents that may have their end token, which `pack` must not repeat.
    may_be_ended: ClassVar[bool] = False
    # Whether each row is a file of its own, and one `Part` has many.
    rows_are_files: ClassVar[bool] = False
    unit: ClassVar[Unit] = Unit()

    def __init__(self, files: Sequence[SourceFile], context: Context) -> None:
        self.files = files
        self.context = context

    @abstractmethod
    def parts(self) -> list[Part]: ...

    def note_evidence(self) -> None:  # noqa: B027 (most have none)
        """Adds to the context's evidence what is known only once the rows are read."""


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
