"""Which metadata file of an Iceberg table is current, when there is no catalog to ask.

A writer first writes its file, and then commits it. In a Hadoop table, the commit renames it to
`vN.metadata.json`, so the highest is current and the hint may lag. Elsewhere, the commit is made in
a catalog and leaves no trace here, so the highest is taken only if no other has a claim.
"""

import io
import re
from collections import Counter
from collections.abc import Sequence
from posixpath import basename

from pyiceberg.serializers import NOOP_COMPRESSOR, FromByteStream, GzipCompressor
from pyiceberg.table.metadata import TableMetadata

from batchwire_service.readers.table_formats.base import TableFolder
from batchwire_service.storage.base import SourceFile

_HINT = "metadata/version-hint.text"
_NAME_ONE = "Set `path` to the *.metadata.json file that the table's catalog names."


def current(folder: TableFolder) -> tuple[SourceFile, TableMetadata, list[str]]:
    """The file, what it says, and any warnings."""
    if folder.named:
        return folder.named, _parse(folder.named), []
    hinted = _hinted(folder) if _HINT in folder.listed else []
    number = max(map(_number, folder.marks))
    best = hinted or [file for file in folder.marks if _number(file) == number]
    if len(best) > 1:
        raise folder.error(f"either {_names(best)} may be current", _NAME_ONE)
    [file], warnings = best, []
    table = _parse(file)
    if hinted and _number(file) < number:
        warnings = [f"{_HINT} names {_names(best)}, which is served, but later files exist."]
    elif not hinted and (rival := _newer_rival(folder, file, table)):
        raise folder.error(f"either {_names([file, rival])} may be current", _NAME_ONE)
    return file, table, warnings


def _hinted(folder: TableFolder) -> list[SourceFile]:
    """None in a Hadoop table, where the names say more than the hint."""
    hint = folder.listed[_HINT].content().decode().strip()
    if all(basename(file.relative).startswith("v") for file in folder.marks):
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


def _newer_rival(folder: TableFolder, file: SourceFile, table: TableMetadata) -> SourceFile | None:
    """A table that was dropped and made again in one folder starts its numbers again.

    Old files may be thousands, so only those that such a start would leave are looked into.
    """
    history = {basename(entry.metadata_file) for entry in table.metadata_log}
    others = [f for f in folder.marks if f != file and basename(f.relative) not in history]
    counts = Counter(map(_number, folder.marks))
    suspects = [other for other in others if counts[_number(other)] > 1]
    suspects += [*others[:1], *sorted(others, key=lambda other: other.times)[-1:]]
    newer = (other for other in suspects if _parse(other).last_updated_ms > table.last_updated_ms)
    return next(newer, None)


def _parse(file: SourceFile) -> TableMetadata:
    is_gzip = file.relative.endswith((".gz.metadata.json", ".gz"))
    compression = GzipCompressor() if is_gzip else NOOP_COMPRESSOR
    return FromByteStream.table_metadata(io.BytesIO(file.content()), compression=compression)


def _number(file: SourceFile) -> int:
    found = re.match(r"v?(\d+)", basename(file.relative))
    return int(found[1]) if found else -1


def _names(files: Sequence[SourceFile]) -> str:
    return " or ".join(basename(file.relative) for file in files)
