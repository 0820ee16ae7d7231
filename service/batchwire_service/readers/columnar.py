"""Parquet and Arrow files, which may share a folder, with their Hugging Face features."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from batchwire_service.core.concurrency import read_ahead
from batchwire_service.readers import arrow, metadata, parquet
from batchwire_service.readers.base import Chunk, Context, Part, Reader
from batchwire_service.readers.column_types import Path, StoredSchema, TypeDecoder, decoders
from batchwire_service.readers.parquet_fetch import Fetcher
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile


class Columnar(Reader):
    """The reader of Parquet and Arrow files."""

    def __init__(self, files: Sequence[SourceFile], context: Context) -> None:
        super().__init__(files, context)
        self._units: dict[Path, str] = {}

    def parts(self) -> list[Part]:
        """One part for each file that has rows. An empty one's writer had to guess its types."""
        read_parquet = partial(parquet.read, fetcher=Fetcher(self.context.tick))
        seen, schemas = [], dict[StoredSchema, StoredSchema]()
        for file, found in zip(self.files, sources.each(metadata.of, self.files), strict=True):
            self.context.tick()
            # Equal schemas are kept once.
            seen.append(
                (file, found._replace(stored=schemas.setdefault(found.stored, found.stored)))
            )
        self.context.evidence.is_blank = all(found.is_empty for _, found in seen)
        seen = [(file, found) for file, found in seen if not found.is_empty] or seen
        made = decoders(((found.stored, file) for file, found in seen), self.context, self._units)
        parts = []
        for file, found in seen:
            decoder = made[found.stored]
            read = partial(_read, arrow.read if found.is_arrow else read_parquet, file, decoder)
            parts.append(Part(file, file.size, decoder.schema, read))
        return parts


def _read(
    read: Callable[[SourceFile, Sequence[str]], Iterator[Chunk]],
    file: SourceFile,
    decoder: TypeDecoder,
    columns: Sequence[str],
) -> Iterator[Chunk]:
    for batch, done in read_ahead(read(file, columns)):
        yield decoder(batch, file), done
