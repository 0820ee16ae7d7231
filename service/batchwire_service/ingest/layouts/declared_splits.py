"""Dividing files into the splits that something other than their names declares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from posixpath import basename, dirname

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import one_format, splits
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Recognise, Splits
from batchwire_service.readers import formats
from batchwire_service.readers.base import Reader
from batchwire_service.readers.media import MediaFiles
from batchwire_service.storage.base import SourceFile

_TABLES = ("parquet", "arrow", "csv", "tsv", "json", "jsonl", "text", "webdataset")


def table_format(listing: Listing, file: SourceFile) -> str | None:
    """A file's format, if the file is a run of rows that needs no other file."""
    name = listing.settings.format or formats.BY_SUFFIX.get(formats.suffix(file))
    return name if name in _TABLES else None


def apply(listing: Listing, declared: Splits, recognise: Recognise) -> DatasetFiles:
    """Recognises the `declared` files as a glob's are, and then shares them out among splits."""
    named = {file for own in declared.values() for file in own}
    listing = replace(listing, files=[file for file in listing.files if file in named], kind="glob")
    found = recognise(listing)
    served = {str(file): file for file in found.files}
    divided = {
        split: [served[str(file)] for file in own if str(file) in served]
        for split, own in declared.items()
    }
    is_shared = sum(map(len, divided.values())) > len(served)
    if found.attachments:
        # A table that lists the files of several splits would give each the rows of all.
        is_media, is_divisible = False, not is_shared and all(divided.values())
    else:
        choice = one_format.choose(listing)
        is_media = issubclass(choice.reader, MediaFiles)
        is_divisible = is_media or choice.format in _TABLES
    if len(divided) > 1 and not is_divisible:
        found = recognise(replace(listing, kind="folder"))
        warning = "its declared splits do not fit this layout, so its files' names tell the splits."
        return replace(found, warnings=[warning, *found.warnings])
    for split in (split for split, own in divided.items() if not own):
        raise DataError(
            f"{listing.settings.path} holds {found.layout} files, but its split {split!r} has "
            f"only others, such as {declared[split][0].relative}. Name each split's with a glob."
        )
    if is_shared:
        # Files that are equal would be read for each other's splits too.
        divided = {
            split: [replace(file, times=(*file.times, index)) for file in own]
            for index, (split, own) in enumerate(divided.items())
        }
    undivided = splits.by_words(listing, found.files).warnings
    warnings = [warning for warning in found.warnings if warning not in undivided]
    found = replace(found, splits=divided, warnings=warnings)
    if not is_media:
        return found
    labels = _labels(divided)
    reader: Callable[..., Reader] = found.reader
    reader = partial(reader, is_labelled=any(labels.values()))
    return replace(
        found, reader=reader, facts=[found.facts, any(labels.values())], facts_of=labels.get
    )


def _labels(divided: Splits) -> dict[SourceFile, str | None]:
    """Labels each file by its own folder if some split has several, as `datasets` does."""
    labelled = any(len({dirname(f.relative) for f in own}) > 1 for own in divided.values())
    files = (file for own in divided.values() for file in own)
    return {file: (labelled and basename(dirname(file.relative))) or None for file in files}
