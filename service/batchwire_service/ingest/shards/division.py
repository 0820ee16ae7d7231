"""Which of a dataset's files a shard takes. Every shard decides alike, from the listing alone."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np
import xxhash

from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.config.shard import Shard
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import DatasetFiles, Splits
from batchwire_service.storage import places
from batchwire_service.storage.base import Location, SourceFile


def divide(found: DatasetFiles, shard: Shard, path: str) -> DatasetFiles:
    """The shard's run of each split's files. A small split may leave it none."""
    return replace(found, splits=_runs(found, shard.total, path)[shard.number])


def seen_versions(found: DatasetFiles, shard: Shard, location: Location) -> pb.Shard:
    """The `places` and `versions` by which a client tells that files changed between two starts."""
    if found.version is not None:
        # The listing's hash has the version, whose rows never change.
        return pb.Shard()

    def times(files: Iterable[SourceFile], seed: int) -> int:
        return xxhash.xxh32_intdigest(json.dumps([file.times for file in files]).encode(), seed)

    attached = times(found.attachments, 0)
    runs = _runs(found, shard.total, location.path)
    return pb.Shard(
        places=[xxhash.xxh3_64_intdigest(os.fsencode(name)) for name in places.names(location)],
        versions=[times(chain.from_iterable(run.values()), attached) for run in runs],
    )


def _runs(found: DatasetFiles, total: int, path: str) -> list[Splits]:
    """The files of each of `total` shards."""
    unit = found.unit
    units = {name: unit.of(files) for name, files in found.splits.items()}
    if (most := max(map(len, units.values()))) < total:
        where = " in its largest split" * (len(units) > 1)
        raise DataError(
            f"{path} has {most:,} {unit.noun}{where}, which is fewer than the {total} "
            f"shards. Use fewer shards, or {unit.remedy}."
        )
    runs: list[Splits] = [{} for _ in range(total)]
    for name, own in units.items():
        sizes = [sum(file.size for file in files) for files in own]
        for run, (start, stop) in zip(runs, pairwise(bounds(sizes, total)), strict=True):
            run[name] = list(chain.from_iterable(own[start:stop]))
    return runs


def count(found: DatasetFiles, split: str) -> int:
    """How many of a split's files all shards have between them."""
    return sum(map(len, found.unit.of(found.splits[split])))


def bounds(sizes: Sequence[int], runs: int) -> list[int]:
    """Where to cut files into runs of about equal bytes, with a file in each if possible."""
    # Twice the middle of each file. One byte more for each spreads empty files too.
    ends = list(accumulate(size + 1 for size in sizes))
    middles = np.array([2 * end - size - 1 for end, size in zip(ends, sizes, strict=True)])
    cuts, least = [0], int(len(sizes) >= runs)
    for run in range(1, runs):
        even = int(middles.searchsorted(2 * sum(ends[-1:]) * run // runs))
        cuts.append(min(max(even, cuts[-1] + least), len(sizes) - least * (runs - run)))
    return [*cuts, len(sizes)]


def listing_digest(found: DatasetFiles) -> str:
    """A hash of the files' names and sizes. Times differ between copies, so none counts."""
    groups = [*found.splits.items(), (None, found.attachments)]
    files = [(key, [(file.relative, file.size) for file in own]) for key, own in groups]
    listed = [found.layout, found.version, found.facts, files]
    return xxhash.xxh3_128_hexdigest(json.dumps(listed).encode())
