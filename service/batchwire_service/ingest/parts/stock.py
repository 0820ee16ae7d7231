"""`Stock`: the parts that one cache entry has of some files, and moving them into one volume."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from batchwire_service.cache import layout
from batchwire_service.cache.mapping import DamageError
from batchwire_service.cache.store import Entry
from batchwire_service.cache.volume import Volume
from batchwire_service.ingest.parts.groups import Groups
from batchwire_service.ingest.parts.index import HeldPart, PartIndex
from batchwire_service.ingest.parts.making import PartJob, PartRecord
from batchwire_service.ingest.parts.outline import PartOutline
from batchwire_service.storage.base import SourceFile


class Stock:
    """The volumes of a locked entry, and which of their parts are of the `wanted` files.

    Args:
        lender: The index of another entry, whose parts may be copied but are never changed.
        attached: The files that rows could name.
        beside: The hash of those files, from `PartMaker.attachments`.
        tick: Is called in long work, and raises if the server is stopping.
    """

    def __init__(
        self,
        entry: Entry,
        wanted: Groups,
        lender: PartIndex | None,
        attached: Sequence[SourceFile],
        beside: str,
        tick: Callable[[], None],
    ) -> None:
        self._entry, self._wanted, self._tick = entry, wanted, tick
        self._places = {
            split: {group.stamp: place for place, group in enumerate(own)}
            for split, own in wanted.items()
        }
        self._lent = {s.volume: s.mapped for s in (lender.splits.values() if lender else ())}
        self._volumes = list(filter(None, map(Volume.load, entry.folders())))
        self.parts = self._usable(attached, beside)
        # Set once there has been no room to copy a volume.
        self._is_cramped = False

    def _usable(self, attached: Sequence[SourceFile], beside: str) -> list[HeldPart]:
        """The parts whose files are all wanted and unchanged. A file is taken only once."""
        parts = []
        taken = {split: np.zeros(len(own), np.bool_) for split, own in self._wanted.items()}
        attachments = {f.relative: [f.size, *f.times] for f in attached}
        # After a kill, a part may be both in a volume of its own and in the one it was added to.
        for volume in sorted(
            [*self._volumes, *self._lent], key=lambda each: (each in self._lent, -len(each.parts))
        ):
            for stored in volume.parts:
                record = PartRecord(**stored.record)
                wanted = self._places.get(record.split, {})
                places = np.array([wanted.get(stamp, -1) for stamp in record.stamps])
                is_current = all(attachments.get(n) == v for n, v in record.attached.items())
                # A row may have been skipped for a file that has since arrived.
                is_current &= not any(record.skipped) or record.beside == beside
                if is_current and places.min() >= 0 and not taken[record.split][places].any():
                    taken[record.split][places] = True
                    known = PartOutline(**record.outline)
                    parts.append(HeldPart(record.split, places, known, volume, stored))
        return parts

    def missing(self) -> Groups:
        """The wanted files that no part has. A split that lacks none is left out."""
        lacking = {split: np.ones(len(own), np.bool_) for split, own in self._wanted.items()}
        for part in self.parts:
            lacking[part.split][part.places] = False
        return {
            split: [self._wanted[split][at] for at in np.flatnonzero(flags)]
            for split, flags in lacking.items()
            if flags.any()
        }

    def of_split(self, split: str) -> list[HeldPart]:
        own = (part for part in self.parts if part.split == split)
        return sorted(own, key=lambda part: part.places[0])

    def in_order(self) -> list[HeldPart]:
        return [part for split in self._wanted for part in self.of_split(split)]

    def add(self, job: PartJob, made: Volume | PartOutline) -> HeldPart:
        """Adds the part that a job has made."""
        places = np.array([self._places[job.split][group.stamp] for group in job.groups])
        if isinstance(made, PartOutline):
            part = HeldPart(job.split, places, made)
        else:
            known = PartOutline(**made.parts[0].record["outline"])
            part = HeldPart(job.split, places, known, made, made.parts[0])
            self._volumes.append(made)
        self.parts.append(part)
        return part

    def discard_wasteful(self) -> bool:
        """Deletes the volumes that have unwanted parts, and says whether there were any."""
        used = Counter(part.volume for part in self.parts)
        wasteful = [each for each in self._volumes if used[each] < len(each.parts)]
        for volume in wasteful:
            self.discard(volume)
        return bool(wasteful)

    def tidy(self, kept: Collection[Volume] = ()) -> None:
        """Deletes everything in the entry but `kept` and the volumes that hold a wanted part."""
        used = Counter(part.volume for part in self.parts)
        for volume in [each for each in self._volumes if not used[each] and each not in kept]:
            self.discard(volume)
        for path in set(self._entry.folders()) - {volume.path for volume in self._volumes}:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self._entry.recount()

    def drop_unfinished(self) -> None:
        """Deletes what the jobs of a failed start have begun. Whole parts stay for the next."""
        for path in set(self._entry.folders()) - {v.path for v in self._volumes if v.parts}:
            if not Volume.load(path):
                shutil.rmtree(path, ignore_errors=True)

    def discard(self, volume: Volume) -> None:
        self.parts = [part for part in self.parts if part.volume is not volume]
        if volume in self._volumes:
            self._volumes.remove(volume)
            volume.remove()
            self._entry.claim(-volume.size)

    def discard_damaged(self, damage: DamageError) -> None:
        for volume in [*self._volumes, *self._lent]:
            if damage.folder and volume.path.name == damage.folder.name:
                self.discard(volume)

    def base(self, split: str) -> Volume | None:
        """The volume to append a split's other parts to: the largest that has only wanted rows."""
        parts = self.of_split(split)
        used = Counter(part.volume for part in parts)
        # A volume of one part that is not the first would put the rows out of order.
        bases = [v for v in self._volumes if used[v] > 1 or (parts and parts[0].volume is v)]
        return max(
            (v for v in bases if used[v] == len(v.parts)), key=lambda v: v.size, default=None
        )

    def takes_now(self, base: Volume, part: HeldPart) -> bool:
        """Whether a part may be appended to `base` before the final columns are known."""
        if self._is_cramped or not (part.volume and part.stored):
            return False
        return (not part.stored.rows or base.fits(part.volume.schema)) and base.can_grow()

    def one_volume(self, split: str, whole: PartOutline) -> Volume | None:
        """Brings all of a split's parts into one volume. None if there is no room for that."""
        parts, base = self.of_split(split), self.base(split)
        schema = layout.schema_in(whole.declared)
        is_complete = all(part.volume is base for part in parts)
        if not (base and base.fits(schema) and (is_complete or base.can_grow())):
            base = Volume.create(Volume.new_path(self._entry.path), schema)
            self._volumes.append(base)
        others = [part for part in parts if part.volume is not base]
        # A volume of several parts is on the disk twice until all of them have been copied.
        large = {v for part in others if (v := part.volume) in self._volumes and v and v.parts[1:]}
        if large and not self._entry.has_room(sum(volume.size for volume in large)):
            for volume in large:
                self.discard(volume)
            self._is_cramped = True
            return None
        self.move(others, base, whole.encoded)
        base.join(self._entry.claim, self._tick)
        return base

    def move(self, parts: Iterable[HeldPart], base: Volume, encoded: Sequence[str] = ()) -> None:
        """Appends parts to `base`. A volume of one part is deleted as soon as that is copied."""
        mapped = dict(self._lent)
        for part in parts:
            source, stored = part.volume, part.stored
            if not (source and stored):
                continue
            is_alone = source in self._volumes and len(source.parts) == 1
            if is_alone:
                # A part that only moves takes no more of the limit.
                self._entry.claim(-source.size)
            rows = mapped.get(source) or source.rows()
            base.copy(rows, stored, self._named(part), encoded, self._entry.claim, self._tick)
            part.volume, part.stored = base, base.parts[-1]
            if is_alone:
                self._volumes.remove(source)
                source.remove()
            else:
                mapped[source] = rows

    def _named(self, part: HeldPart) -> str:
        own = self._wanted[part.split]
        first, last = own[part.places[0]].name, own[part.places[-1]].name
        return first if first == last else f"one of {first} to {last}"
