"""The preparing half of `image.masks`: no mask that would fail in an epoch is cached."""

from functools import partial

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.errors import choices
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.concurrency import on_threads
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.steps.base import IngestStep, Rows
from batchwire_service.ingest.steps.media_check import encoded_column
from batchwire_service.media.errors import BadMediaError
from batchwire_service.readers.base import Context


def check_mask_columns(schema: pa.Schema, settings: ImageSettings) -> None:
    """Raises unless each column of `image.masks` holds image files or planes of numbers."""
    for name in settings.masks:
        if name not in schema.names:
            raise DataError(
                f"`image.masks` names the column {name!r}, which the data lacks. "
                f"{choices(name, schema.names)}"
            )
        kind = schema.field(name).type
        item, rank = nesting.plain_type(kind), 0
        while nesting.is_list(item):
            item, rank = nesting.plain_type(item.field(0).type), rank + 1
        rank = len(kind.shape) if isinstance(kind, pa.FixedShapeTensorType) else rank
        is_number = pa.types.is_integer(item) or pa.types.is_floating(item) or item == pa.bool_()
        if not (nesting.is_bytes(item) if rank == 0 else is_number and rank in (2, 3)):
            raise DataError(
                f"`image.masks` takes one image file or [H, W] array for each row, but column "
                f"{name!r} is {kind}. Take it out of `image.masks`, and convert it in a `map`."
            )


class MaskCheck(IngestStep):
    """The step that proves that every mask holds ids and fits its image, which is still a file."""

    def __init__(self, schema: pa.Schema, settings: ImageSettings, context: Context) -> None:
        super().__init__()
        with missing_extra("images", "image"):
            from batchwire_service.media.images import masks
            from batchwire_service.media.images.decoder import ImageDecoder
        encoded_column(schema, settings.column, "image")
        check_mask_columns(schema, settings)
        self.schema, self._settings, self._context = schema, settings, context
        self._masks, self._decoder = masks, ImageDecoder(settings)

    def __call__(self, rows: Rows) -> Rows:
        images = nesting.plain(rows.arrays[self._settings.column])
        examine = partial(self._problem, rows, images)
        problems = on_threads(examine, range(len(images)), self._context.threads)
        for index, problem in enumerate(problems):
            if problem:
                self._context.malformed(rows.origin(index), problem)
        return rows.take(np.flatnonzero([not p for p in problems])) if any(problems) else rows

    def _problem(self, rows: Rows, images: pa.Array, index: int) -> str | None:
        """What is wrong with a row's masks. A bad image is left for the images' own check."""
        try:
            image = memoryview(images[index].as_buffer() or b"")
            size, turn = self._decoder.upright(image)
        except BadMediaError:
            return None
        for name in self._settings.masks:
            try:
                self._masks.read(rows.arrays[name].slice(index, 1), size, turn)
            except BadMediaError as error:
                return f"the mask {name!r} cannot be used, as {error}"
        return None
