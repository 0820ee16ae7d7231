"""The `image` stage: encoded images become uint8 tensors of one size."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError
from batchwire_service.cache.columns import byte_views
from batchwire_service.config.dataset import DatasetSettings, ImageSettings
from batchwire_service.core.errors import RowError, missing_extra
from batchwire_service.media.images.errors import BadImageError
from batchwire_service.stages.base import Seeds, Stage, Upstream

# Reading each image's header again, to claim just what it needs, pays only above this.
_SMALL_WORKING_BYTES = 8 * 2**20
# Other decodes end by themselves, so their memory is worth waiting for.
_WAIT_SECONDS = 30
# The settings that move pixels.
_GEOMETRY = "resize", "center_crop", "random_resized_crop", "flip"


class ImageStage(Stage):
    """Decodes, crops and resizes one column."""

    name = "image"
    title = "the image decoder"

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoded import DecodedImages
            from batchwire_service.media.images.decoder import ImageDecoder
            from batchwire_service.stages import image_targets
        image, notes = settings.image or ImageSettings(), upstream.table.stored.notes
        self.fingerprint = image.model_dump(exclude={"max_pixels"}, exclude_defaults=True)
        self._decoder: ImageDecoder | DecodedImages = (
            DecodedImages(image)
            if image.cache == "decoded"
            else ImageDecoder(image, checked=notes.get("image_checked", True))
        )
        self.borrows = [image.column]
        self._budget = upstream.budget
        self._working: float = notes["image_working_bytes"]
        # In stream mode no image has been seen yet.
        known = self._working if math.isfinite(self._working) else 0
        self.in_workers = upstream.workers.is_affordable(known)
        self._shape = (self._decoder.channels, *(notes["image_size"] or (1, 1)))
        self.row_bytes = size = math.prod(self._shape)
        field = pa.field(image.column, pa.fixed_shape_tensor(pa.uint8(), self._shape))
        self._field = ColumnStats(length=size, children=(ColumnStats(),)).attach(field)
        self.schema = upstream.schema.set(upstream.schema.get_field_index(field.name), self._field)
        self._geometry = [f"image.{key}" for key in _GEOMETRY if getattr(image, key)]
        self._targets = image_targets.find(image, upstream) if self._geometry else []
        self._feeds_code = settings.map is not None or settings.transform is not None

    def inputs(self, names: Sequence[str]) -> Sequence[str] | None:
        """Raises if the image would be moved, and its masks, boxes or keypoints would not."""
        if self._field.name not in names:
            return None
        if targets := [name for name in self._targets if name in names]:
            # Users' code is given every column, whichever the trainer asks for.
            where = "the dataset setting `columns`" if self._feeds_code else "Dataset(columns=...)"
            raise OptionError(
                f"{' and '.join(self._geometry)} would move the pixels of {self._field.name!r}, "
                f"but not the masks, boxes or keypoints in {', '.join(map(repr, targets))}, so "
                "they would no longer match. Crop, flip and resize them together in a `map`, in "
                f"place of those settings, or leave them out with {where}."
            )
        return names

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        index = batch.schema.get_field_index(self._field.name)
        images = byte_views(batch.column(index))
        pixels = np.empty((len(images), *self._shape), np.uint8)
        at, working = 0, self._working
        try:
            if working > _SMALL_WORKING_BYTES:
                working = 0
                for at, image in enumerate(images):  # noqa: B007 (an error names it)
                    working = max(working, self._decoder.working_bytes(_present(image)))
            with self._budget.claim(int(working), "Decoding an image", _WAIT_SECONDS):
                for at, seed in enumerate(seeds.values.tolist()):
                    chosen = seed if seeds.augment else None
                    self._decoder.decode_into(_present(images[at]), chosen, pixels[at])
        except BadImageError as error:
            problem = f"the image cannot be used, as {error}"
            remedy = "Correct it, or keep it out with `filters`"
            raise RowError(int(seeds.rows[at]), f"{problem}. {remedy}.") from error
        values = pa.Array.from_buffers(pa.uint8(), pixels.size, [None, pa.py_buffer(pixels)])
        lists = pa.FixedSizeListArray.from_arrays(values, math.prod(self._shape))
        return batch.set_column(index, self._field, self._field.type.wrap_array(lists))


def _present(image: memoryview | None) -> memoryview:
    if image is None:
        raise BadImageError("it is null")
    return image
