"""Which of a dataset's files a shard takes. Every shard decides alike, from the listing alone."""

import json
import os
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.cache.store import digest
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts.groups import Groups
from batchwire_service.storage import places
from batchwire_service.storage.base import Location, SourceFile


def divide(found: DatasetFiles, groups: Groups, total: int, path: str) -> list[Groups]:
    """Cuts each split's files into a run for each of `total` shards. A run may be empty."""
    if (most := max(map(len, groups.values()))) < total:
        where = " in its largest split" * (len(groups) > 1)
        raise DataError(
            f"{path} has {most:,} {found.unit.noun}{where}, which is fewer than the {total} "
            f"shards. Use fewer shards, or {found.unit.remedy}."
        )
    runs: list[Groups] = [{} for _ in range(total)]
    for name, own in groups.items():
        cuts = pairwise(bounds([group.size for group in own], total))
        for run, (start, stop) in zip(runs, cuts, strict=True):
            run[name] = own[start:stop]
    return runs


def seen_versions(found: DatasetFiles, runs: Sequence[Groups], location: Location) -> pb.Shard:
    """The `places` and `versions` by which a client tells that files changed between two starts."""
    if found.version is not None:
        # The listing's hash has the version, whose rows never change.
        return pb.Shard()

    def times(files: Iterable[SourceFile], seed: int) -> int:
        return xxhash.xxh32_intdigest(json.dumps([file.times for file in files]).encode(), seed)

    attached = times(found.attachments, 0)
    files = ([f for own in run.values() for group in own for f in group.files] for run in runs)
    return pb.Shard(
        places=[xxhash.xxh3_64_intdigest(os.fsencode(name)) for name in places.names(location)],
        versions=[times(own, attached) for own in files],
    )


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
    # A table that was written anew may have the same version, but not the same files.
    facts = list(map(found.facts_of, found.files)) if found.version is not None else None
    return digest([found.layout, found.version, found.facts, files, facts])
