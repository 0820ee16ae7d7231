"""A shard's holding, which becomes part of the whole dataset once it has every shard's manifest.

Shards never talk to each other. A client collects the manifests without reading them, and hands
all of them to each shard.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
from pydantic import BaseModel, TypeAdapter, ValidationError

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import manifests as packing
from batchwire_proto.errors import OptionError
from batchwire_service.cache.conformed import ConformedRows
from batchwire_service.cache.store import digest
from batchwire_service.config.shard import Shard
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.parts import division, outline
from batchwire_service.ingest.parts.crew import Progress
from batchwire_service.ingest.parts.digest import Digest, joined
from batchwire_service.ingest.parts.outline import STEPS, Consensus, PartOutline
from batchwire_service.ingest.prepare import all_malformed
from batchwire_service.readers.evidence import Evidence, are_several
from batchwire_service.tables.base import Table
from batchwire_service.tables.holdings.base import FileList, SnapshotName, Sought
from batchwire_service.tables.holdings.prepared import PreparedHolding, Share
from batchwire_service.tables.packed.table import PackedTable

# Raise it when shards of two releases could no longer serve one dataset together.
VERSION = 2


class Manifest(BaseModel):
    """What one shard has of a snapshot. It names no path of its machine.

    Attributes:
        settings: Equal on shards that make the same rows of the same files.
        settings_but_classes: Likewise, but without `encode`, which may gain classes in a run.
        start, files: Where its run begins among the snapshot's files, and how long it is.
        names: A hash of those files' names.
        first: The hash of the first of those files that has rows.
        outline: The merged outline of the shard's files in all splits.
    """

    version: int = VERSION
    settings: str
    settings_but_classes: str
    start: int
    files: int
    names: str
    rows: int
    skipped: int
    first: int
    digest: Digest
    outline: PartOutline


class JoinedShare(NamedTuple):
    """A shard's rows as part of a snapshot. `schema` is that of the rows before any packing."""

    table: Table
    schema: pa.Schema
    name: SnapshotName
    files: FileList


class LostShareError(DataError):
    """A shard no longer has the rows that its manifest tells of. `files` is what it has."""

    def __init__(self, message: str, files: FileList) -> None:
        super().__init__(message)
        self.files = files


class ShardHolding(PreparedHolding):
    """One shard's run of a split's files."""

    @property
    def shard(self) -> Shard:
        return self._preparer.shard or Shard(0, 1)

    def described(self, sought: Sought | None) -> pb.Shard:
        """What clients are told of this shard's share of today's files, or of a snapshot's."""
        preparer, names = self._preparer, sought.names if sought else self.files.names
        share = self._share(self._index, names)
        described = self._described(self._manifest(share, names))
        found, location = preparer.found, self._settings.location
        described.MergeFrom(division.seen_versions(found, preparer.shares, location))
        described.listing = division.listing_digest(found)
        described.files = sum(len(group.files) for group in preparer.own[self._split])
        described.all_files = len(found.splits[self._split])
        return described

    def revised(self, packed: bytes, sought: Sought | None, progress: Progress) -> pb.Shard:
        """This shard's manifest, after it has prepared again whatever the others contradict."""
        manifests, names = self._unpacked(packed), sought.names if sought else self.files.names
        own = manifests[self.shard.number]
        try:
            consensus = outline.consensus([each.outline for each in manifests])
            if _is_contradicted(own.outline, consensus):
                own = self._manifest(self._share_in(own, sought, consensus, progress), names)
        except DataError as error:
            # Unless the others' next manifests mend it, every shard reports it when it joins.
            own.outline = own.outline.model_copy(update={"error": str(error)})
        return self._described(own)

    def joined(self, packed: bytes, sought: Sought | None, progress: Progress) -> JoinedShare:
        """This shard's rows under the whole dataset's columns."""
        manifests, settings = self._unpacked(packed), self._settings
        names, own = sought.names if sought else self.files.names, manifests[self.shard.number]
        outlines = [each.outline for each in manifests]
        for error in filter(None, (each.error for each in outlines)):
            raise DataError(error)
        consensus = outline.consensus(outlines)
        share = self._share_in(own, sought, consensus, progress)
        files = self._file_list(share, names)
        if share.digest != own.digest:
            raise self._lost(files)
        if any(_is_contradicted(each, consensus) for each in outlines):
            raise DataError("The shards cannot agree on how to read the columns. Set `types`.")
        if any(each.skipped for each in manifests) and not any(each.rows for each in manifests):
            raise all_malformed(settings)
        whole = outline.merged(outlines, settings)
        whole.check(settings.path)
        content = joined(each.digest for each in manifests)
        first = next(filter(None, (each.first for each in manifests)), 0)
        name = SnapshotName.of(sum(each.files for each in manifests), first, content)
        schema = (sought and self._schema_of(sought, share, content, name, whole)) or whole.schema
        first_row = sum(each.rows for each in manifests[: self.shard.number])
        stored = share.within.splits[self._split].rows(share.files)
        rows = ConformedRows(stored, schema, whole.encoded, first_row)
        rows.check()
        fingerprint = self._fingerprint(share, content, name, schema)
        is_todays = share.within is self._index and share.names == self._own.names
        if is_todays and isinstance(self.table, PackedTable):
            return JoinedShare(self.table.over(rows, fingerprint), schema, name, files)
        return JoinedShare(self._table(share, rows, fingerprint, progress), schema, name, files)

    def _share_in(
        self, own: Manifest, sought: Sought | None, consensus: Consensus, progress: Progress
    ) -> Share:
        """The files that a manifest of this shard tells of, read as the consensus has it."""
        run = slice(own.start, own.start + own.files)
        names = (sought or self.files).names[run]
        if digest(names) != own.names or not set(self.files.names).issuperset(names):
            raise self._lost(self.files)
        share = self._share(self._index, names)
        is_untouched = sought and self._file_list(share, names).stamps == sought.stamps[run]
        is_reread = is_untouched and share.digest != own.digest
        if share.names != names or is_reread or _is_contradicted(self._index.outline, consensus):
            files = {consensus.read: "other shards' files"} if consensus.read else {}
            shown = {subject: list(values) for subject, values in consensus.shown.items()}
            others = PartOutline(file_schemas=files, evidence=Evidence(shown=shown))
            return self._apart(names, [others], progress)
        return share

    def _lost(self, files: FileList) -> LostShareError:
        return LostShareError(
            f"Dataset {self._name!r} on shard {self.shard} is now different data, or another "
            "part of it. Serve the same files with the same --shard, or make a new Dataset.",
            files,
        )

    def _manifest(self, share: Share, names: Sequence[str]) -> Manifest:
        return Manifest(
            settings=self._settings_hash({}),
            settings_but_classes=self.settings,
            start=names.index(share.names[0]) if share.names else 0,
            files=len(share.names),
            names=digest(share.names),
            rows=share.files.rows.sum(),
            skipped=share.files.skipped.sum(),
            first=next(filter(None, share.files.hashes), 0),
            digest=share.digest,
            outline=share.within.outline,
        )

    def _described(self, manifest: Manifest) -> pb.Shard:
        known = [[field.name, str(field.metadata)] for field in manifest.outline.schema]
        return pb.Shard(
            index=self.shard.number,
            count=self.shard.total,
            stored_rows=manifest.rows,
            settings=manifest.settings,
            content=digest([manifest.rows, manifest.digest, known]),
            manifest=manifest.model_dump_json().encode(),
        )

    def _extends_classes(self, manifests: Sequence[Manifest]) -> bool:
        """Whether `encode` gives the classes of these manifests the codes that they had."""
        earlier = outline.merged([each.outline for each in manifests], self._settings)
        return self._may_stand_for(earlier.schema, self._index.outline)

    def _unpacked(self, packed: bytes) -> list[Manifest]:
        try:
            manifests = list(map(TypeAdapter(Manifest).validate_json, packing.unpack(packed)))
        except (ValidationError, ValueError, OSError, pa.ArrowException):
            manifests = []
        if {each.version for each in manifests} != {VERSION}:
            raise OptionError(
                f"Shard {self.shard} cannot read the others' manifests. Run one release on all."
            )
        if len(manifests) != self.shard.total:
            raise self._lost(self.files)
        own = manifests[self.shard.number]
        if own.settings != self._settings_hash({}) and not (
            own.settings_but_classes == self.settings and self._extends_classes(manifests)
        ):
            raise DataError(
                f"Shard {self.shard} now has other settings for {self._name!r} than the others "
                "did. Give all of them the same, and make a new Dataset if those have changed."
            )
        return manifests


def _is_contradicted(own: PartOutline, consensus: Consensus) -> bool:
    """Whether a shard has read some of its files otherwise than one server would have."""
    if own.error:
        return True
    choices = [*consensus.shown.get(STEPS, ()), *own.evidence.shown.get(STEPS, ())]
    lacks_columns = are_several(choices) and consensus.read not in ("", own.read)
    return not own.evidence.is_blank and (lacks_columns or not own.evidence.holds(consensus.shown))
