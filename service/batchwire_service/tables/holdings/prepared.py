"""The holding of a prepared split. An earlier snapshot is some ranges of today's cached rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, classes, stats_of
from batchwire_service.cache import layout
from batchwire_service.cache.conformed import ConformedRows
from batchwire_service.cache.rows import CachedRows
from batchwire_service.cache.store import digest
from batchwire_service.core.budget import Budget
from batchwire_service.ingest.parts.crew import Progress
from batchwire_service.ingest.parts.digest import Digest, of_files
from batchwire_service.ingest.parts.groups import FileGroup
from batchwire_service.ingest.parts.index import FileRows, PartIndex
from batchwire_service.ingest.parts.outline import PartOutline
from batchwire_service.ingest.prepare import Preparer
from batchwire_service.tables.base import Fingerprint, Table
from batchwire_service.tables.cached import CachedTable
from batchwire_service.tables.holdings import released
from batchwire_service.tables.holdings.base import (
    ELSEWHERE,
    FileList,
    Holding,
    SnapshotName,
    Sought,
)
from batchwire_service.tables.packed.table import CachedDocuments, PackedTable, with_packing

# Settings that may differ between machines and change no row. A tokenizer counts by content.
_LOCAL_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["path", "endpoint", "virtual_hosted", "version"], True),
    **dict.fromkeys(["transform_workers", "transform_processes"], True),
    **dict.fromkeys(["max_row_size", "max_decompressed_size"], True),
    "tokenize": {"tokenizer", "chat_template"},
}
_VOCABULARIES_TRIED = 1024


class Share(NamedTuple):
    """Those of a snapshot's files that this server has, and the index that holds them."""

    within: PartIndex
    names: list[str]
    files: FileRows

    @property
    def digest(self) -> Digest:
        return of_files(self.files.hashes)


class PreparedHolding(Holding):
    """One split of an index, which is served under `name`."""

    def __init__(
        self,
        name: str,
        split: str,
        preparer: Preparer,
        index: PartIndex,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._name, self._split, self._preparer, self._index = name, split, preparer, index
        self._budget, self._settings = budget, preparer.settings
        self.settings = self._settings_hash({"encode": True})
        self._contents: list[tuple[int, str]] | None = None
        self._own = own = self._share(index, None)
        self.files = self._file_list(own, None)
        known = SnapshotName.of(len(own.names), self.files.first, whole := own.digest)
        rows, self.refusal = index.splits[split].rows(), index.outline.error
        if self.refusal:
            self.table: Table = CachedTable(rows, Fingerprint(digest(None)))
        else:
            fingerprint = self._fingerprint(own, whole, known, index.outline.schema)
            self.table = self._table(own, rows, fingerprint, progress)

    def learned(self) -> list[str]:
        return [name for name in self._index.outline.encoded if name not in self._listed_classes]

    def earlier(self, sought: Sought, progress: Progress) -> tuple[Table | None, FileList]:
        share = self._share(self._index, sought.names)
        files = self._file_list(share, sought.names)
        table = self._matching(share, files, sought, progress)
        # Later files may have changed how these are read, or given them other columns.
        may_differ = (
            not sought.stamps if files.name() == sought.name else files.stamps == sought.stamps
        )
        if not table and may_differ and len(share.names) < len(self.files.names):
            share = self._apart(sought.names, (), progress)
            files = self._file_list(share, sought.names)
            table = self._matching(share, files, sought, progress)
        return table, files

    def ages(self) -> list[int]:
        return [max(group.files[0].times[:1], default=0) for group in self._listed(None)]

    def released(self, is_it: Callable[[Fingerprint], bool], progress: Progress) -> int | None:
        for count, content in reversed(self._released(progress)):
            if is_it(with_packing(Fingerprint(content), self._settings.pack, self._index.notes)):
                return count
        return None

    @functools.cached_property
    def _listed_classes(self) -> set[str]:
        settings = self._settings
        given = (name for name, values in settings.encode.items() if values is not None)
        return {served for name in given for served in (name, settings.rename.get(name, name))}

    def _released(self, progress: Progress) -> list[tuple[int, str]]:
        """Works out the released fingerprints once, since that reads every row."""
        if self._contents is None:
            rows = self._index.splits[self._split].rows()
            tick = functools.partial(progress, 0)
            originals = self._preparer.originals(self._split, tick)
            self._contents = released.contents(rows, self._own.files.rows, tick, originals)
        return self._contents

    def _settings_hash(self, ignored: dict[str, Any]) -> str:
        exclude = _LOCAL_SETTINGS | ignored
        given = self._settings.model_dump(mode="json", exclude=exclude, exclude_defaults=True)
        return digest([given, self._preparer.tokenizer_hash])

    def _share(self, index: PartIndex, names: Sequence[str] | None) -> Share:
        """Those of the named files that an index holds. With no names, all that it holds."""
        split, wanted = index.splits[self._split], None if names is None else set(names)
        held = [group.name for group in split.groups]
        places = [at for at, name in enumerate(held) if wanted is None or name in wanted]
        return Share(
            index, [held[at] for at in places], split.files.take(np.array(places, np.int64))
        )

    def _apart(
        self, names: Sequence[str], others: Sequence[PartOutline], progress: Progress
    ) -> Share:
        """Prepares these files as if the split had no others."""
        own = self._preparer.own | {self._split: self._listed(names)}
        return self._share(self._preparer.apart(own, others, self._index, progress), None)

    def _listed(self, names: Sequence[str] | None) -> list[FileGroup]:
        """The split's files that have these names, or all of them."""
        groups, wanted = self._preparer.listed[self._split], set(names or ())
        return groups if names is None else [group for group in groups if group.name in wanted]

    def _file_list(self, share: Share, names: Sequence[str] | None) -> FileList:
        """The listed files that have these names, or all, with what `share` knows of them."""
        listed, files = self._listed(names), share.files
        places = {name: at for at, name in enumerate(share.names)}
        rows, hashes = [*files.rows.tolist(), ELSEWHERE], [*files.hashes, 0]
        own = [places.get(group.name, -1) for group in listed]
        return FileList(
            [group.name for group in listed],
            [group.size for group in listed],
            [rows[at] for at in own],
            [hashes[at] for at in own],
            [group.stamp for group in listed],
        )

    def _matching(
        self, share: Share, files: FileList, sought: Sought, progress: Progress
    ) -> Table | None:
        """The table of these files as the sought snapshot, or None if no columns make them that."""
        name, whole, outline = files.name(), share.digest, share.within.outline
        is_named = sought.name in (None, name)
        if not is_named or not (schema := self._schema_of(sought, share, whole, name, outline)):
            return None
        stored = share.within.splits[self._split].rows(share.files)
        rows = ConformedRows(stored, schema, outline.encoded)
        return self._table(share, rows, self._fingerprint(share, whole, name, schema), progress)

    def _schema_of(
        self, sought: Sought, share: Share, whole: Digest, name: SnapshotName, outline: PartOutline
    ) -> pa.Schema | None:
        """The columns with which these rows are the sought snapshot: recorded ones, or today's."""
        recorded = (each for each in sought.schemas if self._may_stand_for(each, outline))
        for schema in chain(recorded, _with_fewer_classes(outline)):
            if sought.is_it(self._fingerprint(share, whole, name, schema)):
                return schema
        return None

    def _may_stand_for(self, earlier: pa.Schema, outline: PartOutline) -> bool:
        """Whether `encode` has done no more since these columns than add classes at the end."""
        old, new = classes(earlier), classes(outline.schema)
        return all(
            (name in old) == (name in new)
            and (
                name not in self._listed_classes & old.keys()
                or new[name][: len(old[name])] == old[name]
            )
            for name in {*earlier.names} & {*outline.schema.names}
        )

    def _fingerprint(
        self, share: Share, whole: Digest, name: SnapshotName, schema: pa.Schema
    ) -> Fingerprint:
        """The rows' fingerprint. Loader states hold it, so **it may never change** for them."""
        columns = {field.name: [_shape(field.type), _meaning(stats_of(field))] for field in schema}
        fingerprint = Fingerprint(digest(["shards", whole, columns]), snapshot=str(name))
        if self._settings.pack and not self._preparer.shard:
            fingerprint = fingerprint.with_setting("pack.across_files", True)
        return with_packing(fingerprint, self._settings.pack, share.within.notes)

    def _table(
        self, share: Share, rows: CachedRows, fingerprint: Fingerprint, progress: Progress
    ) -> Table:
        if not (pack := self._settings.pack):
            return CachedTable(rows, fingerprint)
        # A shard packs each file alone, so that rows do not depend on the number of shards.
        ends = np.cumsum(share.files.rows) if self._preparer.shard else None
        documents = CachedDocuments(self._name, rows, pack, ends, fingerprint)
        return PackedTable(documents, None, self._budget, lambda: progress(1))


def _with_fewer_classes(outline: PartOutline) -> Iterator[pa.Schema]:
    """An outline's columns, and then what they were before their last classes arrived."""
    schema = outline.schema
    fields = [schema.field(name) for name in outline.encoded if name in schema.names]
    counts = (range(len(stats_of(field).classes or ()), -1, -1) for field in fields)
    for kept in islice(product(*counts), _VOCABULARIES_TRIED):
        for field, count in zip(fields, kept, strict=True):
            stats = stats_of(field)
            shorter = replace(stats, classes=(stats.classes or ())[:count]).attach(field)
            schema = schema.set(schema.get_field_index(field.name), shorter)
        yield schema


def _meaning(stats: ColumnStats) -> object:
    """The stats that change what a column's values mean."""
    return [stats.classes, stats.bfloat16, list(map(_meaning, stats.children))]


def _shape(kind: pa.DataType) -> object:
    """Describes a type without what differs between writers, such as the width of offsets."""
    tensor = [getattr(kind, name, None) for name in ("shape", "permutation")]
    kind = nesting.plain_type(kind)
    members = [_shape(kind.field(index).type) for index in range(kind.num_fields)]
    family = layout.family(kind)
    return [str(kind) if family == "fixed" else family, tensor, members]
