"""Preparing: writing the rows of a dataset's files to its cache entry, in bounded memory."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import pyarrow as pa

from batchwire_service.cache.files import CacheEntry, FolderWriter
from batchwire_service.cache.rows import CachedRows
from batchwire_service.cache.store import CacheStore
from batchwire_service.cache.writer import TableWriter
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.packing import Ending
from batchwire_service.config.shard import Shard
from batchwire_service.core.errors import DataError, MalformedError
from batchwire_service.ingest import partitions, series, tokenizer
from batchwire_service.ingest.column_settings import ColumnSettings, column_errors
from batchwire_service.ingest.discovery import LeftOut, discover
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.scan import Scan
from batchwire_service.ingest.shards import division, manifest
from batchwire_service.ingest.shards.record import Columns, IngestRecorder, ShardRecord
from batchwire_service.ingest.steps.audio_check import AudioCheck
from batchwire_service.ingest.steps.base import IngestStep, Rows
from batchwire_service.ingest.steps.chat import chat
from batchwire_service.ingest.steps.documents import documents
from batchwire_service.ingest.steps.image_check import ImageCheck
from batchwire_service.ingest.steps.image_decode import ImageDecode
from batchwire_service.ingest.steps.tokenize import Tokenize
from batchwire_service.ingest.survey import Survey
from batchwire_service.readers.base import Context, Part, Reader, SchemaRevisedError
from batchwire_service.readers.evidence import Evidence
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

# Takes the share done, from 0 to 1. It may raise to stop the work.
Progress = Callable[[float], None]

EntryLayout = dict[str, object]

# These change nothing in the cache, so changing them does not rebuild it.
_SERVING_ONLY: dict[str, Any] = {
    **dict.fromkeys(
        ["transform", "transform_version", "transform_workers", "transform_processes"], True
    ),
    **dict.fromkeys(["source", "source_args", "source_version", "source_cache"], True),
    **dict.fromkeys(["map", "map_version", "row_schema"], True),
    "path": True,
    "endpoint": True,
    "virtual_hosted": True,
    "pack": {"length"},
    "image": {"flip", "scale", "ratio"},
}


def prepare(
    found: DatasetFiles,
    settings: DatasetSettings,
    store: CacheStore,
    progress: Progress,
    stopping: threading.Event,
    shard: Shard | None = None,
    *,
    only_cached: bool = False,
) -> dict[str, CachedRows]:
    """The rows of each split: the cached ones if the files and settings are unchanged."""

    def part_of(whole: DatasetFiles) -> tuple[DatasetFiles, object]:
        if shard is None:
            return whole, whole.stamp()
        own = division.divide(whole, shard, settings.path)
        return own, [own.stamp(), division.listing_digest(whole), manifest.VERSION]

    own, stamp = part_of(found)
    loaded = tokenizer.load(settings.tokenize) if settings.tokenize else None

    def build(folder: FolderWriter) -> EntryLayout:
        share = 0.0

        def advance(done: float) -> None:
            nonlocal share
            progress(share := done)

        record = ShardRecord(found, own, loaded) if shard else IngestRecorder()
        with sources.preparing(own.files, folder.path, lambda: progress(share)):
            every = found.files if shard and shard.total > 1 else []
            job = _Preparation(own, every, settings, loaded, folder, advance, record)
            try:
                layout = job.run()
            except MalformedError as error:
                raise DataError(f"{error} {job.advice_on_skipping()}") from None
        if found.version is None and part_of(discover(settings, stopping))[1] != stamp:
            raise DataError(
                f"{settings.path} changed while it was read. Start again once it rests."
            )
        return layout

    vocabulary = loaded and loaded.stamp()
    if only_cached:
        entry = store.find(_identity(settings, shard), [stamp, vocabulary], progress)
        return _splits(entry) if entry else {}
    return _splits(store.open(_identity(settings, shard), [stamp, vocabulary], build, progress))


def recover(
    settings: DatasetSettings, store: CacheStore, progress: Progress, shard: Shard | None
) -> dict[str, CachedRows] | None:
    """What `prepare` last gave, if the cache still holds it. The source may be gone by now."""
    entry = store.reopen(_identity(settings, shard), progress)
    return _splits(entry) if entry else None


def all_malformed(settings: DatasetSettings) -> DataError:
    return DataError(f"Every row of {settings.path} is malformed. The log names the first.")


def _identity(settings: DatasetSettings, shard: Shard | None) -> object:
    where = sources.identity(settings.location)
    # Which documents fit a row is settled while preparing.
    row = settings.pack and settings.pack.whole and settings.pack.length
    return [where, settings.model_dump(exclude=_SERVING_ONLY), row, *(shard or ())]


def _splits(entry: CacheEntry) -> dict[str, CachedRows]:
    splits = enumerate(entry.layout)
    return {name: CachedRows(entry.within(f"{i}-", entry.layout[name])) for i, name in splits}


@dataclass
class _Preparation:
    """One pass over a dataset's files, or a shard's, that writes their rows to `folder`."""

    found: DatasetFiles
    all_files: Sequence[SourceFile]
    settings: DatasetSettings
    tokenizer: tokenizer.Tokenizer | None
    folder: FolderWriter
    progress: Progress
    record: IngestRecorder

    def __post_init__(self) -> None:
        self._context = Context(self.settings, self.folder.path, lambda: self._advance(0))
        self._context.all_files = self.all_files
        self._done, self._total = 0, sum(file.size for file in self.found.files) or 1

    def run(self) -> EntryLayout:
        reader = self.found.reader(self.found.files, self._context)
        while True:
            try:
                return self._write(reader)
            except SchemaRevisedError:
                self.folder.clear()
                self._done = 0

    def advice_on_skipping(self) -> str:
        """Reads on past the malformed row that stopped `run`, to learn if skipping would help."""
        survey = Survey(self._total, lambda: self.progress(0))
        skipping = self.settings.model_copy(update={"on_error": "skip"})
        trial = replace(self, settings=skipping, progress=survey.advance, record=survey)
        self.folder.clear()
        return survey.advice(self._done, trial._context, trial.run)

    def _advance(self, size: int) -> None:
        self._done += size
        self.progress(min(1, self._done / self._total))

    def _write(self, reader: Reader) -> EntryLayout:
        self._context.evidence = Evidence()
        parts = reader.parts()
        members = series.members(self.found, {p.file: p.schema for p in parts}, self.settings)
        if not self.all_files:
            series.check(members, self.settings.path)
        if reader.partitioned:
            parts = partitions.add_columns(parts, self._context)
        with self._naming_own_files():
            scan = Scan(parts, self._context)
            shaping = ColumnSettings(scan, self.settings, reader.encoded)
        self._learn(shaping, scan, parts)
        with self._naming_own_files():
            steps = self._steps(scan.schema, reader)
            schema = shaping.schema(steps[-1].schema if steps else scan.schema)
        writers, skipped = [], []
        for index, (split, files) in enumerate(self.found.splits.items()):
            self.record.begin(split, reader)
            writers.append(writer := TableWriter(schema, self.folder.within(f"{index}-")))
            before, mine = self._context.skipped, set(files)
            for part in (part for part in parts if part.file in mine):
                for rows in self._chunks(scan, part, steps):
                    for column, (name, array) in enumerate(rows.arrays.items()):
                        with column_errors(name, part):
                            writer.append(column, shaping.encoded(name, array, part))
                    for name, lengths in rows.lengths.items():
                        writer.append_lengths(name, lengths)
                    writer.end_chunk()
                    self.record.add(rows.arrays)
                self.record.end_part(writer.rows)
            skipped.append(self._context.skipped - before)
            if skipped[-1] and not writer.rows and not self.all_files:
                raise all_malformed(self.settings)
        if self.all_files:
            reader.note_evidence()
        notes = {key: value for step in steps for key, value in step.notes.items()}
        notes["warnings"] = [warning for step in steps for warning in step.warnings()]
        notes["left_out"] = LeftOut.of(self._context.left_out)
        columns = Columns(scan, schema, shaping, writers, self._context.evidence, members)
        layouts: EntryLayout = {}
        for name, writer, count in zip(self.found.splits, writers, skipped, strict=True):
            layout = writer.finish(writers) | {"skipped": count}
            own = self.record.notes(name, layout, columns)
            layouts[name] = layout | {"notes": notes | own}
        return layouts

    @contextlib.contextmanager
    def _naming_own_files(self) -> Iterator[None]:
        """Makes a data error say that this shard saw only its own files."""
        try:
            yield
        except DataError as error:
            if not self.all_files:
                raise
            first, last = self.found.files[0].relative, self.found.files[-1].relative
            raise type(error)(
                f"{error} That goes by this shard's files alone, from {first} to {last}. If other "
                "files differ, give all the same columns, or use fewer shards."
            ) from error

    def _chunks(self, scan: Scan, part: Part, steps: Sequence[IngestStep]) -> Iterator[Rows]:
        chunks: Iterable[Rows] = scan.read(part, scan.schema.names, self._advance)
        for step in steps:
            chunks = map(step, chain.from_iterable(map(step.pieces, chunks)))
        yield from chunks
        if steps and (held := steps[-1].flush()):
            yield Rows(held, lambda _: str(part.file))

    def _steps(self, schema: pa.Schema, reader: Reader) -> list[IngestStep]:
        settings, steps = self.settings, list[IngestStep]()
        if settings.image:
            steps.append(ImageCheck(schema, settings.image, self._context))
        if settings.image and settings.image.cache == "decoded":
            steps.append(ImageDecode(schema, settings.image, settings.path, self._total))
            schema = steps[-1].schema
        ending: Ending | None = "if_missing" if reader.may_be_ended else None
        if settings.tokenize and self.tokenizer:
            kind = chat if settings.tokenize.chat else Tokenize
            steps.append(step := kind(schema, settings.tokenize, self.tokenizer, self._context))
            schema, ending = step.schema, "never" if step.ends_documents else "if_missing"
        if settings.pack:
            steps.append(documents(schema, settings.pack, self.tokenizer, ending, self._context))
        if settings.audio:
            steps.append(AudioCheck(steps[-1].schema if steps else schema, self._context))
        return steps

    def _learn(self, shaping: ColumnSettings, scan: Scan, parts: Sequence[Part]) -> None:
        """Learns the vocabularies that `encode` does not give, in one more pass over all splits."""
        # Which rows are skipped depends on all their columns.
        columns = scan.schema.names if self.settings.on_error == "skip" else shaping.unlearned
        for part in parts if shaping.unlearned else ():
            for rows in scan.read(part, columns, lambda _: self._advance(0)):
                for name in shaping.unlearned:
                    with column_errors(name, part):
                        shaping.encoders[name].learn(rows.arrays[name])
