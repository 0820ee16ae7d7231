"""The preparing half of the `image` setting: no image that would fail in an epoch is cached."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.steps.base import Rows
from batchwire_service.ingest.steps.media_check import MediaCheck
from batchwire_service.readers.base import Context


class ImageCheck(MediaCheck):
    """The step that proves that every image decodes, and notes their size."""

    setting = noun = "image"

    def __init__(self, schema: pa.Schema, settings: ImageSettings, context: Context) -> None:
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoder import ImageDecoder
        super().__init__(schema, settings.column, context)
        self._decoder = ImageDecoder(settings)

    def __call__(self, rows: Rows) -> Rows:
        rows, found = self._usable(rows, self._decoder.check)
        for index, (size, working) in enumerate(found):
            is_new = list(size) != self.notes.get("image_size")
            noted = {"image_size": list(size), "image_working_bytes": working}
            self.add_notes(self.notes, noted | {"first_image": is_new and rows.origin(index)})
        return rows

    @staticmethod
    def add_notes(notes: dict[str, Any], more: Mapping[str, Any]) -> None:
        """Keeps the images' output size, which must be one, and their greatest working memory."""
        if size := more.get("image_size"):
            known, first = notes.get("image_size") or size, notes.get("first_image")
            if size != known:
                raise DataError(
                    f"{more['first_image']} is {size[1]}x{size[0]}, but {first} is "
                    f"{known[1]}x{known[0]}. Give them one size, as with "
                    "image = { resize = 224 }."
                )
            notes.update(image_size=size, first_image=first or more["first_image"])
        notes.setdefault("image_size", None)
        working = (each.get("image_working_bytes", 0) for each in (notes, more))
        notes["image_working_bytes"] = max(working)
