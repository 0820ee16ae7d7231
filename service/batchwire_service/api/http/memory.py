"""What the server and its trainers hold, read at one moment."""

import pyarrow as pa

from batchwire_service.api.http import models
from batchwire_service.config.server import Settings
from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.streams import StreamRegistry
from batchwire_service.serving.trainers import TrainerRegistry


def read(
    settings: Settings,
    catalog: Catalog,
    budget: Budget,
    streams: StreamRegistry,
    trainers: TrainerRegistry,
) -> models.Memory:
    pool = pa.default_memory_pool()
    cached = {
        name: item.source.table.cache_bytes if item.source else None
        for name, item in catalog.items.items()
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
