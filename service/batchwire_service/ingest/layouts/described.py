"""Images, audio or other files beside a `metadata` table that lists them, as `datasets` has it."""

import dataclasses
from collections import Counter
from functools import partial

import pyarrow.parquet as pq

from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest.layouts import classes, splits
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing
from batchwire_service.readers import formats, metadata
from batchwire_service.readers.listed import FILE_COLUMN, ListedFiles
from batchwire_service.storage.base import SourceFile

_HEAD_ROWS = 256
_TABLES = ("csv", "tsv", "jsonl", "json", "parquet")
# What the column `file_name` is served as, by the kind of most files.
_COLUMNS = {
    **dict.fromkeys(formats.FORMATS["images"][1].split(), "image"),
    **dict.fromkeys(formats.FORMATS["audio"][1].split(), "audio"),
    **dict.fromkeys([".mp4", ".mov", ".avi", ".mkv", ".webm", ".mpeg"], "video"),
    ".pdf": "pdf",
}


def find(listing: Listing) -> DatasetFiles | None:
    if listing.settings.format or listing.settings.dtype or listing.kind == "file":
        return None
    found = {
        name: tables
        for name in _TABLES
        if (tables := [f for f in listing.by_format.get(name, ()) if _is_metadata(f)])
    }
    if not found:
        return None
    (name, tables), *others = found.items()
    files = [file for file in listing.candidates if not _is_metadata(file)]
    media = [file for file in files if formats.suffix(file) in _COLUMNS]
    columnar = (f for each in ("parquet", "arrow") for f in listing.by_format.get(each, ()))
    if (
        not media
        or not all(map(_is_metadata, columnar))
        or not _lists_files(tables[0], name, media)
    ):
        return None
    if others:
        raise DataError(
            f"{listing.settings.path} has both {tables[0].relative} and "
            f"{others[0][1][0].relative}. Keep its metadata in one format."
        )
    division, members = splits.by_words(listing, tables), dict[SourceFile, SourceFile]()
    if len(tables) == 1 and not splits.WORD.search(tables[0].relative.replace("/", "-")):
        division, members = _by_listed_files(listing, tables[0], media)
    [(column, _)] = Counter(_COLUMNS[formats.suffix(file)] for file in media).most_common(1)
    reader = partial(
        ListedFiles,
        reader=formats.FORMATS[name][0],
        column=column,
        listable=files,
        members=members,
    )
    return DatasetFiles(
        f"{column} files listed in {name} metadata",
        reader,
        division.splits,
        division.left_out,
        division.warnings,
        attachments=files,
        streamable=False,
        unit=ListedFiles.unit,
    )


def _by_listed_files(
    listing: Listing, table: SourceFile, media: list[SourceFile]
) -> tuple[splits.Division, dict[SourceFile, SourceFile]]:
    """One table may list the files of all splits. Each split then reads a copy, for its own rows.

    Gives the copies, and the one that each file belongs to.
    """
    division = splits.by_words(listing, media, allowed=not classes.are_classes(media))
    if division.left_out:
        division = splits.by_words(listing, media, allowed=False)
    if "" in division.splits:
        return splits.Division({"": [table]}, warnings=division.warnings), {}
    copies = {
        split: dataclasses.replace(table, times=(*table.times, index))
        for index, split in enumerate(division.splits)
    }
    members = {file: copies[split] for split, own in division.splits.items() for file in own}
    return splits.Division({split: [copy] for split, copy in copies.items()}), members


def _is_metadata(file: SourceFile) -> bool:
    return formats.stem(file).lower() == "metadata"


def _lists_files(table: SourceFile, name: str, media: list[SourceFile]) -> bool:
    """A manifest of shards has `file_name` too, but names no file of these kinds."""
    if name == "parquet":
        columns = list(filter(FILE_COLUMN.fullmatch, metadata.of(table).schema.names))
        with file_errors(table), table.open() as source, pq.ParquetFile(source) as parquet:
            rows = next(parquet.iter_batches(_HEAD_ROWS, columns=columns), None)
        start = str(rows.to_pydict() if rows else "").encode()
    else:
        start = table.head(2**20).replace(b"\0", b"")
    suffixes = set(map(formats.suffix, media))
    return b"file_name" in start and any(each.encode() in start.lower() for each in suffixes)
