"""Checking a folder of text files, whose one column says nothing of how they belong together."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from posixpath import basename

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import names, splits
from batchwire_service.ingest.layouts.base import Listing, folder_of
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

_MAX_PARALLEL = 8
_MAX_COUNTED_BYTES = 64 * 2**20
_MAX_DOCUMENT_BYTES = 2**16


def check(listing: Listing, files: Sequence[SourceFile]) -> None:
    """Raises if serving the lines of one split's files in turn would lose their labels or pairs."""
    by_folder = defaultdict[str, list[SourceFile]](list)
    for file in files:
        by_folder[folder_of(file)].append(file)
    remedy = 'To serve all their lines as one column, set format = "text".'
    for own in by_folder.values():
        for first, second in combinations(own if len(own) <= _MAX_PARALLEL else (), 2):
            if _are_parallel(first, second):
                raise DataError(
                    f"{listing.settings.path} holds {first.relative} and {second.relative}, whose "
                    "lines seem to belong together. Join them into one table, as `paste` does, or "
                    f"serve one by its own path. {remedy}"
                )
    classes = [folder for folder, own in by_folder.items() if _is_class(folder, own)]
    if len({basename(folder) for folder in classes}) > 1:
        raise DataError(
            f"{listing.settings.path} holds text in folders that look like classes, such as "
            f"{classes[0]} and {classes[-1]}, but text gets no label from its folder. To give each "
            f"line one, rename the folders like label={basename(classes[0])}. {remedy}"
        )


def _are_parallel(first: SourceFile, second: SourceFile) -> bool:
    """Whether two files are named as two columns of one table are, and have as many lines."""
    ours, theirs = (names.words(formats.stem(file)) for file in (first, second))
    has_labels = names.is_of_labels(first) != names.is_of_labels(second)
    split, other = (splits.named_by(formats.stem(file)) for file in (first, second))
    is_of_split = split is not None and split == other
    is_translated = ours[:-1] == theirs[:-1] and {len(w) for w in ours[-1:] + theirs[-1:]} == {2}
    if ours == theirs or not (has_labels or is_of_split or is_translated):
        return False
    if any(f.size > _MAX_COUNTED_BYTES or formats.is_compressed(f) for f in (first, second)):
        return has_labels or is_translated
    return first.content().rstrip().count(b"\n") == second.content().rstrip().count(b"\n")


def _is_class(folder: str, files: Sequence[SourceFile]) -> bool:
    """Whether a folder has a word for its name, and holds several short, numbered documents."""
    name = basename(folder)
    if not re.fullmatch(r"[^\d=]{3,}", name) or splits.named_by(name) or len(files) < 2:
        return False
    return all(f.size <= _MAX_DOCUMENT_BYTES and formats.stem(f)[:1].isdigit() for f in files)
