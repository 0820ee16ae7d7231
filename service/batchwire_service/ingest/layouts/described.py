"""Images, audio or other files beside a `metadata` table that lists them, as `datasets` has it."""

import dataclasses
from collections import Counter
from functools import partial
from itertools import filterfalse

import pyarrow.parquet as pq

from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest.layouts import classes, splits, unserved
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, folder_of
from batchwire_service.readers import formats, metadata
from batchwire_service.readers.listed import FILE_COLUMN, ListedFiles
from batchwire_service.storage.base import SourceFile

_HEAD_ROWS = 256
_TABLES = ("csv", "tsv", "jsonl", "json", "parquet")
# What the column `file_name` is served as, by the kind of most files.
_COLUMNS = {
    **{suffix: formats.MEDIA_COLUMNS[formats.BY_SUFFIX[suffix]] for suffix in formats.MEDIA},
    ".pdf": "pdf",
}


def find(listing: Listing) -> DatasetFiles | None:
    if listing.format or listing.kind == "file":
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
    if not media or not all(map(_is_metadata, columnar)):
        return None
    start = _start(tables[0], name)
    named = {each for each in map(formats.suffix, files) if each}
    named = {each for each in named if each.encode(errors="replace") in start}
    # A manifest of shards has `file_name` too, but names no file of these kinds.
    if b"file_name" not in start or named.isdisjoint(_COLUMNS):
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
    # The table says which files of the kinds that it names are rows. The reader reports the rest.
    named |= {suffix for suffix, kind in _COLUMNS.items() if kind == column}
    folders = ("",) if b".." in start else tuple(f"{folder_of(t)}/".lstrip("/") for t in tables)
    listable = [f for f in files if formats.suffix(f) in named and f.relative.startswith(folders)]
    listable = files if listing.settings.columns else listable
    remedy = (
        f'To serve only what the table lists, name the columns that you want: columns = ["{column}"'
        f', ...]. The files of `file_name` are "{column}", and those of `mask_file_name` "mask". '
        "To serve the others too, list them in such a `*file_name` column."
    )
    left_out = unserved.account(listing, name, [*division.files, *listable], remedy=remedy)
    reader = partial(
        ListedFiles,
        reader=formats.FORMATS[name][0],
        column=column,
        listable={file.relative: file for file in files},
        members=members,
        first=division.files[0],
    )
    return DatasetFiles(
        f"{column} files listed in {name} metadata",
        reader,
        division.splits,
        list(filterfalse(set(files).__contains__, left_out)),
        division.warnings,
        attachments=files,
        names_attachments=True,
        streamable=False,
        unit=ListedFiles.unit,
    )


def _by_listed_files(
    listing: Listing, table: SourceFile, media: list[SourceFile]
) -> tuple[splits.Division, dict[SourceFile, SourceFile]]:
    """Divides the rows of one table by the splits of the files that it lists.

    Each split reads a copy of the table, for its own rows. Gives those copies, and for each listed
    file the copy that it belongs to.
    """
    division = splits.by_words(listing, media, allowed=not classes.are_classes(media))
    if len(division.files) < len(media):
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


def _start(table: SourceFile, name: str) -> bytes:
    """The start of a table as text in lower case. Of Parquet, only its columns of file names."""
    if name == "parquet":
        columns = list(filter(FILE_COLUMN.fullmatch, metadata.of(table).schema.names))
        with file_errors(table), table.open() as source, pq.ParquetFile(source) as parquet:
            rows = next(parquet.iter_batches(_HEAD_ROWS, columns=columns), None)
        return str(rows.to_pydict() if rows else "").encode().lower()
    return table.head(2**20).replace(b"\0", b"").lower()
