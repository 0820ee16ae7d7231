"""The step behind `image.cache = "decoded"`: each checked image is replaced by its pixels."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core import machine
from batchwire_service.core.errors import missing_extra
from batchwire_service.core.sizes import human
from batchwire_service.ingest.steps.base import IngestStep, Rows

log = logging.getLogger(__name__)

_PIECE_BYTES = 16 * 2**20


class ImageDecode(IngestStep):
    """The step that replaces each image by its pixels, after logging how much cache they need.

    Args:
        source: The dataset's path, for the log.
        source_bytes: The size of the dataset's files.
    """

    def __init__(
        self, schema: pa.Schema, settings: ImageSettings, source: str, source_bytes: int
    ) -> None:
        super().__init__()
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoded import DecodedImages
        self._images, self._name = DecodedImages(settings), settings.column
        field = pa.field(self._name, pa.large_binary())
        self.schema = schema.set(schema.get_field_index(self._name), field)
        self._source, self._source_bytes, self._stated = source, source_bytes, False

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
        with ThreadPoolExecutor(machine.cores()) as pool:
            images = list(pool.map(self._images.from_file, self._files(rows)))
        return rows._replace(arrays=rows.arrays | {self._name: pa.array(images, pa.large_binary())})

    def _files(self, rows: Rows) -> list[memoryview]:
        return [memoryview(each.as_buffer()) for each in nesting.plain(rows.arrays[self._name])]

    def _state_cost(self, growth: float, images: int) -> None:
        self._stated = True
        log.warning(
            'With image.cache = "decoded", %s will take about %s of the cache, %.1f times its '
            "files, judging by the first %d images.",
            *(self._source, human(growth * self._source_bytes), growth, images),
        )
