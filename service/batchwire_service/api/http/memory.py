"""What the server and its trainers hold, read at one moment."""

import pyarrow as pa

from batchwire_service.api.http import models
from batchwire_service.core import machine
from batchwire_service.serving.state import ServerState


def read(state: ServerState) -> models.Memory:
    pool, budget = pa.default_memory_pool(), state.catalog.budget
    cached = {
        name: entry.dataset.table.stored.cache_bytes if entry.dataset else None
        for name, entry in state.catalog.entries.items()
    }
    workers, streams = state.catalog.workers.snapshot(), state.streams.snapshot()
    return models.Memory(
        process=machine.process_memory(),
        budget=models.BudgetMemory(
            limit_bytes=budget.limit, used_bytes=budget.used, workers_bytes=budget.workers
        ),
        cgroup=models.CgroupMemory(limit_bytes=machine.cgroup_limit()),
        arrow=models.ArrowMemory(
            backend=pool.backend_name,
            allocated_bytes=pool.bytes_allocated(),
            peak_bytes=pool.max_memory(),
        ),
        cache=models.CacheMemory(
            limit_bytes=state.settings.cache_limit,
            used_bytes=sum(filter(None, cached.values())),
            datasets=cached,
        ),
        workers=workers,
        streams=streams,
        trainers=state.trainers.snapshot({stream.trainer for stream in streams}),
    )
