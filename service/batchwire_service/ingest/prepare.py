"""Preparing: bringing the rows of a dataset's files into the cache, in bounded memory."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from posixpath import dirname
from typing import Any, cast

import pyarrow as pa

from batchwire_service.cache.store import CacheStore, Entry, digest
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.shard import Shard
from batchwire_service.core import machine
from batchwire_service.core.errors import DataError
from batchwire_service.ingest import tokenizer
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts import division, groups
from batchwire_service.ingest.parts.building import Builder, Wanted
from batchwire_service.ingest.parts.crew import Crew, Progress
from batchwire_service.ingest.parts.groups import Groups
from batchwire_service.ingest.parts.index import PartIndex
from batchwire_service.ingest.parts.making import PartJob, PartMaker, PartPass
from batchwire_service.ingest.parts.outline import PartOutline
from batchwire_service.ingest.steps.image_tiling import is_tiled
from batchwire_service.media.video import encoder_stamp
from batchwire_service.storage import sources

# These change nothing in the cache, so changing them does not rebuild it.
_SERVING_ONLY: dict[str, Any] = {
    **dict.fromkeys(
        ["transform", "transform_version", "transform_workers", "transform_processes"], True
    ),
    **dict.fromkeys(["source", "source_args", "source_version", "source_cache"], True),
    **dict.fromkeys(["map", "map_version", "row_schema"], True),
    "path": True,
    "endpoint": True,
    "virtual_hosted": True,
    "pack": {"length"},
    "image": {"flip", "scale", "ratio"},
    "video": {"flip", "scale", "ratio", "frames", "stride"},
}


@dataclass(eq=False)
class Preparer:
    """Prepares the files that one dataset was found to have: a server's share, or any others.

    Attributes:
        listed: All of the dataset's files.
        shares: Those that each shard takes. A server that is no shard takes all.
        tokenizer_hash: Of the tokenizer and its templates, if there is one.
    """

    found: DatasetFiles
    settings: DatasetSettings
    store: CacheStore
    shard: Shard | None = None
    crew: Crew = field(default_factory=Crew)

    def __post_init__(self) -> None:
        found, settings = self.found, self.settings
        self._tokenizer = tokenizer.load(settings.tokenize) if settings.tokenize else None
        self.tokenizer_hash = digest(self._tokenizer and self._tokenizer.stamp())
        self.listed = groups.of(found, self.tokenizer_hash)
        total = self.shard.total if self.shard else 1
        self.shares = division.divide(found, self.listed, total, settings.path)
        self.own = self.shares[self.shard.number if self.shard else 0]

    def prepare(self, progress: Progress) -> PartIndex:
        """Prepares this server's share. Only the files that the cache lacks are read."""
        return cast(PartIndex, self._build(Wanted(self.own, len(self.shares) == 1), None, progress))

    def cached(self, progress: Progress, *, is_suspect: bool = False) -> PartIndex | None:
        """Opens this server's share if the cache has all of it. The files may be gone by now.

        Args:
            is_suspect: The cache may have been damaged, so all of it is verified first.
        """
        wanted = Wanted(self.own, len(self.shares) == 1, only_cached=True)
        wanted = replace(wanted, verified=math.inf) if is_suspect else wanted
        return self._build(wanted, None, progress)

    def apart(
        self, own: Groups, others: Sequence[PartOutline], lender: PartIndex, progress: Progress
    ) -> PartIndex:
        """Prepares the files `own` in an entry of their own, and copies what `lender` has of them.

        That is for an earlier snapshot, or for files that must agree with the `others`, which are
        the outlines of other shards.
        """
        names = digest({split: [group.name for group in each] for split, each in own.items()})
        # Damage that is found later would only make the server ask for this entry again.
        wanted = Wanted(own, not self.shard, others, lender, verified=math.inf)
        return cast(PartIndex, self._build(wanted, names, progress))

    def originals(self, split: str, tick: Callable[[], None]) -> dict[str, Iterator[pa.Array]]:
        """For each column that is cached in another form, its chunks as the files have them."""

        def read(name: str) -> Iterator[pa.Array]:
            own, found = self.own[split], self.found
            facts = {file: found.facts_of(file) for group in own for file in group.files}
            with tempfile.TemporaryDirectory() as folder:
                job = PartJob(Path(folder, "part"), split, own, facts, None, machine.cores())
                attempt = PartPass(self._maker, job, lambda *_: tick())
                with (
                    sources.preparing(found.attachments, Path(folder), tick),
                    sources.preparing(attempt.files, Path(folder), tick),
                ):
                    yield from (rows.arrays[name] for rows in attempt.all_rows())

        image = None if self.settings.source else self.settings.image
        return {image.column: read(image.column)} if image and is_tiled(image) else {}

    def unnamed(self, index: PartIndex) -> list[str]:
        """The attachments that no row names, less those that another shard's table may name."""
        if not self.found.names_attachments:
            return []
        own = {dirname(group.name) for each in self.own.values() for group in each}
        theirs = {dirname(file.relative) for file in self.found.files} - own
        known = theirs | own | {""}

        def is_own(path: str) -> bool:
            while path not in known:
                path = dirname(path)
            return path not in theirs

        paths = {file.relative for file in self.found.attachments} - index.attached
        return sorted(filter(is_own, paths))

    @cached_property
    def _maker(self) -> PartMaker:
        found, files = self.found, self.found.files
        return PartMaker(
            found.reader,
            self.settings,
            self._tokenizer,
            found.is_stacked,
            found.version is not None,
            len(files),
            sum(group.size for each in self.own.values() for group in each),
            digest([(file.relative, file.size, file.times) for file in found.attachments]),
            {self.settings.rename.get("label", "label"): self._labels},
        )

    @property
    def _labels(self) -> list[str]:
        """The labels of this server's files, if each file is a row."""
        files = (group.files[0] for each in self.own.values() for group in each)
        labels = set(map(self.found.facts_of, files)) if self.found.has_labels else set()
        return sorted(label for label in labels if isinstance(label, str))

    def _build(self, wanted: Wanted, name: str | None, progress: Progress) -> PartIndex | None:
        """Runs a `Builder` on the dataset's entry, or on the one that `name` sets apart."""
        found, settings = self.found, self.settings
        is_portable = found.is_portable and sources.are_local(found.files)
        crew = self.crew if is_portable else Crew(self.crew.lanes)

        def build(entry: Entry) -> PartIndex | None:
            with sources.preparing(found.attachments, entry.path, lambda: None):
                return Builder(entry, wanted, found, self._maker, crew, progress).run()

        # Which documents fit a row is settled while preparing.
        row = settings.pack and settings.pack.whole and settings.pack.length
        # Videos that two encoders have made must not mix, since the fingerprint names one.
        described = settings.model_dump(exclude=_SERVING_ONLY), encoder_stamp(settings.video)
        identity = [sources.identity(settings.location), described, row, self.shard, name]
        index = self.store.open(identity, build, lambda: progress(0))
        for split in index.splits.values() if index and wanted.is_whole else ():
            if split.files.skipped.any() and not split.files.rows.any():
                raise all_malformed(settings)
        return index


def all_malformed(settings: DatasetSettings) -> DataError:
    return DataError(f"Every row of {settings.path} is malformed. The log names the first.")
