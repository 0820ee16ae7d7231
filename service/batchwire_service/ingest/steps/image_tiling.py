"""The step that caches JPEGs in tiles, so that an epoch decodes only those that a crop touches."""

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.concurrency import on_threads
from batchwire_service.core.errors import missing_extra
from batchwire_service.ingest.steps.base import IngestStep, Rows
from batchwire_service.readers.base import Context


def is_tiled(settings: ImageSettings) -> bool:
    """Whether these settings decode only a part of each cached file."""
    crop = settings.random_resized_crop or settings.center_crop
    return bool(crop) and settings.cache == "encoded"


class ImageTiling(IngestStep):
    """Replaces each checked JPEG by its tiled form. Fingerprints and grouping go by the files."""

    only_recodes = True

    def __init__(self, schema: pa.Schema, settings: ImageSettings, context: Context) -> None:
        super().__init__()
        with missing_extra("images", "image"):
            from batchwire_service.media.images import tiles, transcoding
        self.schema, self._name, self._context = schema, settings.column, context
        self._tiled = tiles.tiled
        if not transcoding.is_available():
            context.warn(
                "tiles",
                "JPEGs are decoded whole, which is slower, since this Pillow's libjpeg cannot cut "
                "them into tiles. Install Pillow's own wheel with `pip install --force-reinstall "
                "--only-binary pillow pillow`, and delete the cache.",
            )

    def __call__(self, rows: Rows) -> Rows:
        given = nesting.plain(rows.arrays[self._name])
        files = [memoryview(each.as_buffer()).cast("B") for each in given]
        results = on_threads(self._tiled, files, self._context.threads)
        cached = pa.array(
            [own or file for own, file in zip(results, files, strict=True)], given.type
        )
        return rows._replace(
            arrays=rows.arrays | {self._name: cached},
            lengths={**rows.lengths, self._name: np.array(list(map(len, files)), np.int64)},
            hashed={**rows.hashed, self._name: rows.arrays[self._name]},
        )
