"""Parquet and Arrow files, which may share a folder, with their Hugging Face features."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import file_errors
from batchwire_service.readers import arrow, huggingface, metadata, parquet
from batchwire_service.readers.base import Chunk, Part, Reader
from batchwire_service.readers.parquet_fetch import Fetcher
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile


class Columnar(Reader):
    """The reader of Parquet and Arrow files."""

    def parts(self) -> list[Part]:
        """A file with no rows has no say in the types, since its writer had to guess them."""
        read_parquet = partial(parquet.read, fetcher=Fetcher(self.context.tick))
        parts, filled = [], []
        for file, found in zip(self.files, sources.each(metadata.of, self.files), strict=True):
            self.context.tick()
            with file_errors(file):
                schema = huggingface.with_features(found.schema)
                media = huggingface.media_columns(found.schema)
            read = partial(_read, arrow.read if found.is_arrow else read_parquet, file, media)
            parts.append(Part(file, file.size, schema, read))
            if not found.is_empty:
                filled.append(parts[-1])
        return filled or parts


def _read(
    read: Callable[[SourceFile, Sequence[str]], Iterator[Chunk]],
    file: SourceFile,
    media: Sequence[str],
    columns: Sequence[str],
) -> Iterator[Chunk]:
    """Decodes the next chunk while this one is written."""
    chunks = repeat(read(file, columns))
    with ThreadPoolExecutor(1, "batchwire-read") as pool:
        for chunk in ordered_map(pool, lambda each: next(each, None), chunks, 1):
            if chunk is None:
                return
            yield huggingface.unwrap(chunk[0], media), chunk[1]
