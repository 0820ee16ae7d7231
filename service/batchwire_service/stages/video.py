"""The `video` stage: indexed videos become uint8 clips of one shape, with a mask."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.errors import OptionError
from batchwire_service.cache.columns import byte_views
from batchwire_service.config.dataset import DatasetSettings, VideoSettings
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.video import encoder_stamp
from batchwire_service.stages.base import Seeds, Stage, Upstream, dense_field, unusable

# About what one core decodes. It only sets how many clips a worker is given at once.
_PIXELS_A_SECOND = 3e8
_NO_VIDEOS = {"size": (1, 1), "pixels": 0, "lead": 0}


class VideoStage(Stage):
    """Cuts a clip of [T, C, H, W] from each video, and adds a mask of its real frames."""

    name = "video"
    title = "the video decoder"
    # Only a worker reads a video where it lies. The main process would copy all of it.
    in_workers = True

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        with missing_extra("video", "video"):
            from batchwire_service.media.video.clips import ClipCutter
            from batchwire_service.stages import image_targets
        video = settings.video or VideoSettings()
        self._cutter = ClipCutter(video, upstream.budget)
        self.fingerprint = [video.model_dump(exclude_defaults=True), encoder_stamp(video)]
        self.borrows = [video.column]
        notes = upstream.table.stored.notes.get("video", _NO_VIDEOS)
        self._shape = (video.frames, 3, *notes["size"])
        self.row_bytes = size = math.prod(self._shape)
        if size > min(settings.max_row_size, 2**31 - 1):
            raise DataError(
                f"A clip of {list(self._shape)} is larger than `max_row_size`, or than 2 GiB. "
                "Lower `video.frames`, set `video.resize`, or raise `max_row_size`."
            )
        decoded = notes["lead"] + (video.frames - 1) * min(video.stride, notes["lead"] + 1) + 1
        self.row_seconds = decoded * notes["pixels"] / _PIXELS_A_SECOND
        self._field = dense_field(video.column, pa.fixed_shape_tensor(pa.uint8(), self._shape))
        self._mask = dense_field(f"{video.column}_mask", pa.list_(pa.bool_(), video.frames))
        if self._mask.name in upstream.schema.names:
            raise DataError(
                f"`video` adds the column {self._mask.name!r}, which the data has already. "
                "Give that one another name with `rename`."
            )
        moves = video.resize or video.center_crop or video.random_resized_crop or video.flip
        self._targets = image_targets.named(upstream.schema, video.column) if moves else []
        index = upstream.schema.get_field_index(video.column)
        self.schema = upstream.schema.set(index, self._field).insert(index + 1, self._mask)

    def inputs(self, names: Sequence[str]) -> Sequence[str] | None:
        own = self._field.name, self._mask.name
        others = [name for name in names if name not in own]
        if self._field.name in names and (targets := [n for n in self._targets if n in names]):
            raise OptionError(
                f"`video` would crop, resize or flip {self._field.name!r}, but not the masks, "
                f"boxes or keypoints in {', '.join(map(repr, targets))}, so they would no longer "
                "match. Move them together in a `map`, in place of those keys, or leave them out "
                "with `columns`."
            )
        return [self._field.name, *others] if len(others) < len(names) else None

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        index = batch.schema.get_field_index(self._field.name)
        pixels = np.empty((len(batch), *self._shape), np.uint8)
        mask = np.zeros(pixels.shape[:2], bool)
        for at, cached in enumerate(byte_views(batch.column(index))):
            seed = int(seeds.values[at]) if seeds.augment else None
            try:
                count = self._cutter.decode_into(cached, seed, pixels[at])
            except BadMediaError as error:
                raise unusable("the video", seeds.rows[at], error) from error
            pixels[at, count:], mask[at, :count] = 0, True
        clips = nesting.from_dense(self._field.type, len(pixels), pa.py_buffer(pixels))
        masks = pa.FixedSizeListArray.from_arrays(pa.array(mask.ravel()), type=self._mask.type)
        return batch.set_column(index, self._field, clips).add_column(index + 1, self._mask, masks)
