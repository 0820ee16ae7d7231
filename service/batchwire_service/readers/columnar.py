"""Parquet and Arrow files, which may share a folder, with their Hugging Face features."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pyarrow as pa

from batchwire_service.errors import blaming
from batchwire_service.readers import arrow, huggingface, parquet
from batchwire_service.readers.base import Chunk, FileReader, Part
from batchwire_service.sources import SourceFile


class Columnar(FileReader):
    def parts(self) -> list[Part]:
        """A file with no rows has no say in the types, since its writer had to guess them."""
        parts, filled = super().parts(), []
        for part in parts:
            with blaming(part.file):
                if not self._module(part.file).is_empty(part.file):
                    filled.append(part)
        return filled or parts

    def schema(self, file: SourceFile) -> pa.Schema:
        return huggingface.with_features(self._module(file).schema(file))

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        module = self._module(file)
        media = huggingface.media_columns(module.schema(file))
        for batch, done in _one_ahead(module.read(file, columns)):
            yield huggingface.unwrap(batch, media), done

    def _module(self, file: SourceFile) -> ModuleType:
        with file.open() as opened:
            magic = opened.read(8)
        is_arrow = magic.startswith(arrow.MAGIC)
        named_arrow = file.relative.lower().endswith((".arrow", ".arrows", ".feather", ".ipc"))
        return arrow if is_arrow or (named_arrow and not magic.startswith(b"PAR1")) else parquet


def _one_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Decodes the next chunk while this one is written."""
    with ThreadPoolExecutor(1, "batchwire-read") as pool:
        coming = pool.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield chunk
