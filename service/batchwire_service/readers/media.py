"""Folders of media. Each file is a row, and the folder that it lies in is its label."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
            self.context.check_row(own := self._size(file), str(file))
            size += own
            if size >= CHUNK_BYTES or stop == len(files):
                some = files[start:stop]
                batch = {
                    "label": pa.array(list(map(self.context.facts.get, some)), pa.string()),
                    ORIGIN: pa.array(map(printable, some)),
                }
                yield pa.record_batch(batch | self._contents(some, columns)), stop / len(files)
                start, size = stop, 0

    def _size(self, file: SourceFile) -> int:
        return file.size

    def _contents(self, files: Sequence[SourceFile], columns: Sequence[str]) -> dict[str, pa.Array]:
        return {self.column: contents(files)} if self.column in columns else {}


class Images(MediaFiles):
    """The reader of image folders."""

    column = "image"


class MaskedImages(Images):
    """The reader of image folders in which each image has a file of `masks`, or else a null."""

    def __init__(
        self,
        files: Sequence[SourceFile],
        context: Context,
        is_labelled: bool,
        masks: Mapping[SourceFile, SourceFile],
    ) -> None:
        super().__init__(files, context, is_labelled)
        self._masks = masks

    def parts(self) -> list[Part]:
        mask = pa.field("mask", pa.binary())
        return [replace(part, schema=part.schema.insert(1, mask)) for part in super().parts()]

    def _size(self, file: SourceFile) -> int:
        return file.size + (self._masks[file].size if file in self._masks else 0)

    def _contents(self, files: Sequence[SourceFile], columns: Sequence[str]) -> dict[str, pa.Array]:
        arrays = super()._contents(files, columns)
        if "mask" in columns:
            masks = {file: self._masks[file] for file in files if file in self._masks}
            self.context.attached.update(masks.values())
            places = {file: place for place, file in enumerate(masks)}
            indices = pa.array(map(places.get, files), pa.int64())
            arrays["mask"] = contents(list(masks.values())).take(indices)
        return arrays


class Audio(MediaFiles):
    """The reader of audio folders."""

    column = "audio"


class Videos(MediaFiles):
    """The reader of video folders."""

    column = "video"


def contents(files: Sequence[SourceFile]) -> pa.Array:
    return pa.array(list(sources.each(methodcaller("content"), files)), pa.large_binary())


def printable(file: SourceFile) -> str:
    return str(file) if str(file).isprintable() else ascii(str(file))[1:-1]
