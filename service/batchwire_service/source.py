"""A dataset as it is served: its cached table, and what its settings do to each row."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto.nesting import Indices
from batchwire_service import machine, order
from batchwire_service.budget import Budget
from batchwire_service.cache.table import Projection, Table
from batchwire_service.dataset_settings import DatasetSettings
from batchwire_service.packing import Documents, Packed
from batchwire_service.selections import Chosen
from batchwire_service.stages import ImageStage, Seeds, TransformStage
from batchwire_service.transform import Transform

_SAMPLE_ROWS = 32


class Source:
    """
    Attributes:
        schema: The columns that a client can ask for.
        pool: Runs the stages, if there are any.
    """

    def __init__(self, table: Table, settings: DatasetSettings, budget: Budget) -> None:
        self.table = table
        self.fingerprint = _fingerprint(table, settings)
        self.documents = Documents(table, settings.pack) if settings.pack else None
        self.stored = self.schema = self.documents.schema if self.documents else table.schema
        self.image = ImageStage(table, settings.image, budget) if settings.image else None
        self.transform: TransformStage | None = None
        # One more than the cores keeps them busy while a worker waits for the GIL.
        self.workers = settings.transform_workers or machine.cores() + 1
        self.pool = None
        if self.image:
            self.schema = self.schema.set(
                self.schema.get_field_index(self.image.field.name), self.image.field
            )
        gather = self.gather(None, self.stored.names)
        self.rows = gather.rows
        if settings.transform:
            rows = np.linspace(0, self.rows - 1, min(self.rows, _SAMPLE_ROWS)).astype(np.int64)
            seeds = fixed_seeds(rows)
            sample = self.finish(
                pa.record_batch(gather.take(rows), schema=self.stored), seeds, rows
            )
            function = Transform(settings.transform, self.workers * settings.transform_processes)
            self.transform = TransformStage(function, sample, seeds, rows)
            self.schema = self.transform.schema
        if self.image or self.transform:
            self.pool = ThreadPoolExecutor(self.workers, "batchwire-stage")

    def gather(self, chosen: Chosen | None, names: Sequence[str]) -> Projection | Packed:
        return (
            Packed(self.documents, chosen, names)
            if self.documents
            else Projection(self.table, names)
        )

    def finish(self, batch: pa.RecordBatch, seeds: Seeds, rows: Indices) -> pa.RecordBatch:
        batch = self.image(batch, seeds) if self.image else batch
        return self.transform(batch, seeds, rows) if self.transform else batch

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(wait=False, cancel_futures=True)
        if self.transform:
            self.transform.transform.close()


def fixed_seeds(rows: Indices) -> Seeds:
    seeds = order.hash64(order.keys("transform"), rows)
    return Seeds(seeds, seeds, augment=False)


def _fingerprint(table: Table, settings: DatasetSettings) -> str:
    """Stored in loader states. A setting that is added later may count only when it is set."""
    changes: dict[str, object] = {}
    if settings.pack:
        changes["pack"] = [settings.pack.column, settings.pack.length, table.notes["end_token"]]
    if settings.image:
        changes["image"] = settings.image.model_dump(exclude={"max_pixels"}, exclude_defaults=True)
    if settings.transform:
        version = settings.transform_version
        changes["transform"] = [settings.transform, None if version is None else str(version)]
    if not changes:
        return table.fingerprint
    return xxhash.xxh3_128_hexdigest(
        json.dumps([table.fingerprint, changes], sort_keys=True).encode()
    )
