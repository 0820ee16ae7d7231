"""Choosing the current metadata file of an Iceberg table, with no catalog to ask.

A writer first writes its file, and then commits it. In a Hadoop table, the commit renames it to
`vN.metadata.json`, so the highest is current and the hint may lag. Elsewhere, the commit is made in
a catalog and leaves no trace here, so the latest is taken only if no other has a claim.
"""

import io
import re
from collections import Counter
from collections.abc import Sequence
from posixpath import basename
from typing import NamedTuple

from pyiceberg.serializers import NOOP_COMPRESSOR, FromByteStream, GzipCompressor
from pyiceberg.table.metadata import TableMetadata

from batchwire_service.core.errors import DataError
from batchwire_service.readers.table_formats.base import TableFolder
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

_HINT = "metadata/version-hint.text"
_NAME_ONE = "Set `path` to the *.metadata.json file that the table's catalog names."
# A bare UUID may start with digits too.
_NUMBERED = re.compile(r"v?(\d+)(-[0-9a-f-]{36})?\.")
_UNNUMBERED = -1


class _Commit(NamedTuple):
    """What a metadata file says of its place in the table's history.

    Attributes:
        table: The table's UUID.
        earlier: The names of the other files in its metadata log.
        snapshots: The ids of the snapshots that it knows, and None for the empty table.
    """

    file: SourceFile
    table: object
    sequence: int
    time: int
    earlier: set[str]
    snapshot: int | None
    snapshots: set[int | None]

    @classmethod
    def of(cls, file: SourceFile) -> "_Commit":
        table = _parse(file)
        return cls(
            file,
            table.table_uuid,
            # Format version 1 has no sequence numbers.
            getattr(table, "last_sequence_number", 0),
            table.last_updated_ms,
            # ClickHouse lists a file in its own log.
            _logged(table) - {_name(file)},
            table.current_snapshot_id,
            {None, *(snapshot.snapshot_id for snapshot in table.snapshots)},
        )

    def follows(self, other: "_Commit") -> bool:
        if self.table != other.table or self.time < other.time:
            return False
        builds_on_it = self.time > other.time and other.snapshot in self.snapshots
        return self.sequence > other.sequence or builds_on_it


def current(folder: TableFolder) -> tuple[SourceFile, TableMetadata, list[str]]:
    """The current metadata file, its content, and any warnings."""
    if folder.named:
        return folder.named, _parse(folder.named), []
    hinted = _hinted(folder) if _HINT in folder.listed else []
    if len(hinted) > 1:
        raise _ambiguous(folder, hinted)
    if _UNNUMBERED in map(_number, folder.marks):
        file = _latest_by_content(folder, hinted[0] if hinted else None)
        return file, _parse(file), []
    number = max(map(_number, folder.marks))
    best = hinted or [file for file in folder.marks if _number(file) == number]
    if len(best) > 1:
        raise _ambiguous(folder, best)
    [file], warnings = best, []
    table = _parse(file)
    if hinted and _number(file) < number:
        warnings = [f"{_HINT} names {_name(file)}, which is served, but later files exist."]
    elif not hinted and (rival := _newer_rival(folder, file, table)):
        raise _ambiguous(folder, [file, rival])
    return file, table, warnings


def _hinted(folder: TableFolder) -> list[SourceFile]:
    """The files that the version hint may mean. None in a Hadoop table, whose names say more."""
    hint = folder.listed[_HINT].content().decode().strip()
    if all(_name(file).startswith("v") and _number(file) != _UNNUMBERED for file in folder.marks):
        if hint.isdecimal() and int(hint) > max(map(_number, folder.marks)):
            # It may have been committed since the folder was listed.
            return [folder.file(f"metadata/v{int(hint)}.metadata.json")]
        return []
    if not hint.isdecimal():
        name = basename(hint) if ".metadata.json" in hint else f"{hint}.metadata.json"
        return [folder.file(f"metadata/{name}")]
    if found := [file for file in folder.marks if _number(file) == int(hint)]:
        return found
    raise folder.error(f"{_HINT} names version {hint}, which is missing", _NAME_ONE)


def _latest_by_content(folder: TableFolder, hinted: SourceFile | None) -> SourceFile:
    """The file that follows all others, where names give no order. A hint settles other claims."""
    commits = list(sources.each(_Commit.of, folder.marks))
    replaced = set[str]().union(*(commit.earlier for commit in commits))
    tips = [commit for commit in commits if _name(commit.file) not in replaced] or commits
    if hinted:
        best = _Commit.of(hinted)
        rivals = [tip for tip in tips if _name(hinted) in tip.earlier or tip.time > best.time]
    else:
        best = max(tips, key=lambda commit: (commit.sequence, commit.time))
        rivals = [tip for tip in tips if tip is not best and not best.follows(tip)]
    if rivals:
        raise _ambiguous(folder, [best.file, rivals[0].file])
    return best.file


def _newer_rival(folder: TableFolder, file: SourceFile, table: TableMetadata) -> SourceFile | None:
    """A newer file with a lower number, as a table leaves that was dropped and made again.

    Old files may be thousands, so only those that such a start would leave are looked into.
    """
    history = _logged(table)
    others = [other for other in folder.marks if other != file and _name(other) not in history]
    counts = Counter(map(_number, folder.marks))
    suspects = [other for other in others if counts[_number(other)] > 1]
    suspects += [*others[:1], *sorted(others, key=lambda other: other.times)[-1:]]
    newer = (other for other in suspects if _parse(other).last_updated_ms > table.last_updated_ms)
    return next(newer, None)


def _parse(file: SourceFile) -> TableMetadata:
    content = file.content()
    compression = GzipCompressor() if content.startswith(b"\x1f\x8b") else NOOP_COMPRESSOR
    return FromByteStream.table_metadata(io.BytesIO(content), compression=compression)


def _logged(table: TableMetadata) -> set[str]:
    return {basename(entry.metadata_file) for entry in table.metadata_log}


def _number(file: SourceFile) -> int:
    found = _NUMBERED.match(_name(file))
    return int(found[1]) if found else _UNNUMBERED


def _name(file: SourceFile) -> str:
    return basename(file.relative)


def _ambiguous(folder: TableFolder, files: Sequence[SourceFile]) -> DataError:
    return folder.error(f"either {' or '.join(map(_name, files))} may be current", _NAME_ONE)
