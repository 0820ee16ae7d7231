"""The step behind `image.cache = "decoded"`: each checked image is replaced by its pixels."""

from collections.abc import Iterator

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.concurrency import on_threads
from batchwire_service.core.errors import missing_extra
from batchwire_service.core.sizes import human
from batchwire_service.ingest.steps.base import IngestStep, Rows
from batchwire_service.readers.base import Context

_PIECE_BYTES = 16 * 2**20


class ImageDecode(IngestStep):
    """The step that replaces each image by its pixels, after logging how much cache they need.

    Args:
        source_bytes: The size of the dataset's files.
    """

    def __init__(
        self, schema: pa.Schema, settings: ImageSettings, context: Context, source_bytes: int
    ) -> None:
        super().__init__()
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoded import DecodedImages
        self._images, self._name = DecodedImages(settings), settings.column
        field = pa.field(self._name, pa.large_binary())
        self.schema = schema.set(schema.get_field_index(self._name), field)
        self._context, self._source_bytes, self._stated = context, source_bytes, False

    def pieces(self, rows: Rows) -> Iterator[Rows]:
        sizes = list(map(self._images.size_of, files := self._files(rows)))
        if files and not self._stated:
            others = sum(array.nbytes for name, array in rows.arrays.items() if name != self._name)
            stored = rows.source_bytes or others + sum(map(len, files))
            self._state_cost((others + sum(sizes)) / stored, len(files))
        start = filled = 0
        for index, size in enumerate(sizes):
            if filled and filled + size > _PIECE_BYTES:
                yield rows.slice(start, index)
                start, filled = index, 0
            filled += size
        yield rows.slice(start, len(sizes))

    def __call__(self, rows: Rows) -> Rows:
        images = on_threads(self._images.from_file, self._files(rows), self._context.threads)
        return rows._replace(arrays=rows.arrays | {self._name: pa.array(images, pa.large_binary())})

    def _files(self, rows: Rows) -> list[memoryview]:
        return [memoryview(each.as_buffer()) for each in nesting.plain(rows.arrays[self._name])]

    def _state_cost(self, growth: float, images: int) -> None:
        self._stated = True
        self._context.warn(
            "decoded",
            f'With image.cache = "decoded", {self._context.settings.path} will take about '
            f"{human(growth * self._source_bytes)} of the cache, {growth:.1f} times its files, "
            f"judging by the first {images} images.",
        )
