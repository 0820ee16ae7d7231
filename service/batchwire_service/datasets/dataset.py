"""A dataset as it is served: its cached table, and what its settings do to each row."""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_proto.nesting import Indices
from batchwire_service.cache.rows import CachedColumns, CachedRows
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.datasets.selections import AnyTable, Chosen
from batchwire_service.order import permutation
from batchwire_service.stages.image import ImageStage, Seeds, TransformStage
from batchwire_service.stages.workers import Transform
from batchwire_service.tables.packed import Documents, Packed
from batchwire_service.tables.windowed.rows import StreamedColumns, StreamedRows

_SAMPLE_ROWS = 32
_WARM_FRAMES = 8


class ServedDataset:
    """
    Attributes:
        schema: The columns that a client can ask for.
        pool: Runs the stages, if there are any.
        warmth: How many frames in a row have been gathered without the disk.
    """

    def __init__(self, table: AnyTable, settings: DatasetSettings, budget: Budget) -> None:
        self.table = table
        self.fingerprint = _fingerprint(table, settings)
        streamed = isinstance(table, StreamedRows)
        self.documents = None
        if settings.pack and isinstance(table, CachedRows):
            self.documents = Documents(table, settings.pack)
        self.stored = self.schema = self.documents.schema if self.documents else table.schema
        self.image = ImageStage(table, settings.image, budget) if settings.image else None
        self.transform: TransformStage | None = None
        # One more than the cores keeps them busy while a worker waits for the GIL.
        self.workers = settings.transform_workers or machine.cores() + 1
        self.pool = None
        self.warmth = 0
        if self.image:
            self.schema = self.schema.set(
                self.schema.get_field_index(self.image.field.name), self.image.field
            )
        gather = self.gather(None, self.stored.names)
        self.rows = gather.rows
        if settings.transform:
            count = min(self.rows, _SAMPLE_ROWS)
            rows = np.linspace(0, (count if streamed else self.rows) - 1, count).astype(np.int64)
            seeds = fixed_seeds(rows)
            sample = self.finish(
                pa.record_batch(gather.take(rows), schema=self.stored), seeds, rows
            )
            function = Transform(settings.transform, self.workers * settings.transform_processes)
            self.transform = TransformStage(function, sample, seeds, rows)
            self.schema = self.transform.schema
        if self.image or self.transform:
            self.pool = ThreadPoolExecutor(self.workers, "batchwire-stage")

    @functools.cached_property
    def layouts(self) -> dict[str, str]:
        """For each served column, all that decoding it from a frame depends on."""
        return {field.name: json.dumps([field.name, _layout(field.type)]) for field in self.schema}

    @property
    def is_cold(self) -> bool:
        return self.warmth < _WARM_FRAMES

    def gather(
        self, chosen: Chosen | None, names: Sequence[str]
    ) -> CachedColumns | Packed | StreamedColumns:
        return Packed(self.documents, chosen, names) if self.documents else self.table.select(names)

    def finish(self, batch: pa.RecordBatch, seeds: Seeds, rows: Indices) -> pa.RecordBatch:
        batch = self.image(batch, seeds, rows) if self.image else batch
        return self.transform(batch, seeds, rows) if self.transform else batch

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(wait=False, cancel_futures=True)
        if self.transform:
            self.transform.transform.close()


def fixed_seeds(rows: Indices) -> Seeds:
    seeds = permutation.hash64(permutation.keys("transform"), rows)
    return Seeds(seeds, seeds, augment=False)


def _layout(kind: pa.DataType) -> list[object]:
    """Leaves out what differs between writers and means nothing, such as the name of an item."""
    kind = nesting.plain_type(kind)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    if pa.types.is_map(kind):
        fields = [kind.key_field, kind.item_field]
    members = kind.names if pa.types.is_struct(kind) else getattr(kind, "list_size", None)
    return [str(kind).partition("<")[0], members, [_layout(field.type) for field in fields]]


def _fingerprint(table: AnyTable, settings: DatasetSettings) -> str:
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
