"""Image and audio folders. Each file is a row, and the folder that it lies in is its label."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import ClassVar

import pyarrow as pa

from batchwire_service.readers.base import CHUNK_BYTES, ORIGIN, Chunk, Context, Part, Reader
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile


class MediaFiles(Reader):
    """The reader of files that are each one row's bytes.

    Args:
        labels: For each split, each of its files with its label.
        classes: The vocabulary, if it has more than those labels.
    """

    column: ClassVar[str]
    partitioned = False
    rows_are_files = True

    def __init__(
        self,
        files: Sequence[SourceFile],
        context: Context,
        labels: Sequence[Mapping[SourceFile, str | None]] = (),
        classes: list[str] | None = None,
    ) -> None:
        super().__init__(files, context)
        self.encoded = {"label": classes}
        self._labels = labels

    def parts(self) -> list[Part]:
        labelled = any(any(own.values()) for own in self._labels)
        schema = pa.schema(
            {self.column: pa.binary()} | ({"label": pa.string()} if labelled else {})
        )
        given = set(self.files)
        splits = [{file: own[file] for file in own if file in given} for own in self._labels]
        return [
            Part(next(iter(own)), sum(file.size for file in own), schema, partial(self._read, own))
            for own in splits
            if own
        ]

    def _read(
        self, labels: Mapping[SourceFile, str | None], columns: Sequence[str]
    ) -> Iterator[Chunk]:
        files, start, size = list(labels), 0, 0
        for stop, file in enumerate(files, 1):
            self.context.check_row(file.size, str(file))
            size += file.size
            if size >= CHUNK_BYTES or stop == len(files):
                some = files[start:stop]
                batch = {
                    "label": pa.array([labels[file] for file in some], pa.string()),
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
