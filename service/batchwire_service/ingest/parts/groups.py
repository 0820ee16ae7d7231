"""`FileGroup`: files that must be read together. A part is made of one or more such groups."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

# A part costs several milliseconds, so there should be only enough to keep all lanes busy. A kill
# loses those in progress, so none should be huge.
_LEAST_PART_BYTES, _MOST_PART_BYTES, _PARTS_A_LANE = 2**20, 2**28, 16
# Files in a store are fetched ahead only within a part.
_LEAST_REMOTE_PART_BYTES = 2**25
# Opening a file takes about as long as reading so many bytes.
_BYTES_OF_OPENING = 2**12


class FileGroup(NamedTuple):
    """The files of one `Unit`: nearly always one file.

    Attributes:
        stamp: A hash that changes whenever the group's rows may have.
    """

    files: Sequence[SourceFile]
    size: int
    stamp: int

    @property
    def name(self) -> str:
        return self.files[0].relative


# A dataset's groups by split, in row order.
Groups = dict[str, list[FileGroup]]


def of(found: DatasetFiles, shared: object) -> Groups:
    """Groups a dataset's files. `shared` is anything else that all of their rows depend on."""

    def group(files: Sequence[SourceFile], seed: int) -> FileGroup:
        known = [(file.relative, file.size, file.times, found.facts_of(file)) for file in files]
        stamp = xxhash.xxh3_64_intdigest(ascii(known).encode(), seed)
        return FileGroup(files, sum(file.size for file in files), stamp)

    groups = {}
    for split, files in found.splits.items():
        seed = xxhash.xxh3_64_intdigest(ascii([split, found.layout, found.facts, shared]).encode())
        groups[split] = [group(each, seed) for each in found.unit.of(files)]
    return groups


def in_parts(groups: Groups, lanes: int) -> Iterator[tuple[str, list[FileGroup]]]:
    """Cuts each split's groups into runs that are each to be one part, for so many lanes."""
    total = sum(group.size + _BYTES_OF_OPENING for own in groups.values() for group in own)
    for split, own in groups.items():
        is_local = sources.local_path(own[0].files[0])
        least = _LEAST_PART_BYTES if is_local else _LEAST_REMOTE_PART_BYTES
        enough = min(max(total // lanes // _PARTS_A_LANE, least), _MOST_PART_BYTES)
        start = size = 0
        for stop, group in enumerate(own, 1):
            size += group.size + _BYTES_OF_OPENING
            if size >= enough or stop == len(own):
                yield split, own[start:stop]
                start, size = stop, 0
