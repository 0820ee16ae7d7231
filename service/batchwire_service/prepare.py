"""From a dataset's files to its cache entry, in one pass and bounded memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from batchwire_proto.errors import choices
from batchwire_service import readers, schemas, sources
from batchwire_service.cache.files import FolderWriter
from batchwire_service.cache.store import Store
from batchwire_service.cache.table import Table
from batchwire_service.cache.writer import TableWriter
from batchwire_service.encode import Encoder
from batchwire_service.errors import DataError
from batchwire_service.readers.base import Reader
from batchwire_service.settings import DatasetSettings
from batchwire_service.sources import SourceFile

# Takes the share done, from 0 to 1. It may raise to stop the work.
Progress = Callable[[float], None]
_Files = Sequence[tuple[SourceFile, Reader]]


def prepare(settings: DatasetSettings, store: Store, progress: Progress) -> Table:
    """The dataset's table: the cached one if its files and settings are unchanged."""
    files = readers.discover(settings)

    def build(folder: FolderWriter) -> dict[str, object]:
        layout = _write(_Scan(files, settings.columns), settings, folder, progress)
        if [file for file, _ in readers.discover(settings)] != [file for file, _ in files]:
            raise DataError(
                f"{settings.path} changed while it was read. Start again once it rests."
            )
        return layout

    identity = [str(sources.absolute(settings.path)), settings.model_dump(exclude={"path"})]
    stamp = [(file.relative, file.size, file.times) for file, _ in files]
    return Table(store.open(identity, stamp, build, progress))


class _Scan:
    """The rows of all files under one schema."""

    def __init__(self, files: _Files, wanted: list[str] | None) -> None:
        self._files = files
        self._own: list[pa.Schema] = []
        for file, reader in files:
            with _blaming(file):
                self._own.append(reader.schema(file))
        present = dict.fromkeys(name for schema in self._own for name in schema.names)
        _require(wanted or [], list(present), "columns")
        self.schema = schemas.unify(
            [
                (pa.schema([f for f in schema if wanted is None or f.name in wanted]), str(file))
                for schema, (file, _) in zip(self._own, files, strict=True)
            ]
        )
        if wanted:
            self.schema = pa.schema(map(self.schema.field, dict.fromkeys(wanted)))
        if not len(self.schema):
            raise DataError(f"{files[0][0]} has no columns.")

    def read(
        self, columns: list[str], progress: Progress
    ) -> Iterator[tuple[list[pa.Array], SourceFile]]:
        total, before = sum(file.size for file, _ in self._files) or 1, 0
        for (file, reader), schema in zip(self._files, self._own, strict=True):
            held = set(schema.names)
            # A file with none of the columns still has rows, which are null.
            asked = [name for name in columns if name in held] or schema.names[:1]
            with _blaming(file):
                for batch, done in reader.read(file, asked):
                    absent = pa.nulls(len(batch))
                    yield [batch.column(name) if name in held else absent for name in columns], file
                    progress((before + done * file.size) / total)
            before += file.size


def _write(
    scan: _Scan, settings: DatasetSettings, folder: FolderWriter, progress: Progress
) -> dict[str, object]:
    names = scan.schema.names
    _require(list(settings.encode), names, "encode")
    encoders = {
        name: Encoder(
            scan.schema.field(name),
            given,
            (arrays[0] for arrays, _ in scan.read([name], lambda _: progress(0))),
        )
        for name, given in settings.encode.items()
    }
    fields = [f.with_type(pa.int64()) if f.name in encoders else f for f in scan.schema]
    writer = TableWriter(pa.schema(fields), folder)
    for arrays, file in scan.read(names, progress):
        for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
            try:
                writer.append(index, encoders[name](array) if name in encoders else array)
            except pa.ArrowException as error:
                raise DataError(f"Column {name!r} in {file} cannot be served: {error}.") from error
        writer.end_chunk()
    facts = [
        dataclasses.replace(found, classes=encoders[name].classes) if name in encoders else found
        for name, found in zip(names, writer.facts(), strict=True)
    ]
    return writer.finish(facts)


def _require(names: list[str], present: list[str], setting: str) -> None:
    for name in names:
        if name not in present:
            raise DataError(f"`{setting}` names no column {name!r}. {choices(name, present)}")


@contextlib.contextmanager
def _blaming(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"Cannot read {file}: {reason}. Replace or remove the file.") from error
