"""Bringing a cache entry up to date: keeping the parts that it has, and preparing the others.

1. Each missing part is prepared by itself, into a volume of its own.
2. Parts that the others contradict are prepared again, until all agree.
3. Each split's parts are appended to one volume, from which it is served.

Parts that plainly fit are appended during the first step already, so that they never reach the disk
twice. Every step leaves whole volumes, which a later start takes up.
"""

import contextlib
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchwire_service.cache import layout
from batchwire_service.cache.mapping import DamageError
from batchwire_service.cache.rows import CachedRows
from batchwire_service.cache.store import CacheFullError, Entry, is_full
from batchwire_service.cache.volume import Volume
from batchwire_service.core.errors import DataError, MalformedError
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts import groups, outline
from batchwire_service.ingest.parts.crew import Crew, Progress, Shift
from batchwire_service.ingest.parts.groups import FileGroup, Groups
from batchwire_service.ingest.parts.index import HeldPart, IndexedSplit, PartIndex
from batchwire_service.ingest.parts.making import PartJob, PartMaker, PartRecord
from batchwire_service.ingest.parts.outline import Consensus, PartOutline
from batchwire_service.ingest.parts.survey import Survey
from batchwire_service.ingest.steps.listing import joined_notes
from batchwire_service.readers import evidence
from batchwire_service.readers.base import WarningLog
from batchwire_service.readers.evidence import UndecidedError

log = logging.getLogger(__name__)

# Three are enough for any files. More are for damage that is found on the way.
_MAX_ROUNDS = 12
# So much of a cache is verified before it is served, which is all of a small one.
_VERIFIED_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Wanted:
    """What an entry is to hold.

    Attributes:
        is_whole: These are all of the dataset's files, so nothing may be left for other shards.
        others: Stands for the files of other shards, with which the parts must agree too.
        lender: Another entry's rows, which are copied in place of preparing their files again.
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
    """Makes one locked entry hold what is wanted."""

    entry: Entry
    wanted: Wanted
    found: DatasetFiles
    maker: PartMaker
    crew: Crew
    progress: Progress

    def __post_init__(self) -> None:
        self._places = {
            split: {group.stamp: place for place, group in enumerate(own)}
            for split, own in self.wanted.groups.items()
        }
        lent = self.wanted.lender.splits.values() if self.wanted.lender else ()
        self._lent = {split.volume: split.mapped for split in lent}
        self._volumes = list(filter(None, map(Volume.load, self.entry.folders())))
        self._parts = self._usable([*self._volumes, *self._lent])
        self._warn, self._share = WarningLog(), 0.0
        self._has_read, self._appends_early = False, True

    def run(self) -> PartIndex | None:
        if self.wanted.only_cached and any(self._missing().values()):
            return None
        self._make_room()
        try:
            return self._rounds()
        except BaseException:
            self._drop_unfinished()
            raise

    def _rounds(self) -> PartIndex | None:
        consensus = None
        for _ in range(_MAX_ROUNDS):
            try:
                if self.wanted.only_cached and any(self._missing().values()):
                    return None
                self._prepare(consensus)
                consensus = self._reconcile()
                if not any(self._missing().values()) and (index := self._assemble()):
                    return index
            except UndecidedError as error:
                if self.wanted.is_whole or self.wanted.others:
                    raise
                return self._undecided(str(error))
            except (OSError, CacheFullError) as error:
                used = Counter(part.volume for part in self._parts)
                wasteful = [each for each in self._volumes if used[each] < len(each.parts)]
                if not (is_full(error) and wasteful):
                    raise
                # Reading their files again takes longer than copying, but no more room.
                for volume in wasteful:
                    self._discard(volume)
                self._make_room()
            except _DamagedError as damage:
                log.warning("The cache entry %s is damaged and will be rebuilt.", self.entry.path)
                self._discard(damage.volume)
        raise DataError(f"Its cache in {self.entry.path} keeps changing. Try another --cache-dir.")

    # What the cache has.

    def _usable(self, volumes: Sequence[Volume]) -> list[HeldPart]:
        """The parts whose files are all wanted and unchanged. A file is taken only once."""
        parts = []
        taken = {split: np.zeros(len(own), np.bool_) for split, own in self.wanted.groups.items()}
        attachments = {f.relative: [f.size, *f.times] for f in self.found.attachments}
        # After a kill, a part may be both in a volume of its own and in the one it was added to.
        for volume in sorted(volumes, key=lambda each: (each in self._lent, -len(each.parts))):
            for stored in volume.parts:
                record = PartRecord(**stored.record)
                wanted = self._places.get(record.split, {})
                places = np.array([wanted.get(stamp, -1) for stamp in record.stamps])
                is_current = all(attachments.get(n) == v for n, v in record.attached.items())
                # A row may have been skipped for a file that has since arrived.
                is_current &= not any(record.skipped) or record.beside == self.maker.attachments
                if is_current and places.min() >= 0 and not taken[record.split][places].any():
                    taken[record.split][places] = True
                    known = PartOutline(**record.outline)
                    parts.append(HeldPart(record.split, places, known, volume, stored))
        return parts

    def _missing(self) -> Groups:
        """The wanted files that no part has."""
        missing = {split: np.ones(len(own), np.bool_) for split, own in self.wanted.groups.items()}
        for part in self._parts:
            missing[part.split][part.places] = False
        wanted = self.wanted.groups.items()
        return {split: [own[at] for at in np.flatnonzero(missing[split])] for split, own in wanted}

    def _of_split(self, split: str) -> list[HeldPart]:
        own = (part for part in self._parts if part.split == split)
        return sorted(own, key=lambda part: part.places[0])

    def _in_order(self) -> list[HeldPart]:
        return [part for split in self.wanted.groups for part in self._of_split(split)]

    def _make_room(self, kept: Collection[Volume] = ()) -> None:
        """Deletes all that holds no part in use."""
        used = Counter(part.volume for part in self._parts)
        for volume in [each for each in self._volumes if not used[each] and each not in kept]:
            self._discard(volume)
        for path in set(self.entry.folders()) - {volume.path for volume in self._volumes}:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.entry.recount()

    def _drop_unfinished(self) -> None:
        """Deletes what the jobs of a failed start have begun. Whole parts stay for the next."""
        for path in set(self.entry.folders()) - {v.path for v in self._volumes if v.parts}:
            if not Volume.load(path):
                shutil.rmtree(path, ignore_errors=True)

    def _discard(self, volume: Volume) -> None:
        self._parts = [part for part in self._parts if part.volume is not volume]
        if volume in self._volumes:
            self._volumes.remove(volume)
            volume.remove()
            self.entry.claim(-volume.size)

    # Steps 1 and 2.

    def _prepare(self, consensus: Consensus | None) -> None:
        """Prepares the parts that are missing."""
        jobs = [
            self._job(*part, consensus)
            for part in groups.in_parts(self._missing(), self.crew.lanes)
        ]
        shift = Shift(jobs, self.maker, self.crew, self.entry.claim, self._warn, self._advance)
        self._has_read |= bool(jobs)
        # The volume of each split that its next parts are appended to, for as long as they fit it.
        growing = {split: self._base(split) for split in self.wanted.groups}
        begun = {part.split for part in self._parts}
        try:
            with contextlib.closing(shift.results()) as results:
                for job, made in zip(jobs, results, strict=True):
                    part, base = self._add(job, made), growing[job.split]
                    if job.split not in begun:
                        begun.add(job.split)
                        growing[job.split] = part.volume
                    elif self._appends_early and base and _fits(part, base) and base.can_grow():
                        self._move([part], base, shift.tick)
                    else:
                        growing[job.split] = None
        except MalformedError as error:
            everything = [group for own in self.wanted.groups.values() for group in own]
            survey = Survey(self.maker, self._job("", everything, None), self._tick)
            raise DataError(f"{error} {survey.advice(shift.done)}") from None

    def _job(self, split: str, own: Sequence[FileGroup], consensus: Consensus | None) -> PartJob:
        facts = {file: self.found.facts_of(file) for group in own for file in group.files}
        return PartJob(Volume.new_path(self.entry.path), split, own, facts, consensus, 1)

    def _add(self, job: PartJob, made: Volume | PartOutline | OSError) -> HeldPart:
        if isinstance(made, OSError):
            raise made
        places = np.array([self._places[job.split][group.stamp] for group in job.groups])
        if isinstance(made, PartOutline):
            part = HeldPart(job.split, places, made)
        else:
            known = PartOutline(**made.parts[0].record["outline"])
            part = HeldPart(job.split, places, known, made, made.parts[0])
            self._volumes.append(made)
        self._parts.append(part)
        return part

    def _reconcile(self) -> Consensus:
        """Drops the parts that must be prepared again. Raises if that cannot help one."""
        outlines = [part.outline for part in self._in_order()]
        consensus = outline.consensus([*self.wanted.others, *outlines])
        if consensus.read and self.wanted.is_whole and all(o.file_schemas for o in outlines):
            evidence.joined([each.evidence for each in outlines]).check()
        kept = [part for part in self._parts if not consensus.rejects(part.outline)]
        if len(kept) == len(self._parts):
            for error in filter(None, (each.error for each in outlines)):
                raise UndecidedError(error)
        self._parts = kept
        self._make_room()
        return consensus

    def _undecided(self, error: str) -> PartIndex:
        """The index of a shard whose files cannot be read until it hears of the others'.

        It has no rows, and an outline that says what its files show.
        """
        known = outline.undecided([part.outline for part in self._in_order()], error)
        empty = Volume.create(Volume.new_path(self.entry.path), layout.schema_in(known.declared))
        mapped = empty.rows()
        mapped.notes = {"warnings": []}
        own = self.wanted.groups.items()
        splits = {split: IndexedSplit.of(each, [], empty, mapped) for split, each in own}
        return PartIndex(splits, known, mapped.notes, set())

    # Step 3.

    def _assemble(self) -> PartIndex | None:
        """Gives None if parts had to be dropped, and must be prepared again first."""
        settings, parts = self.maker.settings, self._in_order()
        whole = outline.merged([part.outline for part in parts], settings)
        if self.wanted.is_whole:
            whole.check(settings.path)
        records = [part.record for part in parts]
        heard = (
            r for r, part in zip(records, parts, strict=True) if not part.outline.evidence.is_blank
        )
        notes = joined_notes([record.notes for record in list(heard) or records], settings)
        splits = {}
        for split, own in self.wanted.groups.items():
            if not (volume := self._one_volume(split, whole)):
                return None
            mapped = self._mapped(volume)
            mapped.schema, mapped.notes, mapped.reused = whole.schema, notes, not self._has_read
            splits[split] = IndexedSplit.of(own, self._of_split(split), volume, mapped)
        self._make_room({split.volume for split in splits.values()})
        attached = {name for record in records for name in record.attached}
        return PartIndex(splits, whole, notes, attached)

    def _base(self, split: str) -> Volume | None:
        """The volume that has most of a split's rows, unless it also has rows that are unwanted."""
        parts = self._of_split(split)
        used = Counter(part.volume for part in parts)
        # A volume of one part that is not the first would put the rows out of order.
        bases = [v for v in self._volumes if used[v] > 1 or (parts and parts[0].volume is v)]
        return max(
            (v for v in bases if used[v] == len(v.parts)), key=lambda v: v.size, default=None
        )

    def _one_volume(self, split: str, whole: PartOutline) -> Volume | None:
        """Brings all of a split's parts into one volume. None if there is no room for that."""
        parts, base = self._of_split(split), self._base(split)
        schema = layout.schema_in(whole.declared)
        is_complete = all(part.volume is base for part in parts)
        if not (base and base.fits(schema) and (is_complete or base.can_grow())):
            base = Volume.create(Volume.new_path(self.entry.path), schema)
            self._volumes.append(base)
        others = [part for part in parts if part.volume is not base]
        # Such a volume is on the disk twice until all of its parts have been copied.
        large = {v for part in others if (v := part.volume) in self._volumes and v and v.parts[1:]}
        if large and not self.entry.has_room(sum(volume.size for volume in large)):
            for volume in large:
                self._discard(volume)
            self._appends_early = False
            return None
        self._move(others, base, self._tick, whole.encoded)
        with _reading(base):
            base.join(self.entry.claim, self._tick)
        return base

    def _move(
        self,
        parts: Iterable[HeldPart],
        base: Volume,
        tick: Callable[[], None],
        encoded: Sequence[str] = (),
    ) -> None:
        """Appends parts to `base`. A volume of one part is deleted as soon as that is copied."""
        mapped = dict(self._lent)
        for part in parts:
            source, stored = part.volume, part.stored
            if not (source and stored):
                continue
            is_alone = source in self._volumes and len(source.parts) == 1
            # A part that only moves takes no more of the limit.
            self.entry.claim(-source.size * is_alone)
            with _reading(source):
                rows = mapped.get(source) or source.rows()
                base.copy(rows, stored, (encoded, self._named(part)), self.entry.claim, tick)
            part.volume, part.stored = base, base.parts[-1]
            if is_alone:
                self._volumes.remove(source)
                source.remove()
            else:
                mapped[source] = rows

    def _mapped(self, volume: Volume) -> CachedRows:
        with _reading(volume):
            rows = volume.rows()
            rows.buffers.files.verify(self.wanted.verified, self._tick)
        rows.buffers.files.verify_later()
        return rows

    def _named(self, part: HeldPart) -> str:
        own = self.wanted.groups[part.split]
        first, last = own[part.places[0]].name, own[part.places[-1]].name
        return first if first == last else f"one of {first} to {last}"

    def _advance(self, share: float) -> None:
        self._share = share
        self.progress(share)

    def _tick(self) -> None:
        self.progress(self._share)


class _DamagedError(Exception):
    """A volume is not as it was written."""

    def __init__(self, volume: Volume) -> None:
        super().__init__()
        self.volume = volume


@contextlib.contextmanager
def _reading(volume: Volume) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise _DamagedError(volume) from error


def _fits(part: HeldPart, base: Volume) -> bool:
    return bool(
        part.volume and part.stored and (not part.stored.rows or base.fits(part.volume.schema))
    )
