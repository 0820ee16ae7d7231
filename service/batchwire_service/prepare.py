"""From a dataset's files to its cache entry, in bounded memory."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from batchwire_proto.facts import Facts
from batchwire_service import partitions, sources
from batchwire_service.cache.files import FolderWriter
from batchwire_service.cache.store import Store
from batchwire_service.cache.table import Table
from batchwire_service.cache.writer import TableWriter
from batchwire_service.dataset_settings import DatasetSettings
from batchwire_service.discovery import Found, discover
from batchwire_service.encode import Encoder
from batchwire_service.errors import DataError
from batchwire_service.readers.base import Context, Part, Reader, SchemaRevisedError
from batchwire_service.readers.images import Images
from batchwire_service.reshape import reshaped
from batchwire_service.scan import Scan

# Takes the share done, from 0 to 1. It may raise to stop the work.
Progress = Callable[[float], None]

Layout = dict[str, object]


def prepare(settings: DatasetSettings, store: Store, progress: Progress) -> dict[str, Table]:
    """The table of each split: the cached ones if the files and settings are unchanged."""
    found = discover(settings)
    found.warn(settings.path)

    def build(folder: FolderWriter) -> Layout:
        layout = _Job(found, settings, folder, progress).run()
        if discover(settings).splits != found.splits:
            raise DataError(
                f"{settings.path} changed while it was read. Start again once it rests."
            )
        return layout

    identity = [sources.absolute(settings.path), settings.model_dump(exclude={"path"})]
    stamp = {
        name: [(f.relative, f.size, f.times) for f in files] for name, files in found.splits.items()
    }
    entry = store.open(identity, stamp, build, progress)
    return {
        name: Table(entry.within(f"{i}-", entry.layout[name]))
        for i, name in enumerate(found.splits)
    }


class _Job:
    def __init__(
        self, found: Found, settings: DatasetSettings, folder: FolderWriter, progress: Progress
    ) -> None:
        self._found = found
        self._settings = settings
        self._folder = folder
        self._progress = progress
        self._context = Context(settings, folder.path, lambda: self._advance(0))
        self._done, self._total = 0, sum(file.size for file in found.files) or 1

    def run(self) -> Layout:
        reader = self._found.reader(self._found.files, self._context)
        while True:
            try:
                return self._write(reader)
            except SchemaRevisedError:
                self._folder.clear()
                self._done = 0

    def _advance(self, size: int) -> None:
        self._done += size
        self._progress(min(1, self._done / self._total))

    def _write(self, reader: Reader) -> Layout:
        parts = reader.parts()
        if not isinstance(reader, Images):
            parts = partitions.add_columns(parts)
        scan = Scan(parts, self._context)
        encoders = self._encoders(scan, parts, reader)
        schema = self._served_schema(scan, encoders)
        writers, skipped = [], []
        for index, files in enumerate(self._found.splits.values()):
            writers.append(writer := TableWriter(schema, self._folder.within(f"{index}-")))
            self._context.skipped, mine = 0, set(files)
            own = [part for part in parts if part.file in mine]
            for arrays, part in scan.read(own, schema.names, self._advance):
                for column, (name, array) in enumerate(arrays.items()):
                    try:
                        writer.append(column, encoders[name](array) if name in encoders else array)
                    except pa.ArrowException as error:
                        raise _unservable(name, part, error) from error
                writer.end_chunk()
            skipped.append(self._context.skipped)
        return {
            name: writer.finish(writers) | {"skipped": count}
            for name, writer, count in zip(self._found.splits, writers, skipped, strict=True)
        }

    def _encoders(self, scan: Scan, parts: Sequence[Part], reader: Reader) -> dict[str, Encoder]:
        """Vocabularies that are not given take one more pass, over all splits."""
        implied = (self._settings.rename.get(name, name) for name in reader.encoded)
        given = {name: None for name in implied if name in scan.schema.names} | {
            scan.resolve(name, "encode"): words for name, words in self._settings.encode.items()
        }
        encoders = {name: Encoder(scan.schema.field(name), words) for name, words in given.items()}
        if learning := [name for name, words in given.items() if words is None]:
            # Which rows are skipped depends on all their columns.
            columns = scan.schema.names if self._settings.on_error == "skip" else learning
            for arrays, part in scan.read(parts, columns, lambda _: self._advance(0)):
                for name in learning:
                    try:
                        encoders[name].learn(arrays[name])
                    except pa.ArrowException as error:
                        raise _unservable(name, part, error) from error
        return encoders

    def _served_schema(self, scan: Scan, encoders: dict[str, Encoder]) -> pa.Schema:
        shapes = {
            scan.resolve(name, "shape"): shape for name, shape in self._settings.shape.items()
        }
        fields = []
        for field in scan.schema:
            if field.name in shapes:
                field = reshaped(field, shapes[field.name])
            if field.name in encoders:
                hint = Facts(classes=encoders[field.name].classes)
                field = hint.attach(field.with_type(pa.int64()))
            fields.append(field)
        return pa.schema(fields)


def _unservable(column: str, part: Part, error: Exception) -> DataError:
    return DataError(f"Column {column!r} in {part.file} cannot be served: {error}.")
