"""Parquet and Arrow files, which may share a folder, with their Hugging Face features."""

from collections.abc import Iterator, Sequence
from types import ModuleType

import pyarrow as pa

from batchwire_service.readers import arrow, huggingface, parquet
from batchwire_service.readers.base import Chunk, FileReader
from batchwire_service.sources import SourceFile


class Columnar(FileReader):
    def schema(self, file: SourceFile) -> pa.Schema:
        return huggingface.with_features(self._module(file).schema(file))

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        module = self._module(file)
        media = huggingface.media_columns(module.schema(file))
        for batch, done in module.read(file, columns):
            yield huggingface.unwrap(batch, media), done

    def _module(self, file: SourceFile) -> ModuleType:
        with file.open() as opened:
            magic = opened.read(4)
        is_arrow = magic in (b"ARRO", b"FEA1", b"\xff\xff\xff\xff")
        named_arrow = file.relative.lower().endswith((".arrow", ".arrows", ".feather", ".ipc"))
        return arrow if is_arrow or (named_arrow and magic != b"PAR1") else parquet
