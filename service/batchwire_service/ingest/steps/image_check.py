"""The preparing half of the `image` setting: no image that would fail in an epoch is cached."""

import pyarrow as pa

from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.steps.base import Rows
from batchwire_service.ingest.steps.media_check import MediaCheck
from batchwire_service.media.images.errors import BadImageError
from batchwire_service.readers.base import Context


class ImageCheck(MediaCheck):
    """The step that proves that every image decodes, and notes their size."""

    setting = noun = "image"
    refusal = BadImageError

    def __init__(self, schema: pa.Schema, settings: ImageSettings, context: Context) -> None:
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoder import ImageDecoder
        super().__init__(schema, settings.column, context)
        self._decoder = ImageDecoder(settings)
        self._first = ""
        self.notes.update(image_size=None, image_working_bytes=0)

    def __call__(self, rows: Rows) -> Rows:
        rows, found = self._usable(rows, self._decoder.check)
        for index, (size, working) in enumerate(found):
            self._note(size, working, rows.origin(index))
        return rows

    def _note(self, size: tuple[int, int], working: int, origin: str) -> None:
        """Records an image's output size and working memory. All must have one size."""
        known = self.notes["image_size"] or size
        self._first = self._first or origin
        if size != known:
            raise DataError(
                f"{origin} is {size[1]}x{size[0]}, but {self._first} is {known[1]}x{known[0]}. "
                "Give them one size, as with image = { resize = 224 }."
            )
        self.notes["image_size"] = size
        self.notes["image_working_bytes"] = max(self.notes["image_working_bytes"], working)
