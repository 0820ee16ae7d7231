"""`Recipe`: from the numbers of some rows to the record batch that is served, in any process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.hashing import hash64, keys
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks, joined
from batchwire_service.cache import pages
from batchwire_service.stages.base import Seeds, Stage
from batchwire_service.tables.base import Projection


class Work(NamedTuple):
    """The request to make one frame.

    Attributes:
        ids: The numbers of `rows` in the whole dataset, which differ on a shard.
        picks: The rows' picks, whose laps and places key their seeds.
        order: The serialized `Order` that keys the seeds under augmentation.
        most: A result of more bytes than this is dropped.
        finish: A function to apply to the finished record batch, such as serializing.
    """

    rows: Indices
    ids: Indices
    picks: Picks
    order: bytes
    augment: bool
    most: float
    finish: Callable[[pa.RecordBatch], Any] | None

    def seeds(self, stage: Stage) -> Seeds:
        """A seed for each row, keyed by the stage, the order's seed, the epoch and the row."""
        order = pb.Order.FromString(self.order)
        if not stage.follows_epoch(augment=self.augment, shuffle=order.shuffle):
            return Seeds.fixed(stage.name, self.ids)
        places, laps = self.picks.places, self.picks.laps
        keyed = replace(self.picks, indices=self.ids if places is None else places)
        values = [
            hash64(keys(stage.name, order.seed, order.epoch + lap), some).view(np.int64)
            for lap, some in keyed.by_lap()
        ]
        epochs = (np.zeros_like(self.ids) if laps is None else laps).astype(np.uint64) + order.epoch
        return Seeds(joined(values).view(np.uint64), self.ids, self.augment, epochs)


class Made(NamedTuple):
    """The result of one `Work`, and what making it showed.

    Attributes:
        result: The record batch, or what `finish` made of it. None if it was too large.
        staged_bytes: The bytes of all columns that the stages gave, or 0 if some are still to run.
        served_bytes: The bytes of the selected columns.
        read_disk: Whether a worker had to wait for the disk.
        seconds: The time that making it took, or 0 if some stages are still to run.
    """

    result: Any
    staged_bytes: int = 0
    served_bytes: int = 0
    read_disk: bool = False
    seconds: float = 0


@dataclass(frozen=True, eq=False)
class Recipe:
    """Some consecutive stages, with the gathering before them and the choice of columns after.

    Attributes:
        columns: The columns to gather the rows from, or None if the caller brings a batch.
        schema: The result's schema. None if more stages follow, which get all columns.
        row_ids: The last column of `schema` is the rows' numbers.
    """

    columns: Projection | None
    stages: Sequence[Stage]
    schema: pa.Schema | None
    row_ids: bool

    def __call__(self, work: Work, batch: pa.RecordBatch) -> Made:
        """Makes one frame's rows. `batch` is None if the recipe has `columns` to gather from."""
        before, began = pages.disk_reads(), time.perf_counter()
        if self.columns is not None:
            batch = gathered(self.columns.take(work.rows), self.columns.fields)
        for stage in self.stages:
            batch = stage(batch, work.seeds(stage))
        read_disk = self.columns is not None and pages.disk_reads() != before
        if self.schema is None:
            return Made(batch, read_disk=read_disk)
        staged = batch.nbytes
        batch = batch.select(self.schema.names[: len(self.schema) - self.row_ids])
        if (size := batch.nbytes) > work.most:
            return Made(None, staged, size, read_disk)
        batch = served(batch.columns, work.ids, self.schema, self.row_ids)
        result = work.finish(batch) if work.finish else batch
        return Made(result, staged, size, read_disk, time.perf_counter() - began)


def gathered(arrays: list[pa.Array], fields: list[pa.Field]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def served(
    arrays: list[pa.Array], rows: Indices, schema: pa.Schema, row_ids: bool
) -> pa.RecordBatch:
    """The record batch of these columns, with `rows` as a last one if `row_ids` is set."""
    if row_ids:
        arrays = [*arrays, pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
