"""Image and audio folders. Each file is a row, and the folder that it lies in is its label."""

from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import ClassVar

import pyarrow as pa

from batchwire_service.readers.base import CHUNK_BYTES, ORIGIN, Chunk, Context, Part, Reader
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile


class MediaFiles(Reader):
    """The reader of files that are each one row's bytes. A file's `facts` are its label.

    Args:
        is_labelled: Some file of the dataset has a label.
        classes: The vocabulary, if it has more than those labels.
    """

    column: ClassVar[str]
    partitioned = False
    rows_are_files = True

    def __init__(
        self,
        files: Sequence[SourceFile],
        context: Context,
        is_labelled: bool = False,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__(files, context)
        self.encoded, self._is_labelled = {"label": classes}, is_labelled

    def parts(self) -> list[Part]:
        label = {"label": pa.string()} if self._is_labelled else {}
        schema = pa.schema({self.column: pa.binary()} | label)
        return [Part(self.files[0], sum(file.size for file in self.files), schema, self._read)]

    def _read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        files, start, size = self.files, 0, 0
        for stop, file in enumerate(files, 1):
            self.context.check_row(file.size, str(file))
            size += file.size
            if size >= CHUNK_BYTES or stop == len(files):
                some = files[start:stop]
                batch = {
                    "label": pa.array(list(map(self.context.facts.get, some)), pa.string()),
                    ORIGIN: pa.array(map(printable, some)),
                }
                if self.column in columns:
                    batch[self.column] = contents(some)
                yield pa.record_batch(batch), stop / len(files)
                start, size = stop, 0


class Images(MediaFiles):
    """The reader of image folders."""

    column = "image"


class Audio(MediaFiles):
    """The reader of audio folders."""

    column = "audio"


def contents(files: Sequence[SourceFile]) -> pa.Array:
    return pa.array(list(sources.each(methodcaller("content"), files)), pa.large_binary())


def printable(file: SourceFile) -> str:
    return str(file) if str(file).isprintable() else ascii(str(file))[1:-1]
