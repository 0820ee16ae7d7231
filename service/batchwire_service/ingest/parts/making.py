"""Preparing one part: from the rows of its files, through the steps, to a volume of its own."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto.nesting import Indices
from batchwire_service.cache import layout
from batchwire_service.cache.store import digest
from batchwire_service.cache.volume import Volume
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest import partitions, series
from batchwire_service.ingest.column_settings import ColumnSettings, column_errors
from batchwire_service.ingest.parts.digest import FileHasher
from batchwire_service.ingest.parts.groups import FileGroup
from batchwire_service.ingest.parts.outline import STEPS, Consensus, PartOutline
from batchwire_service.ingest.scan import Scan
from batchwire_service.ingest.steps.base import IngestStep, Rows
from batchwire_service.ingest.steps.listing import notes_of, steps_for
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers import media
from batchwire_service.readers.base import Context, Part, Reader, RecordNumbers, SchemaRevisedError
from batchwire_service.readers.evidence import Evidence, UndecidedError
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

# Takes how many more bytes have been read and written, and any warnings. It may raise to stop.
Report = Callable[[int, int, list[tuple[Any, ...]]], None]


class PartJob(NamedTuple):
    """One part to prepare.

    Attributes:
        path: Where its volume goes.
        facts: What the layout has found out about its files.
        consensus: What all parts showed, unless this is the first attempt.
        threads: How many cores the job may use.
        patience: The least time between two reports of progress, in seconds.
    """

    path: Path
    split: str
    groups: Sequence[FileGroup]
    facts: Mapping[SourceFile, object]
    consensus: Consensus | None
    threads: int
    patience: float = 0


@dataclass(frozen=True)
class PartRecord:
    """What the cache keeps with a part's rows.

    Attributes:
        stamps, rows, skipped, hashes: One for each of its groups of files.
        notes: What the part's steps have learned for serving.
        attached: The size and times of each file that its rows name.
        beside: The hash of all files that rows could name, from `PartMaker.attachments`.
    """

    split: str
    stamps: list[int]
    rows: list[int]
    skipped: list[int]
    hashes: list[int]
    outline: Any
    notes: dict[str, Any]
    attached: dict[str, list[int]]
    beside: str


@dataclass(frozen=True, eq=False)
class PartMaker:
    """Prepares any part of one dataset, in this process or in a worker.

    Attributes:
        file_count: How many files the whole dataset has.
        source_bytes: The size of the files that this server prepares.
        has_version: The dataset has a version, so its files never change.
        attachments: A hash of all files that rows could name.
        classes: Vocabularies that the listing shows. All parts store their codes, so that none has
            to be recoded to be appended.
    """

    reader: Callable[[Sequence[SourceFile], Context], Reader]
    settings: DatasetSettings
    tokenizer: Tokenizer | None
    is_stacked: bool
    has_version: bool
    file_count: int
    source_bytes: int
    attachments: str
    classes: Mapping[str, Sequence[str]]

    def __call__(self, job: PartJob, report: Report) -> Volume | PartOutline | OSError:
        """Prepares one part, and gives its volume.

        A part that cannot be read without the others gives an outline that says why. An error
        of the cache's disk is returned, since a worker would take it for a bug.
        """
        attempt = PartPass(self, job, report)
        try:
            with sources.preparing(attempt.files, job.path.parent, attempt.context.tick):
                made = attempt.run()
            for file in () if self.has_version else chain(attempt.files, attempt.context.attached):
                _check_unchanged(file)
        except OSError as error:
            return error
        attempt.flush()
        return made


class PartPass:
    """One pass over a part's files, which starts again if a reader revises its schema."""

    def __init__(self, maker: PartMaker, job: PartJob, report: Report) -> None:
        self._maker, self._job, self._report = maker, job, report
        self.files = [file for group in job.groups for file in group.files]
        self._whole = (
            layout.schema_in(read) if (read := job.consensus and job.consensus.read) else None
        )
        self.context = Context(
            maker.settings,
            job.path.parent,
            lambda: self._advance(0),
            lambda *warning: self._warnings.append(warning),
            maker.file_count,
            job.threads,
            job.facts,
            is_part=True,
            elsewhere=job.consensus.shown if job.consensus else {},
            columns_elsewhere=self._whole.names if self._whole else (),
        )
        self._steps: list[IngestStep] = []
        self._warnings: list[tuple[Any, ...]] = []
        # The bytes read and written so far, and how many of each have been reported, and when.
        self._read = self._written = 0
        self._reported = 0, 0, time.monotonic()

    def run(self) -> Volume | PartOutline:
        reader = self._maker.reader(self.files, self.context)
        while True:
            try:
                self._open(reader)
                if self.context.evidence.sought and not self._job.consensus:
                    # It may well be a slip in the settings, which should not wait for all rows.
                    raise UndecidedError(next(iter(self.context.evidence.sought.values())))
                return self._write(reader)
            except SchemaRevisedError:
                self._read = self._written = 0
            except UndecidedError as error:
                self._read = self._written = 0
                tried = self._job.consensus.key if self._job.consensus else ""
                return self._outline(reader, error=str(error), tried=tried)

    def all_rows(self) -> Iterator[Rows]:
        """Yields the part's rows without recoding or caching them. A new start repeats none."""
        reader, given = self._maker.reader(self.files, self.context), 0
        while True:
            try:
                self._open(reader)
                self._steps = [step for step in self._steps if not step.only_recodes]
                seen = 0
                for rows in chain.from_iterable(map(self._chunks, self._parts)):
                    count = len(rows.origin.numbers)
                    yield rows.slice(min(count, given - seen), count) if given > seen else rows
                    given = max(given, seen := seen + count)
                return
            except SchemaRevisedError:
                self._read = 0

    def flush(self) -> None:
        """Reports the bytes and warnings since the last report."""
        read, written, _ = self._reported
        warnings, self._warnings = self._warnings, []
        self._reported = self._read, self._written, time.monotonic()
        self._report(self._read - read, self._written - written, warnings)

    def _advance(self, read: int, written: int = 0) -> None:
        self._read, self._written = self._read + read, self._written + written
        if time.monotonic() - self._reported[2] >= self._job.patience:
            self.flush()

    def _open(self, reader: Reader) -> None:
        """Sets up the scan and the steps: under these files' schema, or else the dataset's."""
        context, consensus = self.context, self._job.consensus
        context.evidence, self._known = Evidence(), dict[str, Any]()
        parts = reader.parts()
        if self._maker.is_stacked:
            schemas = {part.file: part.schema for part in parts}
            own = {self._job.split: self.files}
            self._known["members"] = series.members(own, schemas, self._maker.settings)
        self._parts = partitions.add_columns(parts, context) if reader.partitioned else parts
        if self._whole and context.evidence.is_blank:
            self._parts = []
        elif not (self._whole and consensus and consensus.steps_differ):
            try:
                return self._set_up(reader, None)
            except UndecidedError:
                if not self._whole:
                    raise
        self._known["under"] = digest(consensus and consensus.read)
        return self._set_up(reader, self._whole)

    def _set_up(self, reader: Reader, whole: pa.Schema | None) -> None:
        maker, context = self._maker, self.context
        self._scan = scan = Scan(self._parts, context, whole)
        self._known["file_schemas"] = files = dict[str, str]()
        for schema, file in scan.file_schemas:
            files.setdefault(
                layout.schema_text(schema), file.relative.encode(errors="replace").decode()
            )
        try:
            self._shaping = ColumnSettings(scan, maker.settings, reader.encoded)
            self._steps = steps_for(scan.schema, reader, maker.tokenizer, maker.source_bytes)
            self._shaping.schema(self._stepped)
        except DataError as error:
            raise UndecidedError(str(error)) from error
        context.evidence.show(STEPS, [repr([step.choice for step in self._steps])])

    @property
    def _stepped(self) -> pa.Schema:
        return self._steps[-1].schema if self._steps else self._scan.schema

    def _outline(self, reader: Reader, **fields: Any) -> PartOutline:
        reader.note_evidence()
        return PartOutline(evidence=self.context.evidence, **self._known, **fields)

    def _write(self, reader: Reader) -> Volume:
        self._learn()
        job, shaping, context = self._job, self._shaping, self.context
        declared = shaping.schema(self._stepped)
        for name in self._maker.classes.keys() & shaping.unlearned:
            shaping.encoders[name].learn(pa.array(self._maker.classes[name], pa.string()))
        volume = Volume.create(job.path, shaping.schema(self._stepped))
        writer = volume.writer(lambda size: self._advance(0, size))
        tally = _FileTally(job.groups, rows_are_files=reader.rows_are_files)
        for part in self._parts:
            before, following = context.skipped, 0
            for rows in self._chunks(part):
                if len(numbers := rows.origin.numbers) and not reader.rows_are_files:
                    writer.append_jumps(_jumps(numbers, following))
                    following = int(numbers[-1]) + 1
                for column, (name, array) in enumerate(rows.arrays.items()):
                    with column_errors(name, part):
                        writer.append(column, shaping.encoded(name, array, part))
                for name, lengths in rows.lengths.items():
                    writer.append_lengths(name, lengths)
                writer.end_chunk()
                tally.add(rows)
            tally.end(part.file, context.skipped - before)
        outline = self._outline(
            reader,
            read=layout.schema_text(self._scan.schema),
            declared=layout.schema_text(declared),
            observed=writer.observed(),
            encoded=list(shaping.encoders),
            learned=shaping.unlearned,
        )
        record = PartRecord(
            job.split,
            [group.stamp for group in job.groups],
            tally.rows,
            tally.skipped,
            tally.hashes,
            outline.model_dump(mode="json"),
            notes_of(self._steps),
            {file.relative: [file.size, *file.times] for file in context.attached},
            self._maker.attachments,
        )
        volume.commit(writer, vars(record))
        return volume

    def _chunks(self, part: Part) -> Iterator[Rows]:
        """The rows of one file, after all steps."""
        chunks: Iterable[Rows] = self._scan.read(part, self._scan.schema.names, self._advance)
        for step in self._steps:
            chunks = map(step, chain.from_iterable(map(step.pieces, chunks)))
        yield from chunks
        if self._steps and (held := self._steps[-1].flush()):
            yield held

    def _learn(self) -> None:
        """Learns the vocabularies that `encode` does not give, in a pass of its own."""
        shaping, scan = self._shaping, self._scan
        # Which rows are skipped depends on all their columns.
        columns = (
            scan.schema.names if self._maker.settings.on_error == "skip" else shaping.unlearned
        )
        for part in self._parts if shaping.unlearned else ():
            for rows in scan.read(part, columns, lambda _: self._advance(0)):
                for name in shaping.unlearned:
                    with column_errors(name, part):
                        shaping.encoders[name].learn(rows.arrays[name])


class _FileTally:
    """Counts and hashes the rows of each group of files, as they go by."""

    def __init__(self, groups: Sequence[FileGroup], *, rows_are_files: bool) -> None:
        self.rows, self.hashes = [0] * len(groups), [0] * len(groups)
        self.skipped = [int(rows_are_files)] * len(groups)
        self._rows_are_files, self._hasher = rows_are_files, FileHasher()
        # A row that is a file has that file as its origin.
        self._places = {media.printable(group.files[0]): at for at, group in enumerate(groups)}
        self._owners = {file: at for at, group in enumerate(groups) for file in group.files}

    def add(self, rows: Rows) -> None:
        arrays = {**rows.arrays, **rows.hashed}
        if not self._rows_are_files:
            self._hasher.add(arrays)
            return
        for index, own in enumerate(FileHasher.of_each_row(arrays)):
            at = self._places[rows.origin(index)]
            self.rows[at], self.skipped[at], self.hashes[at] = 1, 0, own

    def end(self, file: SourceFile, skipped: int) -> None:
        if not self._rows_are_files:
            at, hasher, self._hasher = self._owners[file], self._hasher, FileHasher()
            self.rows[at], self.skipped[at], self.hashes[at] = hasher.rows, skipped, hasher.hash()


def _jumps(numbers: RecordNumbers, first: int) -> Indices:
    """The index and record of each row whose record is not the next. `first` is due first."""
    records = np.array(numbers[:1]) if isinstance(numbers, range) else numbers
    indices = np.flatnonzero(np.diff(records, prepend=first - 1) != 1)
    return np.column_stack([indices, records[indices]])


def _check_unchanged(file: SourceFile) -> None:
    """Raises if a local file is no longer as it was listed. A store's objects check themselves."""
    if path := sources.local_path(file):
        with file_errors(file):
            now = path.stat()
        if (now.st_size, now.st_mtime_ns) != (file.size, file.times[0]):
            raise DataError(f"{file} changed while it was read. Start again once it rests.")
