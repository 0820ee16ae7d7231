"""The preparing half of the `image` setting: no image that would fail in an epoch is cached."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core import machine
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.steps.base import Rows, Step, column_of
from batchwire_service.media.images.errors import BadImageError
from batchwire_service.readers.base import Context


def image_column(schema: pa.Schema, settings: ImageSettings) -> str:
    """The name of the column to decode. Raises unless it holds bytes."""
    field = column_of(schema, settings.column, "image")
    if not nesting.is_bytes(nesting.plain_type(field.type)):
        raise DataError(f"`image` takes encoded bytes, but column {field.name!r} is {field.type}.")
    return str(field.name)


class ImageCheck(Step):
    """The step that proves that every image decodes, and notes their size."""

    def __init__(self, schema: pa.Schema, settings: ImageSettings, context: Context) -> None:
        super().__init__()
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoder import Decoder
        self.schema = schema
        self._name = image_column(schema, settings)
        self._decoder = Decoder(settings)
        self._context = context
        self._first = ""
        self.notes.update(image_size=None, image_working_bytes=0)

    def __call__(self, rows: Rows) -> Rows:
        column = nesting.plain(rows.arrays[self._name])
        with ThreadPoolExecutor(machine.cores()) as pool:
            results = list(pool.map(self._check, column))
        for index, result in enumerate(results):
            if isinstance(result, str):
                problem = f"the image cannot be used, as {result}"
                self._context.malformed(rows.origin(index), problem)
            else:
                self._note(*result, rows.origin(index))
        good = np.flatnonzero([not isinstance(result, str) for result in results])
        if len(good) == len(column):
            return rows
        arrays = {name: nesting.take(array, good) for name, array in rows.arrays.items()}
        return Rows(arrays, lambda index: rows.origin(int(good[index])), rows.source_bytes)

    def _check(self, image: pa.Scalar) -> tuple[tuple[int, int], int] | str:
        if not image.is_valid:
            return "it is null"
        data = memoryview(image.as_buffer()).cast("B")
        try:
            return self._decoder.check(data), self._decoder.working_bytes(data)
        except BadImageError as error:
            return str(error)

    def _note(self, size: tuple[int, int], working: int, origin: str) -> None:
        known = self.notes["image_size"] or size
        self._first = self._first or origin
        if size != known:
            raise DataError(
                f"{origin} is {size[1]}x{size[0]}, but {self._first} is {known[1]}x{known[0]}. "
                "Give them one size, as with image = { resize = 224 }."
            )
        self.notes["image_size"] = size
        self.notes["image_working_bytes"] = max(self.notes["image_working_bytes"], working)
