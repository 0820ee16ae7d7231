"""Image folders. Each file is a row, and its folder's path is its label."""

from collections.abc import Iterator, Sequence
from operator import methodcaller

import pyarrow as pa

from batchwire_service.readers.base import CHUNK_BYTES, ORIGIN, Chunk, Part, Reader
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile


class Images(Reader):
    """The reader of image folders."""

    encoded = ("label",)
    partitioned = False

    def parts(self) -> list[Part]:
        labelled = any("/" in file.relative for file in self.files)
        schema = pa.schema({"image": pa.binary()} | ({"label": pa.string()} if labelled else {}))
        return [Part(self.files[0], sum(file.size for file in self.files), schema, self._read)]

    def _read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        start = size = 0
        for stop, file in enumerate(self.files, 1):
            self.context.check_row(file.size, str(file))
            size += file.size
            if size >= CHUNK_BYTES or stop == len(self.files):
                yield self._batch(self.files[start:stop], columns), stop / len(self.files)
                start, size = stop, 0

    def _batch(self, files: Sequence[SourceFile], columns: Sequence[str]) -> pa.RecordBatch:
        labels = [file.relative.rpartition("/")[0] or None for file in files]
        batch = {
            "label": pa.array(labels, pa.string()),
            ORIGIN: pa.array(
                [ascii(str(f))[1:-1] if not str(f).isprintable() else str(f) for f in files]
            ),
        }
        if "image" in columns:
            contents = sources.each(methodcaller("content"), files)
            batch["image"] = pa.array(list(contents), pa.large_binary())
        return pa.record_batch(batch)
