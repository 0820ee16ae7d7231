"""The shapes of the HTTP answers."""

from statistics import fmean
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic import BaseModel, Field

from batchwire_proto import column_stats
from batchwire_service.config.shard import Shard
from batchwire_service.core import machine
from batchwire_service.datasets.catalog import Catalog, CatalogEntry, State
from batchwire_service.serving.state import ServerState
from batchwire_service.serving.streams import Stream
from batchwire_service.serving.trainers import TrainerStatus
from batchwire_service.stages.workers.pool import WorkerInfo


class Problem(BaseModel):
    """Why a request failed."""

    detail: str


class Health(BaseModel):
    """The answer of `/health`."""

    status: Literal["ok"] = "ok"


class Readiness(BaseModel):
    """Whether the server should be sent trainers. Anyone may ask, so no name or path is told."""

    ready: bool
    status: Literal["ready", "preparing", "failed", "stopping"]
    progress: float
    cause: str | None = None

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        entries = list(catalog.entries.values())
        states = {entry.state for entry in entries}
        progress = fmean(each.progress if each.state == "preparing" else 1 for each in entries)
        if catalog.stopping.is_set():
            return cls(ready=False, status="stopping", progress=progress)
        if "preparing" in states:
            return cls(ready=False, status="preparing", progress=progress)
        if "ready" not in states:
            cause = "No dataset can be served. The server's log says why."
            return cls(ready=False, status="failed", progress=progress, cause=cause)
        return cls(ready=True, status="ready", progress=progress)


class ColumnInfo(BaseModel):
    """A column's name and Arrow type."""

    name: str
    type: str


class PartInfo(BaseModel):
    """The part of a dataset that a shard has. Files are counted once it is ready."""

    shard: int
    shards: int
    files: int | None = None
    all_files: int | None = None

    @classmethod
    def of(cls, entry: CatalogEntry, shard: Shard) -> Self:
        info = cls(shard=shard.number, shards=shard.total)
        if entry.part:
            info.files, info.all_files = entry.part.files, entry.part.all_files
        return info


class DatasetInfo(BaseModel):
    """A dataset's state and, once it is ready, its size and columns."""

    name: str
    state: State
    progress: float
    error: str | None
    part: PartInfo | None = Field(
        None, description="On a shard. Rows, fingerprint, columns and classes are then its alone."
    )
    layout: str | None = Field(None, description="What its path was recognised to hold.")
    version: str | None = Field(None, description="Of a table or repository that has versions.")
    left_out: list[str] = Field([], description="The first of the files that are not served.")
    left_out_count: int = 0
    warnings: list[str] = []
    serving_errors: int = 0
    last_serving_error: str | None = None
    last_serving_error_time: float | None = None
    rows: int | None = None
    skipped_rows: int | None = None
    fingerprint: str | None = None
    cache_bytes: int | None = None
    columns: list[ColumnInfo] | None = None
    classes: dict[str, list[Any]] | None = None

    @classmethod
    def of(cls, entry: CatalogEntry, *, schema: bool = True) -> Self:
        recognised = vars(entry.recognised) if entry.recognised else {}
        info = cls(
            name=entry.name,
            state=entry.state,
            progress=entry.progress,
            error=entry.error,
            part=PartInfo.of(entry, entry.shard) if entry.shard else None,
            **recognised,
        )
        if dataset := entry.dataset:
            stored = dataset.table.stored
            info.rows, info.fingerprint = dataset.table.rows, dataset.fingerprint
            info.cache_bytes, info.skipped_rows = stored.cache_bytes, stored.skipped
            info.serving_errors, info.last_serving_error = dataset.errors.count, dataset.errors.last
            info.last_serving_error_time = dataset.errors.last_time
        if dataset and schema:
            fields = column_stats.widened(dataset.schema)
            info.columns = [ColumnInfo(name=f.name, type=str(f.type)) for f in fields]
            info.classes = column_stats.classes(fields)
        return info


class Place(BaseModel):
    """Where one value is in a batch."""

    row: int = Field(description="An index into `rows`.")
    column: str


class Origin(BaseModel):
    """Where a row comes from, or one document of a packed row. A line of `Loader.origins`."""

    index: int = Field(description="The row's place in the batch.")
    dataset: str
    file: str | None = Field(description="From the dataset's path. Null for a Python source.")
    row: int = Field(description="In that file, from 0.")


class LocatedBatch(BaseModel):
    """Which rows one rank gets at one step, and where the first of them come from."""

    origins: list[Origin]
    omitted_origins: list[int] = Field(
        description="For each row that has origins here, how many of its documents have none."
    )
    dataset: str
    fingerprint: str
    steps: int = Field(description="The steps in an epoch.")
    row_ids: list[int] = Field(description="Of every row in the batch, in order.")
    repeated: bool = Field(description="The step had fewer rows than ranks, and this is a repeat.")


class Batch(LocatedBatch):
    """The rows that one rank gets at one step."""

    rows: list[dict[str, Any]] = Field(description="The values of the first rows.")
    omitted_rows: int = Field(description="How many rows have an id here, but no values.")
    summarised: list[Place] = Field(description="The values in `rows` that are only described.")


class BudgetMemory(BaseModel):
    """What the server's buffers and workers have claimed of --memory-limit."""

    limit_bytes: int
    used_bytes: int = Field(description="Claimed by the buffers.")
    workers_bytes: int = Field(description="Held by the workers, on top of that.")


class CgroupMemory(BaseModel):
    """The container's memory limit."""

    limit_bytes: int | None


class ArrowMemory(BaseModel):
    """What Arrow's memory pool holds."""

    backend: str
    allocated_bytes: int
    peak_bytes: int | None


class CacheMemory(BaseModel):
    """The disk that the cache takes, in all and for each dataset."""

    limit_bytes: int
    used_bytes: int
    datasets: dict[str, int | None]


class Memory(BaseModel):
    """What the server and its trainers hold."""

    process: machine.ProcessMemory
    budget: BudgetMemory
    cgroup: CgroupMemory
    arrow: ArrowMemory
    cache: CacheMemory
    workers: list[WorkerInfo]
    streams: list[Stream]
    trainers: list[TrainerStatus]

    @classmethod
    def of(cls, state: ServerState) -> Self:
        pool, budget = pa.default_memory_pool(), state.catalog.budget
        cached = {
            name: entry.dataset.table.stored.cache_bytes if entry.dataset else None
            for name, entry in state.catalog.entries.items()
        }
        workers, streams = state.catalog.workers.snapshot(), state.streams.snapshot()
        return cls(
            process=machine.process_memory(),
            budget=BudgetMemory(
                limit_bytes=budget.limit, used_bytes=budget.used, workers_bytes=budget.workers
            ),
            cgroup=CgroupMemory(limit_bytes=machine.cgroup_limit()),
            arrow=ArrowMemory(
                backend=pool.backend_name,
                allocated_bytes=pool.bytes_allocated(),
                peak_bytes=pool.max_memory(),
            ),
            cache=CacheMemory(
                limit_bytes=state.settings.cache_limit,
                used_bytes=sum(filter(None, cached.values())),
                datasets=cached,
            ),
            workers=workers,
            streams=streams,
            trainers=state.trainers.snapshot({stream.trainer for stream in streams}),
        )
