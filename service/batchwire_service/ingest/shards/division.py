"""Which of a dataset's files a shard takes. Every shard decides alike, from the listing alone."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import xxhash

from batchwire_service.config.shard import Shard
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import DatasetFiles


def divide(found: DatasetFiles, shard: Shard, path: str) -> DatasetFiles:
    """The shard's run of each split's files. A small split may leave it none."""
    unit = found.unit
    units = {name: unit.of(files) for name, files in found.splits.items()}
    if (most := max(map(len, units.values()))) < shard.total:
        where = " in its largest split" * (len(units) > 1)
        raise DataError(
            f"{path} has {most:,} {unit.noun}{where}, which is fewer than the {shard.total} "
            f"shards. Use fewer shards, or {unit.remedy}."
        )
    splits = {}
    for name, own in units.items():
        sizes = [sum(file.size for file in files) for files in own]
        start, stop = bounds(sizes, shard.total)[shard.number :][:2]
        splits[name] = list(chain.from_iterable(own[start:stop]))
    return replace(found, splits=splits)


def count(found: DatasetFiles, split: str) -> int:
    """How many of a split's files all shards have between them."""
    return sum(map(len, found.unit.of(found.splits[split])))


def bounds(sizes: Sequence[int], runs: int) -> list[int]:
    """Cuts that are each as near to an even share of the bytes as leaves every run a file."""
    # Twice the middle of each file. One byte more for each spreads empty files too.
    ends = list(accumulate(size + 1 for size in sizes))
    middles = np.array([2 * end - size - 1 for end, size in zip(ends, sizes, strict=True)])
    cuts, least = [0], int(len(sizes) >= runs)
    for run in range(1, runs):
        even = int(middles.searchsorted(2 * sum(ends[-1:]) * run // runs))
        cuts.append(min(max(even, cuts[-1] + least), len(sizes) - least * (runs - run)))
    return [*cuts, len(sizes)]


def listing_digest(found: DatasetFiles) -> str:
    """Equal on shards that divide the same files. Times differ between copies, so none counts."""
    groups = [*found.splits.items(), (None, found.attachments)]
    files = [(key, [(file.relative, file.size) for file in own]) for key, own in groups]
    listed = [found.layout, found.version, found.facts, files]
    return xxhash.xxh3_128_hexdigest(json.dumps(listed).encode())
