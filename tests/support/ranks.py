"""The loaders of all ranks of a job, read in step."""

from itertools import islice

from batchwire import Loader
from support.rows import as_is


def job(data, options, batch_size, world_size):
    options = {"shuffle": True, "seed": 5, "collate_fn": as_is, **options}
    return [
        Loader(data, batch_size, rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]


def rows_of(loaders, steps=None):
    rows = []
    for batches in islice(zip(*loaders, strict=True), steps):
        for batch, loader in zip(batches, loaders, strict=True):
            rows += [] if loader.repeated else batch.to_pylist()
    return rows
