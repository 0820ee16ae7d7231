"""The shapes of the HTTP answers."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from batchwire_proto import column_stats
from batchwire_service.core.machine import ProcessMemory
from batchwire_service.datasets.catalog import CatalogEntry, State
from batchwire_service.serving.streams import Stream
from batchwire_service.serving.trainers import Trainer


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(BaseModel):
    ready: bool
    status: Literal["ready", "preparing", "failed", "stopping"]
    progress: float
    cause: str | None = None


class ColumnInfo(BaseModel):
    name: str
    type: str


class DatasetInfo(BaseModel):
    name: str
    state: State
    progress: float
    error: str | None
    rows: int | None = None
    skipped_rows: int | None = None
    fingerprint: str | None = None
    cache_bytes: int | None = None
    columns: list[ColumnInfo] | None = None
    classes: dict[str, list[Any]] | None = None

    @classmethod
    def of(cls, entry: CatalogEntry, *, schema: bool = True) -> Self:
        info = cls(name=entry.name, state=entry.state, progress=entry.progress, error=entry.error)
        if dataset := entry.dataset:
            stored = dataset.table.stored
            info.rows, info.fingerprint = dataset.table.rows, dataset.fingerprint
            info.cache_bytes, info.skipped_rows = stored.cache_bytes, stored.skipped
        if dataset and schema:
            fields = column_stats.widened(dataset.schema)
            info.columns = [ColumnInfo(name=f.name, type=str(f.type)) for f in fields]
            info.classes = column_stats.classes(fields)
        return info


class Place(BaseModel):
    row: int = Field(description="An index into `rows`.")
    column: str


class Batch(BaseModel):
    dataset: str
    fingerprint: str
    steps: int = Field(description="The steps in an epoch.")
    row_ids: list[int] = Field(description="Of every row in the batch, in order.")
    repeated: bool = Field(description="The step had fewer rows than ranks, and this is a repeat.")
    rows: list[dict[str, Any]] = Field(description="The values of the first rows.")
    omitted_rows: int = Field(description="How many rows have an id here, but no values.")
    summarised: list[Place] = Field(description="The values in `rows` that are only described.")


class BudgetMemory(BaseModel):
    limit_bytes: int
    used_bytes: int


class CgroupMemory(BaseModel):
    limit_bytes: int | None


class ArrowMemory(BaseModel):
    backend: str
    allocated_bytes: int
    peak_bytes: int | None


class CacheMemory(BaseModel):
    limit_bytes: int
    used_bytes: int
    datasets: dict[str, int | None]


class Memory(BaseModel):
    process: ProcessMemory
    budget: BudgetMemory
    cgroup: CgroupMemory
    arrow: ArrowMemory
    cache: CacheMemory
    streams: list[Stream]
    trainers: list[Trainer]
