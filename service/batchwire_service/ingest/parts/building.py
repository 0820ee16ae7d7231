"""Bringing a cache entry up to date: keeping the parts that it has, and preparing the others.

1. Each missing part is prepared by itself, into a volume of its own.
2. Parts that the others contradict are prepared again, until all agree.
3. Each split's parts are appended to one volume, from which it is served.

Parts that plainly fit are appended during the first step already, so that they never reach the disk
twice. Every step leaves whole volumes, which a later start takes up.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from batchwire_service.cache import layout
from batchwire_service.cache.mapping import DamageError
from batchwire_service.cache.store import CacheFullError, Entry, is_full
from batchwire_service.cache.volume import Volume
from batchwire_service.core.errors import DataError, MalformedError
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts import groups, outline
from batchwire_service.ingest.parts.crew import Crew, Progress, Shift
from batchwire_service.ingest.parts.groups import FileGroup, Groups
from batchwire_service.ingest.parts.index import IndexedSplit, PartIndex
from batchwire_service.ingest.parts.making import PartJob, PartMaker
from batchwire_service.ingest.parts.outline import Consensus, PartOutline
from batchwire_service.ingest.parts.stock import Stock
from batchwire_service.ingest.parts.survey import Survey
from batchwire_service.ingest.steps.listing import joined_notes
from batchwire_service.readers import evidence
from batchwire_service.readers.base import WarningLog
from batchwire_service.readers.evidence import UndecidedError

log = logging.getLogger(__name__)

# Three rounds are enough for any files. More are for damage that is found on the way.
_MAX_ROUNDS = 12
# How much of a cache is verified before it is served. For a small cache that is all of it.
_VERIFIED_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Wanted:
    """What an entry is to hold.

    Attributes:
        is_whole: These are all of the dataset's files, so nothing may be left for other shards.
        others: The outlines of other shards' files, with which the parts must agree too.
        lender: Another entry's index, whose rows are copied in place of reading files again.
        only_cached: Give up, and change nothing, if a file would have to be read.
        verified: How many of each split's bytes to verify at once.
    """

    groups: Groups
    is_whole: bool
    others: Sequence[PartOutline] = ()
    lender: PartIndex | None = None
    only_cached: bool = False
    verified: float = _VERIFIED_BYTES


@dataclass
class Builder:
    """Prepares and joins parts until one locked cache entry holds the wanted files."""

    entry: Entry
    wanted: Wanted
    found: DatasetFiles
    maker: PartMaker
    crew: Crew
    progress: Progress

    def __post_init__(self) -> None:
        wanted, beside = self.wanted, (self.found.attachments, self.maker.attachments)
        self._stock = Stock(self.entry, wanted.groups, wanted.lender, *beside, self._tick)
        self._warn, self._share = WarningLog(), 0.0
        self._has_read = False

    def run(self) -> PartIndex | None:
        """The index of the wanted files. None only if `only_cached` finds one missing."""
        try:
            return self._rounds()
        except BaseException:
            self._stock.drop_unfinished()
            raise

    def _rounds(self) -> PartIndex | None:
        consensus = None
        for _ in range(_MAX_ROUNDS):
            missing = self._stock.missing()
            # Before anything is deleted, since the entry may be that of other files.
            if missing and self.wanted.only_cached:
                return None
            try:
                self._stock.tidy()
                if missing:
                    self._prepare(missing, consensus)
                held, consensus = len(self._stock.parts), self._reconcile()
                if len(self._stock.parts) == held and (index := self._assemble()):
                    return index
            except UndecidedError as error:
                if self.wanted.is_whole or self.wanted.others:
                    raise
                return self._undecided(str(error))
            except (OSError, CacheFullError) as error:
                # Reading their files again takes longer than copying them, but no more room.
                if not (is_full(error) and self._stock.discard_wasteful()):
                    raise
            except DamageError as damage:
                log.warning("The cache entry %s is damaged and will be rebuilt.", self.entry.path)
                self._stock.discard_damaged(damage)
        raise DataError(f"Its cache in {self.entry.path} keeps changing. Try another --cache-dir.")

    def _prepare(self, missing: Groups, consensus: Consensus | None) -> None:
        """Prepares the missing files in parts, and appends those parts that plainly fit."""
        if self._stock.parts and not self._has_read:
            new = sum(map(len, missing.values()))
            log.info("%s: the cache has all but %s file(s).", self.maker.settings.path, f"{new:,}")
        jobs = [self._job(*part, consensus) for part in groups.in_parts(missing, self.crew.lanes)]
        shift = Shift(jobs, self.maker, self.crew, self.entry.claim, self._warn, self._advance)
        self._has_read = True
        # The volume of each split that its next parts are appended to, for as long as they fit it.
        growing = {split: self._stock.base(split) for split in missing}
        begun = {part.split for part in self._stock.parts}
        try:
            with contextlib.closing(shift.results()) as results:
                for job, made in zip(jobs, results, strict=True):
                    if isinstance(made, OSError):
                        raise made
                    part, base = self._stock.add(job, made), growing[job.split]
                    if job.split not in begun:
                        begun.add(job.split)
                        growing[job.split] = part.volume
                    elif base and self._stock.takes_now(base, part):
                        self._stock.move([part], base)
                    else:
                        growing[job.split] = None
        except MalformedError as error:
            everything = [group for own in self.wanted.groups.values() for group in own]
            survey = Survey(self.maker, self._job("", everything, None), self._tick)
            raise DataError(f"{error} {survey.advice(shift.done)}") from None

    def _job(self, split: str, own: Sequence[FileGroup], consensus: Consensus | None) -> PartJob:
        facts = {file: self.found.facts_of(file) for group in own for file in group.files}
        return PartJob(Volume.new_path(self.entry.path), split, own, facts, consensus, 1)

    def _reconcile(self) -> Consensus:
        """Drops the parts that the others contradict, and gives what all parts show together.

        Raises if a part cannot be read, and the others have nothing new to tell it.
        """
        outlines = [part.outline for part in self._stock.in_order()]
        consensus = outline.consensus([*self.wanted.others, *outlines])
        if consensus.read and self.wanted.is_whole and all(o.file_schemas for o in outlines):
            evidence.joined([each.evidence for each in outlines]).check()
        kept = [part for part in self._stock.parts if not consensus.rejects(part.outline)]
        if len(kept) == len(self._stock.parts):
            for error in filter(None, (each.error for each in outlines)):
                raise UndecidedError(error)
        self._stock.parts = kept
        return consensus

    def _undecided(self, error: str) -> PartIndex:
        """The index of a shard whose files cannot be read until it hears of the others'.

        It has no rows, and an outline that says what its files show.
        """
        known = outline.undecided([part.outline for part in self._stock.in_order()], error)
        empty = Volume.create(Volume.new_path(self.entry.path), layout.schema_in(known.declared))
        mapped = empty.rows()
        mapped.notes = {"warnings": []}
        own = self.wanted.groups.items()
        splits = {split: IndexedSplit.of(each, [], empty, mapped) for split, each in own}
        return PartIndex(splits, known, mapped.notes, set())

    def _assemble(self) -> PartIndex | None:
        """Brings each split's parts into one volume, and gives their index.

        Gives None if parts had to be dropped, and must be prepared again first.
        """
        settings, parts = self.maker.settings, self._stock.in_order()
        whole = outline.merged([part.outline for part in parts], settings)
        if self.wanted.is_whole:
            whole.check(settings.path)
        records = [part.record for part in parts]
        heard = [part.record for part in parts if not part.outline.evidence.is_blank]
        notes = joined_notes([record.notes for record in heard or records], settings)
        splits = {}
        for split, own in self.wanted.groups.items():
            if not (volume := self._stock.one_volume(split, whole)):
                return None
            mapped = volume.rows()
            mapped.buffers.files.verify(self.wanted.verified, self._tick)
            mapped.buffers.files.verify_later()
            mapped.schema, mapped.notes, mapped.reused = whole.schema, notes, not self._has_read
            splits[split] = IndexedSplit.of(own, self._stock.of_split(split), volume, mapped)
        self._stock.tidy({split.volume for split in splits.values()})
        attached = {name for record in records for name in record.attached}
        return PartIndex(splits, whole, notes, attached)

    def _advance(self, share: float) -> None:
        self._share = share
        self.progress(share)

    def _tick(self) -> None:
        self.progress(self._share)
