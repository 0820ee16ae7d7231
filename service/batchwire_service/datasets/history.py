"""The snapshots that a cache has served of one split, and what has changed since each.

A record is a small file beside the cache's entries. It lets a server find a snapshot whose files no
longer come first, name a file that has changed, and notice that rows or classes were renumbered.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchwire_proto import column_stats
from batchwire_service.cache import files, layout, lines, private
from batchwire_service.cache.store import digest
from batchwire_service.tables.holdings.base import ELSEWHERE, FileList

_KEPT, _MAX_NAMED = 64, 5


class Verdict(NamedTuple):
    """What added files have done to earlier snapshots. An empty field means no harm.

    Attributes:
        renumbered: Names a file that has given rows other numbers.
        recoded: The error for a learned vocabulary whose classes have other codes.
    """

    renumbered: str = ""
    recoded: str = ""


class Header(NamedTuple):
    """The first line of a record. The last two fields are its `Verdict`."""

    fingerprint: str
    settings: str
    schema: str
    all_files: int
    renumbered: str
    recoded: str


_Test = Callable[[Header], bool]


class SnapshotRecord(NamedTuple):
    """One snapshot, as one server saw it."""

    path: Path
    header: Header
    files: FileList


class SnapshotHistory:
    """The records in `folder`, which all of a dataset's servers on one cache share.

    Args:
        server: Tells this server's records from those of other shards.
        all_files: How many files all of the dataset's splits have now.
    """

    def __init__(self, folder: Path, server: object, all_files: int) -> None:
        self._folder, self._server, self._all_files = folder, server, all_files

    def of(self, fingerprint: str) -> list[SnapshotRecord]:
        """The records of a snapshot. They match by the name in its fingerprint, if it has one."""

        def is_of(header: Header) -> bool:
            content, _, name = header.fingerprint.partition("-")
            return name == wanted if wanted else content == fingerprint

        wanted = fingerprint.partition("-")[2]
        return list(self._records(is_of))

    def note(
        self,
        fingerprint: str,
        settings: str,
        schema: pa.Schema,
        listed: FileList,
        learned: Sequence[str],
    ) -> Verdict:
        """Records the snapshot that is being served, and compares it with the last sound ones.

        Args:
            learned: The columns whose classes follow the files.
        """
        header = Header(fingerprint, settings, layout.schema_text(schema), self._all_files, "", "")
        path = self._folder / digest([header, listed.stamps, self._server])
        if self._paths()[:1] == [path] and _read(path, header.__eq__):
            return Verdict()
        numbered = self._related(listed, lambda old: not old.renumbered)
        coded = self._related(listed, lambda old: old.settings == settings and not old.recoded)
        renumbered, recoded = _added_before(numbered.files, listed) if numbered else "", ""
        if coded and (
            self._all_files > coded.header.all_files or {*listed.names} - {*coded.files.names}
        ):
            recoded = column_stats.recoding(layout.schema_in(coded.header.schema), schema, learned)
        header = header._replace(renumbered=renumbered, recoded=recoded)
        try:
            private.make_folder(self._folder)
            private.write(path, lines.encoded(header) + lines.encoded(listed))
            # The records that it was judged by are kept, however old.
            for old in set(self._paths()[_KEPT:]) - {r.path for r in (numbered, coded) if r}:
                old.unlink(missing_ok=True)
        except OSError as error:
            raise files.unwritable(self._folder.parent, error) from error
        return Verdict(renumbered, recoded)

    def _related(self, listed: FileList, fits: _Test) -> SnapshotRecord | None:
        """The latest fitting record with one of these files. Others are of replaced data."""
        sized = set(zip(listed.names, listed.sizes, strict=True))
        for record in self._records(fits):
            if not sized.isdisjoint(zip(record.files.names, record.files.sizes, strict=True)):
                return record
        return None

    def _records(self, fits: _Test) -> Iterator[SnapshotRecord]:
        """The whole records whose header fits, latest first."""
        return filter(None, (_read(path, fits) for path in self._paths()))

    def _paths(self) -> list[Path]:
        times = {}
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                times[path] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)


def _read(path: Path, fits: _Test) -> SnapshotRecord | None:
    """Reads a record, unless it is damaged or deleted, or its header does not fit."""
    with contextlib.suppress(OSError, TypeError), path.open("rb") as file:
        if fits(header := Header(*lines.decoded(file.readline()))):
            return SnapshotRecord(path, header, FileList(*lines.decoded(file.readline())))
    return None


def lost(old: FileList, new: FileList) -> str:
    """Names the files of an earlier snapshot that have been removed or changed since."""
    now = dict(zip(new.names, zip(*new[1:], strict=True), strict=True))
    changes = []
    for name, size, rows, own, stamp in zip(*old, strict=True):
        if name not in now:
            changes.append(f"{name} has been removed")
            continue
        new_size, new_rows, new_hash, new_stamp = now[name]
        differs = size != new_size if ELSEWHERE in (rows, new_rows) else own != new_hash
        changes += [f"{name} has changed"] * (differs and stamp != new_stamp)
    more = len(changes) - _MAX_NAMED
    return _printable(", ".join(changes[:_MAX_NAMED]) + f" and {more:,} more" * (more > 0))


def renumbering(old: FileList, new: FileList) -> str:
    """Names a file that may have given rows of an earlier snapshot other numbers, in any way."""
    counts = dict(zip(new.names, new.rows, strict=True))
    for name, rows in zip(old.names, old.rows, strict=True):
        if counts.get(name, rows) != rows and ELSEWHERE not in (rows, counts[name]):
            return _printable(f"{name} has had {rows:,} rows, and now has {counts[name]:,}")
    return _shifting(old, new, "removed, and came") or _added_before(old, new)


def _added_before(old: FileList, new: FileList) -> str:
    return _shifting(new, old, "added, and comes")


def _shifting(listed: FileList, other: FileList, change: str) -> str:
    """Names the first file with rows that `other` lacks, if a shared file with rows follows it."""
    shared, cause = set(other.names), None
    for name, rows in zip(listed.names, listed.rows, strict=True):
        if rows and name not in shared:
            cause = cause or name
        elif rows and cause:
            return _printable(f"{cause} has been {change} before {name}")
    return ""


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
