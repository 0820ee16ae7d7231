"""Folders of media. Each file is a row, and the folder that it lies in is its label."""

from collections.abc import Iterator, Mapping, Sequence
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
        masks: The file that gives each image's `mask`. Any other image has a null.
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
        masks: Mapping[SourceFile, SourceFile] | None = None,
    ) -> None:
        super().__init__(files, context)
        self.encoded, self._is_labelled, self._masks = {"label": classes}, is_labelled, masks or {}

    def parts(self) -> list[Part]:
        label = {"label": pa.string()} if self._is_labelled else {}
        mask = {"mask": pa.binary()} if self._masks else {}
        schema = pa.schema({self.column: pa.binary()} | mask | label)
        return [Part(self.files[0], sum(file.size for file in self.files), schema, self._read)]

    def _read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        files, start, size = self.files, 0, 0
        for stop, file in enumerate(files, 1):
            own = file.size + (mask.size if (mask := self._masks.get(file)) else 0)
            self.context.check_row(own, str(file))
            size += own
            if size >= CHUNK_BYTES or stop == len(files):
                yield self._batch(files[start:stop], columns), stop / len(files)
                start, size = stop, 0

    def _batch(self, files: Sequence[SourceFile], columns: Sequence[str]) -> pa.RecordBatch:
        arrays = {
            "label": pa.array(list(map(self.context.facts.get, files)), pa.string()),
            ORIGIN: pa.array(map(printable, files)),
        }
        if self.column in columns:
            arrays[self.column] = contents(files)
        if "mask" in columns:
            masks = list(map(self._masks.get, files))
            self.context.attached.update(filter(None, masks))
            arrays["mask"] = contents(masks)
        return pa.record_batch(arrays)


class Images(MediaFiles):
    """The reader of image folders."""

    column = "image"


class Audio(MediaFiles):
    """The reader of audio folders."""

    column = "audio"


class Videos(MediaFiles):
    """The reader of video folders."""

    column = "video"


def contents(files: Sequence[SourceFile | None]) -> pa.Array:
    """The bytes of each file, or a null for None. A file that recurs is read once."""
    distinct = list(dict.fromkeys(filter(None, files)))
    read = dict(zip(distinct, sources.each(methodcaller("content"), distinct), strict=True))
    return pa.array([file and read[file] for file in files], pa.large_binary())


def printable(file: SourceFile) -> str:
    return str(file) if str(file).isprintable() else ascii(str(file))[1:-1]
