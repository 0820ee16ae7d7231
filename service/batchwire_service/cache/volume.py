"""`Volume`: a folder of cached rows under one schema, to which parts are appended.

A *part* is the rows of some files, with a record that says which. Its bytes are appended to the
buffers, and then a line to the *journal*. Only what the journal tells of counts, so a write
that is cut short loses no more than the part under way.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchwire_proto.column_stats import stats_of
from batchwire_service.cache import conformed, layout, lines, mapping, observed, private
from batchwire_service.cache.files import Claim, FolderWriter, Places, TableBuffers
from batchwire_service.cache.mapping import Fresh
from batchwire_service.cache.rows import CachedRows
from batchwire_service.cache.writer import TableWriter

# Raise the number when the layout, or what a reader makes of a file, changes. Rows that were cached
# under another are then prepared again.
_JOURNAL = "journal-8"
# Few, since a frame of one column pays for checking them all.
_MAX_FILES = 32


class StoredPart(NamedTuple):
    """A range of a volume's rows, and what its maker recorded of them."""

    start: int
    rows: int
    record: Any


class Volume:
    """One folder's rows. In a cache entry, the entry's lock must be held for all but `rows`.

    Attributes:
        schema: Its fields' metadata has their classes, but no stats of the rows.
        fresh: The files that this server has written, and so need not verify.
    """

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path, self.schema = path, schema
        self.parts: list[StoredPart] = []
        self.fresh: Fresh = {}
        self._checksums: dict[str, list[Any]] = {}
        self._joined: Places = {}
        self._state: list[Any] = []
        self._journal_bytes = 0

    @staticmethod
    def new_path(entry: Path) -> Path:
        return entry / uuid.uuid4().hex

    @classmethod
    def create(cls, path: Path, schema: pa.Schema) -> Self:
        """An empty volume, in place of anything that an earlier attempt left at `path`."""
        shutil.rmtree(path, ignore_errors=True)
        private.make_folder(path)
        return cls(path, schema)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """The volume as far as its journal is whole. None if it has no part, or has lost a file."""
        volume = None
        try:
            for line in (path / _JOURNAL).read_bytes().splitlines(keepends=True):
                if not (change := lines.decoded(line)):
                    break
                volume = volume or cls(path, layout.schema_in(change["schema"]))
                volume._apply(change, len(line))
            sizes = volume._sizes() if volume else {}
            is_whole = all((path / name).stat().st_size >= size for name, size in sizes.items())
        except OSError:
            return None
        return volume if is_whole else None

    @property
    def size(self) -> int:
        return sum(self._sizes().values())

    def fits(self, schema: pa.Schema) -> bool:
        """Whether rows of this schema are stored just as the volume's are."""

        def stored(fields: pa.Schema) -> list[object]:
            return [(field.name, field.type, stats_of(field)) for field in fields]

        is_equal: bool = self.schema.equals(schema, check_metadata=True)
        return is_equal or stored(self.schema) == stored(schema)

    def can_grow(self) -> bool:
        """Whether parts may be appended.

        Not once its buffers are joined, nor while it is mapped by a server, which would take the
        change for damage.
        """
        return not self._joined and not mapping.is_mapped(self.path)

    def writer(self, claim: Claim) -> TableWriter:
        """A writer for the next part. What a part that was never committed left is cut off."""
        sizes = self._sizes() | {_JOURNAL: self._journal_bytes}
        for file in self.path.iterdir():
            if file.name not in sizes:
                file.unlink()
            elif file.stat().st_size > sizes[file.name]:
                os.truncate(file, sizes[file.name])
        folder = FolderWriter(self.path, claim, self._checksums, self.fresh)
        return TableWriter(self.schema, folder, self._state)

    def commit(self, writer: TableWriter, record: Any) -> None:
        """Makes a part of the rows that `writer` has added."""
        self._write(writer.folder, part=record, state=writer.state())

    def copy(
        self,
        source: CachedRows,
        part: StoredPart,
        name: str,
        encoded: Collection[str],
        claim: Claim,
        tick: Callable[[], None],
    ) -> None:
        """Appends a part of another volume's rows, and casts them if the schemas differ.

        Args:
            name: What errors call the part.
            encoded: As in `ConformedRows`.
        """
        writer, own = self.writer(claim), source.project(source.schema.names)
        rows = conformed.ConformedRows(source, self.schema, encoded, source=name)
        is_alike = not rows.changed and source.schema.names == self.schema.names
        columns = None if is_alike else rows.project(self.schema.names)
        for start, stop in conformed.chunks(part.start, part.start + part.rows, own.row_bytes):
            tick()
            numbers, jumps = np.arange(start, stop), source.jumps()
            first, last = jumps[:, 0].searchsorted([start, stop])
            writer.append_jumps(np.subtract(jumps[first:last], [start, 0]))
            # This also verifies the lengths, which `extend` would copy unchecked.
            lengths = {n: rows.decoded_lengths(n, numbers) for n in self.schema.names}
            if columns is None:
                source.buffers.files.require(own.spans(np.array([start]), np.array([stop])))
                writer.extend(source.buffers, start, stop)
                continue
            for index, array in enumerate(columns.take(numbers)):
                writer.append(index, array)
            for column, noted in lengths.items():
                if noted is not None:
                    writer.append_lengths(column, noted)
            writer.end_chunk()
        if not source.is_intact():
            raise mapping.DamageError(source.buffers.files.folder)
        self.commit(writer, part.record)

    def join(self, claim: Claim, tick: Callable[[], None], most: int = _MAX_FILES) -> None:
        """Joins the smallest buffers until at most `most` files are left. It then cannot grow."""
        if len(self._checksums) > most:
            folder = self.writer(claim).folder
            for moved in folder.join(most):
                self._write(folder, moved=moved)
                tick()

    def rows(self) -> CachedRows:
        """Maps the volume."""
        unused = FolderWriter(self.path, lambda _: None, {}, {})
        writer = TableWriter(self.schema, unused, self._state)
        checksums = {name: list(own) for name, own in self._checksums.items()}
        try:
            buffers = TableBuffers(self.path, checksums, self._joined, self.fresh)
        except FileNotFoundError as error:
            raise mapping.DamageError(self.path) from error
        return CachedRows(buffers, observed.with_stats(self.schema, writer.observed()), writer.rows)

    def remove(self) -> None:
        # The journal goes first, so that what a kill leaves is no volume.
        (self.path / _JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)

    def _sizes(self) -> dict[str, int]:
        return {name: extents[-1][0] for name, extents in self._checksums.items()}

    def _write(self, folder: FolderWriter, **change: Any) -> None:
        """Adds a line to the journal, with the extents that `folder` has gained."""
        gained = (
            (n, own[len(self._checksums.get(n, ())) :]) for n, own in folder.checksums().items()
        )
        change["extents"] = {name: extents for name, extents in gained if extents}
        if not self._journal_bytes:
            change["schema"] = layout.schema_text(self.schema)
        line = lines.encoded(change)
        with private.appending(self.path / _JOURNAL) as journal:
            journal.write(line)
        self._apply(change, len(line))
        self.fresh = folder.fresh()

    def _apply(self, change: dict[str, Any], size: int) -> None:
        self._journal_bytes += size
        for name, extents in change["extents"].items():
            self._checksums.setdefault(name, []).extend(extents)
        for name, place in change.get("moved", {}).items():
            self._joined[name] = place
            del self._checksums[name]
        if "part" in change:
            start = self._state[0][0] if self._state else 0
            self._state = change["state"]
            self.parts.append(StoredPart(start, self._state[0][0] - start, change["part"]))
