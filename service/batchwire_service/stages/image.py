"""What is done to rows each time that they are served: decoding images, then the transform."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, observe
from batchwire_proto.nesting import Array, Indices
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.datasets.selections import AnyTable
from batchwire_service.media.images.errors import BadImageError
from batchwire_service.stages.workers import Transform
from batchwire_service.tables.windowed.rows import StreamedRows

# Reading each image's header again, to claim just what it needs, pays only above this.
_SMALL_WORKING_BYTES = 8 * 2**20
# Other decodes end by themselves, so their memory is worth waiting for.
_WAIT_SECONDS = 30


class Seeds(NamedTuple):
    """One for each row, for each stage. They follow the epoch only under `augment`."""

    image: Array
    transform: Array
    augment: bool


class ImageStage:
    def __init__(self, table: AnyTable, settings: ImageSettings, budget: Budget) -> None:
        with missing_extra("images", "image"):
            from batchwire_service.media.images.decoder import Decoder
        # A streamed dataset's images are first seen here. Others were checked while preparing.
        self._origin = table.groups.origin if isinstance(table, StreamedRows) else None
        self._decoder = Decoder(settings, checked=self._origin is None)
        self._budget = budget
        self._working: float = table.notes["image_working_bytes"]
        self._shape = (self._decoder.channels, *(table.notes["image_size"] or (1, 1)))
        self.row_bytes = math.prod(self._shape)
        stats = ColumnStats(length=self.row_bytes, children=(ColumnStats(),))
        self.field = stats.attach(
            pa.field(settings.column, pa.fixed_shape_tensor(pa.uint8(), self._shape))
        )

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds, rows: Indices) -> pa.RecordBatch:
        index = batch.schema.get_field_index(self.field.name)
        if index < 0:
            return batch
        images = [image.as_buffer() for image in batch.column(index)]
        pixels = np.empty((len(images), *self._shape), np.uint8)
        at, working = 0, self._working
        try:
            if working > _SMALL_WORKING_BYTES:
                working = 0
                for at, image in enumerate(images):  # noqa: B007 (an error names it)
                    if image is None:
                        raise BadImageError("it is null")
                    working = max(working, self._decoder.working_bytes(memoryview(image)))
            with self._budget.claim(int(working), "Decoding an image", _WAIT_SECONDS):
                for at, seed in enumerate(seeds.image.tolist()):
                    chosen = seed if seeds.augment else None
                    self._decoder.decode_into(memoryview(images[at]), chosen, pixels[at])
        except BadImageError as error:
            where = self._origin(int(rows[at])) if self._origin else f"Row {rows[at]}"
            raise DataError(
                f"{where}: the image cannot be used, as {error}. Correct it, or keep it out "
                "with `filters`."
            ) from error
        values = pa.Array.from_buffers(pa.uint8(), pixels.size, [None, pa.py_buffer(pixels)])
        lists = pa.FixedSizeListArray.from_arrays(values, self.row_bytes)
        return batch.set_column(index, self.field, self.field.type.wrap_array(lists))


class TransformStage:
    """Holds the function to the schema that it gave for a sample of rows."""

    def __init__(
        self, transform: Transform, sample: pa.RecordBatch, seeds: Seeds, rows: Indices
    ) -> None:
        self.transform = transform
        result = transform(sample, seeds.transform, seeds.augment, rows)
        if len(set(result.schema.names)) < max(1, result.num_columns):
            raise transform.failure("returned no columns, or two with one name", rows)
        self.row_bytes = result.nbytes / max(1, len(result))
        self._stats = [
            _stats(f, c, sample.schema) for f, c in zip(result.schema, result.columns, strict=True)
        ]
        fields = (_without_dictionary(field) for field in result.schema)
        self.schema = pa.schema(map(ColumnStats.attach, self._stats, fields))

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds, rows: Indices) -> pa.RecordBatch:
        result = self.transform(batch, seeds.transform, seeds.augment, rows)
        if result.schema.names != self.schema.names:
            raise self.transform.failure(
                f"returned {result.schema.names}, not {self.schema.names}", rows
            )
        arrays = []
        for field, stats, array in zip(self.schema, self._stats, result.columns, strict=True):
            array = nesting.plain(array) if pa.types.is_dictionary(array.type) else array
            try:
                arrays.append(array if array.type == field.type else array.cast(field.type))
            except pa.ArrowException:
                problem = f"returned {field.name!r} as {array.type}, but at first as {field.type}"
                raise self.transform.failure(problem, rows) from None
            if not _holds(stats, arrays[-1]):
                problem = (
                    f"gave {field.name!r} a null or a length that it had not at first. Fill it"
                )
                raise self.transform.failure(problem, rows)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def _stats(field: pa.Field, array: pa.Array, given: pa.Schema) -> ColumnStats:
    """A column that was rebuilt under its own name may have the nulls that it had."""
    if kept := ColumnStats.of(field):
        return kept
    before = ColumnStats.of(given.field(field.name)) if field.name in given.names else None
    seen = observe(array)
    return replace(seen, nulls=True) if before and before.nulls else seen


def _holds(stats: ColumnStats, array: pa.Array) -> bool:
    array = nesting.plain(array)
    is_number = (
        not array.type.num_fields
        and not nesting.is_text(array.type)
        and not nesting.is_bytes(array.type)
    )
    if array.null_count and not stats.nulls and (is_number or array.type.num_fields):
        return False
    if nesting.is_list(array.type):
        lengths, items = nesting.unnest(array)
        uneven = (
            stats.length is not None
            and np.count_nonzero(lengths != stats.length) > array.null_count
        )
        return not uneven and _holds(stats.children[0], items)
    return not pa.types.is_struct(array.type) or all(map(_holds, stats.children, array.flatten()))


def _without_dictionary(field: pa.Field) -> pa.Field:
    if "dictionary<" in str(nesting.plain_type(field.type)):
        raise DataError(
            f"The transform's column {field.name!r} holds a dictionary. Return its values."
        )
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
