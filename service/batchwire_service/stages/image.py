"""The `image` stage: encoded images become uint8 tensors of one size, and their masks int32."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array
from batchwire_service.cache.columns import byte_views
from batchwire_service.config.dataset import DatasetSettings, ImageSettings
from batchwire_service.core.budget import DECODE_WAIT_SECONDS
from batchwire_service.core.errors import missing_extra
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images.geometry import plan_crop
from batchwire_service.stages.base import (
    Seeds,
    Stage,
    Upstream,
    dense_field,
    unusable,
)

# Reading each image's header again, to claim just what it needs, pays only above this.
_SMALL_WORKING_BYTES = 8 * 2**20
# The settings that move pixels.
_GEOMETRY = "resize", "center_crop", "random_resized_crop", "flip"


class ImageStage(Stage):
    """Decodes, crops and resizes one column of images, and any columns of their masks."""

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
        self.row_bytes = (self._shape[0] + 4 * len(image.masks)) * math.prod(self._shape[1:])
        self._settings = image
        kinds = {image.column: pa.fixed_shape_tensor(pa.uint8(), self._shape)}
        kinds |= dict.fromkeys(image.masks, pa.fixed_shape_tensor(pa.int32(), self._shape[1:]))
        self._fields = {name: dense_field(name, kind) for name, kind in kinds.items()}
        fields = (self._fields.get(field.name, field) for field in upstream.schema)
        self.schema = pa.schema(fields, upstream.schema.metadata)
        self._geometry = [f"image.{key}" for key in _GEOMETRY if getattr(image, key)]
        self._targets = image_targets.find(image, upstream) if self._geometry else []
        self._feeds_code = settings.map is not None or settings.transform is not None

    def inputs(self, names: Sequence[str]) -> Sequence[str] | None:
        """Adds the image to its masks. Raises if it would move without its boxes or the like."""
        column = self._settings.column
        if self._fields.keys().isdisjoint(names):
            return None
        if targets := [name for name in self._targets if name in names]:
            # Users' code is given every column, whichever the trainer asks for.
            where = "the dataset setting `columns`" if self._feeds_code else "Dataset(columns=...)"
            raise OptionError(
                f"{' and '.join(self._geometry)} would move the pixels of {column!r}, "
                f"but not the masks, boxes or keypoints in {', '.join(map(repr, targets))}, so "
                "they would no longer match. Name masks in `image.masks`. Move anything else "
                "together with the image in a `map`, in place of those settings, or leave it out "
                f"with {where}."
            )
        return names if column in names else [*names, column]

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        images = byte_views(batch.column(self._settings.column))
        pixels = np.empty((len(images), *self._shape), np.uint8)
        ids = {
            name: np.empty((len(images), *self._shape[1:]), np.int32)
            for name in self._settings.masks
            if name in batch.schema.names
        }
        at, working = 0, self._working
        try:
            if working > _SMALL_WORKING_BYTES:
                working = 0
                for at, image in enumerate(images):  # noqa: B007 (an error names it)
                    working = max(working, self._decoder.working_bytes(_present(image)))
            with self._budget.claim(int(working), "Decoding an image", DECODE_WAIT_SECONDS):
                for at, seed in enumerate(seeds.values.tolist()):
                    chosen = seed if seeds.augment else None
                    self._decoder.decode_into(_present(images[at]), chosen, pixels[at])
                    if ids:
                        self._cut_masks(batch, at, _present(images[at]), seeds, ids)
        except BadMediaError as error:
            raise unusable("the image", seeds.rows[at], error) from error
        for name, values in {self._settings.column: pixels, **ids}.items():
            field = self._fields[name]
            tensors = nesting.from_dense(field.type, len(values), pa.py_buffer(values))
            batch = batch.set_column(batch.schema.get_field_index(name), field, tensors)
        return batch

    def _cut_masks(
        self, batch: pa.RecordBatch, at: int, image: memoryview, seeds: Seeds, out: dict[str, Array]
    ) -> None:
        """Fills row `at` of each array in `out` with that column's mask, cut as the image is."""
        from batchwire_service.media.images import masks

        size, turn = self._decoder.upright(image)
        crop = plan_crop(self._settings, size, int(seeds.values[at]) if seeds.augment else None)
        for name, ids in out.items():
            try:
                ids[at] = masks.cut(masks.read(batch.column(name).slice(at, 1), size, turn), crop)
            except BadMediaError as error:
                raise unusable(f"the mask {name!r}", seeds.rows[at], error) from error


def _present(image: memoryview | None) -> memoryview:
    if image is None:
        raise BadMediaError("it is null")
    return image
