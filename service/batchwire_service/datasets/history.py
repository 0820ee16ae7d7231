"""The snapshots that a cache has served of one split, and what has changed since each.

A record is a small file beside the cache's entries. It lets a server find a snapshot whose files no
longer come first, name a file that has changed, and notice that rows or classes were renumbered.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchwire_proto import column_stats
from batchwire_service.cache import files, layout, lines, private
from batchwire_service.cache.store import digest
from batchwire_service.tables.holdings.base import ELSEWHERE, FileList

_KEPT, _MAX_NAMED = 64, 5


class Verdict(NamedTuple):
    """What added files have done to earlier snapshots. Each is empty if nothing.

    Attributes:
        renumbered: Names a file that has given rows other numbers.
        recoded: The error for a learned vocabulary whose classes have other codes.
    """

    renumbered: str = ""
    recoded: str = ""


class Header(NamedTuple):
    """The first line of a record, which ends with its `Verdict`."""

    fingerprint: str
    settings: str
    schema: str
    all_files: int
    renumbered: str
    recoded: str


@dataclass
class SnapshotRecord:
    """One snapshot, as one server saw it."""

    path: Path
    header: Header

    @cached_property
    def files(self) -> FileList | None:
        """None if the record has been damaged or deleted."""
        with contextlib.suppress(OSError, IndexError, TypeError):
            return FileList(*lines.decoded(self.path.read_bytes().splitlines(keepends=True)[1]))
        return None


class SnapshotHistory:
    """The records in `folder`, which all of a dataset's servers on one cache share.

    Args:
        server: Tells this server's records from those of other shards.
        all_files: How many files all of the dataset's splits have now.
    """

    def __init__(self, folder: Path, server: object, all_files: int) -> None:
        self._folder, self._server, self._all_files = folder, server, all_files

    def of(self, fingerprint: str) -> list[SnapshotRecord]:
        """The records of a snapshot, by its name or by a fingerprint that has none."""

        def is_of(own: str) -> bool:
            (content, _, name), wanted = own.partition("-"), fingerprint.partition("-")[2]
            return name == wanted if wanted else content == fingerprint

        return [each for each in self._records() if is_of(each.header.fingerprint) and each.files]

    def note(
        self,
        fingerprint: str,
        settings: str,
        schema: pa.Schema,
        listed: FileList,
        learned: Sequence[str],
    ) -> Verdict:
        """Records the snapshot that is being served, and judges it by the last ones without fault.

        Args:
            learned: The columns whose classes follow the files.
        """
        header = Header(fingerprint, settings, layout.schema_text(schema), self._all_files, "", "")
        path = self._folder / digest([header, listed.stamps, self._server])
        records = list(self._records())
        if records and records[0].path == path and records[0].header == header:
            return Verdict()
        renumbered = recoded = ""
        numbered, old = _related((each for each in records if not each.header.renumbered), listed)
        if old:
            renumbered = _added_before(old, listed)
        alike = (each for each in records if each.header.settings == settings)
        coded, old = _related((each for each in alike if not each.header.recoded), listed)
        if (
            coded
            and old
            and (self._all_files > coded.header.all_files or {*listed.names} - {*old.names})
        ):
            recoded = column_stats.recoding(layout.schema_in(coded.header.schema), schema, learned)
        header = header._replace(renumbered=renumbered, recoded=recoded)
        self._write(path, header, listed, [numbered, coded])
        return Verdict(renumbered, recoded)

    def _records(self) -> Iterator[SnapshotRecord]:
        """The whole ones, latest first."""
        for path in self._paths():
            with contextlib.suppress(OSError, TypeError), path.open("rb") as file:
                yield SnapshotRecord(path, Header(*lines.decoded(file.readline())))

    def _paths(self) -> list[Path]:
        times = {}
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                times[path] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def _write(
        self,
        path: Path,
        header: Header,
        listed: FileList,
        standards: Sequence[SnapshotRecord | None],
    ) -> None:
        """Saves a record, and deletes the oldest but for those that it was judged by."""
        try:
            private.make_folder(self._folder)
            private.write(path, lines.encoded(header) + lines.encoded(listed))
            for old in set(self._paths()[_KEPT:]) - {each.path for each in standards if each}:
                old.unlink(missing_ok=True)
        except OSError as error:
            raise files.unwritable(self._folder.parent, error) from error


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
    found = _first_before(
        old, lambda name, rows: rows != 0 and name not in counts, counts.__contains__
    )
    if found:
        return _printable(f"{found[0]} has been removed, and came before {found[1]}")
    return _added_before(old, new)


def _added_before(old: FileList, new: FileList) -> str:
    names = set(old.names)
    found = _first_before(
        new, lambda name, rows: rows != 0 and name not in names, names.__contains__
    )
    return _printable(f"{found[0]} has been added, and comes before {found[1]}") if found else ""


def _first_before(
    listed: FileList, is_cause: Callable[[str, int], bool], is_shared: Callable[[str], bool]
) -> tuple[str, str] | None:
    """The first file that shifts later rows, and the first shared file with rows after it."""
    cause = None
    for name, rows in zip(listed.names, listed.rows, strict=True):
        if cause and rows and is_shared(name):
            return cause, name
        cause = cause or (name if is_cause(name, rows) else None)
    return None


def _related(
    records: Iterable[SnapshotRecord], listed: FileList
) -> tuple[SnapshotRecord | None, FileList | None]:
    """The first record that has one of these files. Others are of data that has been replaced."""
    sized = set(zip(listed.names, listed.sizes, strict=True))
    for record in records:
        if (old := record.files) and not sized.isdisjoint(zip(old.names, old.sizes, strict=True)):
            return record, old
    return None, None


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
