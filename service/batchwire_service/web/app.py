"""The HTTP routes."""

import pyarrow as pa
from fastapi import FastAPI, HTTPException, Response

from batchwire_proto import VERSION
from batchwire_proto.errors import OptionError
from batchwire_service import machine
from batchwire_service.budget import Budget
from batchwire_service.catalog import Catalog
from batchwire_service.errors import NotFoundError
from batchwire_service.settings import Settings
from batchwire_service.streams import Streams
from batchwire_service.trainers import Trainers
from batchwire_service.web import models


def make_app(
    settings: Settings, catalog: Catalog, budget: Budget, streams: Streams, trainers: Trainers
) -> FastAPI:
    # FastAPI's own documentation pages load scripts from outside.
    app = FastAPI(title="batchwire", version=VERSION, docs_url=None, redoc_url=None)

    @app.get("/health")
    async def health() -> models.Health:
        """Answers while the process works, also while it prepares data."""
        return models.Health()

    @app.get("/ready", responses={503: {"model": models.Readiness}})
    async def ready(response: Response) -> models.Readiness:
        """200 once preparing has ended and some dataset is served, else 503."""
        answer = _readiness(catalog)
        response.status_code = 200 if answer.ready else 503
        return answer

    @app.get("/memory")
    def read_memory() -> models.Memory:
        """What the server and its trainers hold. A figure that cannot be read is null."""
        pool = pa.default_memory_pool()
        cached = {
            name: i.source.table.cache_bytes if i.source else None
            for name, i in catalog.items.items()
        }
        return models.Memory(
            process=machine.process_memory(),
            budget=models.BudgetMemory(limit_bytes=budget.limit, used_bytes=budget.used),
            cgroup=models.CgroupMemory(limit_bytes=machine.cgroup_limit()),
            arrow=models.ArrowMemory(
                backend=pool.backend_name,
                allocated_bytes=pool.bytes_allocated(),
                peak_bytes=pool.max_memory(),
            ),
            cache=models.CacheMemory(
                limit_bytes=settings.cache_limit,
                used_bytes=sum(filter(None, cached.values())),
                datasets=cached,
            ),
            streams=streams.snapshot(),
            trainers=trainers.snapshot(),
        )

    @app.get("/datasets")
    def datasets() -> list[models.DatasetInfo]:
        """Every dataset, with those that failed."""
        return [models.DatasetInfo.of(item) for item in catalog.items.values()]

    @app.get("/datasets/{name:path}")
    def dataset(name: str) -> models.DatasetInfo:
        try:
            return models.DatasetInfo.of(catalog.find(name))
        except (NotFoundError, OptionError) as error:
            raise HTTPException(404, str(error)) from None

    return app


def _readiness(catalog: Catalog) -> models.Readiness:
    items = list(catalog.items.values())
    states = {item.state for item in items}
    progress = sum(item.progress if item.state == "preparing" else 1 for item in items) / len(items)
    if catalog.stopping.is_set():
        return models.Readiness(ready=False, status="stopping", progress=progress)
    if "preparing" in states:
        return models.Readiness(ready=False, status="preparing", progress=progress)
    if "ready" not in states:
        cause = " ".join(catalog.failures())
        return models.Readiness(ready=False, status="failed", progress=progress, cause=cause)
    return models.Readiness(ready=True, status="ready", progress=progress)
