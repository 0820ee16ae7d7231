"""Token files: raw, with a header, with an index beside each, or as shards from `np.save`."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import filterfalse
from posixpath import basename, dirname, join

from batchwire_service.core.errors import DataError, UnreachableError
from batchwire_service.ingest.layouts import notes, one_format, splits, unread, unserved
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing
from batchwire_service.readers import formats, token_headers
from batchwire_service.readers.token_indexes import Datatrove, Megatron
from batchwire_service.readers.tokens import COLUMN, Documents, Tokens
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

# The suffix of a token file, and that of its index.
_INDEXES = {".bin": ".idx", ".ds": ".ds.index"}
# What tokenizing, and Megatron's training, leave beside tokens, other than notes.
_BYPRODUCT = re.compile(
    r"dict(\..+)?\.txt|added_tokens\.json|(.*[-._])?(meta|metadata|info)\.(json|pkl)"
    r"|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy"
)


def find(listing: Listing) -> DatasetFiles | None:
    settings = listing.settings
    if settings.header is False or settings.format not in (None, "tokens", "npy"):
        return None
    files = _token_files(listing)
    if not files:
        return None
    if not listing.format:
        unread.refuse_known(listing)
    indexes = _indexes(listing, files)
    division = splits.divide(listing, files)
    kinds = {file: Datatrove if formats.suffix(file) == ".ds" else Megatron for file in indexes}
    # datatrove's index names no type, so a `dtype` beside it asks for raw tokens.
    is_flat = settings.row_length or (settings.dtype and Megatron not in kinds.values())
    reader, warnings = (Tokens if is_flat or not indexes else Documents), division.warnings
    if reader is Documents:
        _refuse_unindexed(files, indexes)
    if reader is Documents and settings.dtype and not settings.pack:
        warnings = [
            *warnings,
            "its index makes each row a document, and `dtype` is not needed. Leave that out, or "
            "for one token a row set header = false.",
        ]
    # datatrove notes the type of each file's tokens beside it.
    typed = {f"{file.relative}.metadata" for file in indexes}
    served = [*division.files, *indexes.values()]
    served += [file for file in listing.files if file.relative in typed]
    left_out = unserved.account(
        listing, "tokens", served, known=filter(_is_byproduct, listing.candidates)
    )
    openers = {file: cache(partial(kinds[file], index, file)) for file, index in indexes.items()}
    return DatasetFiles(
        "tokens with an index" if indexes else "tokens",
        partial(reader, indexes=openers),
        division.splits,
        left_out,
        warnings,
        attachments=list(indexes.values()),
        facts=reader.__name__,
        facts_of=lambda file: file in indexes and [indexes[file].size, indexes[file].times],
    )


def _token_files(listing: Listing) -> list[SourceFile]:
    """The files to read as tokens. There are none if the listing holds something else."""
    settings, found = listing.settings, listing.by_format
    tokens, arrays = found.get("tokens", []), found.get("npy", [])
    if settings.format == "npy":
        return arrays if _are_packed(listing, arrays) else []
    if named := _named_by_indexes(listing):
        return named
    if listing.format:
        spare = set(notes.among(tokens)) if listing.kind == "folder" else set()
        return [f for f in tokens if f not in spare] or arrays or one_format.choose(listing).files
    aside = None, "tokens", "videos"
    others = [file for name, own in found.items() if name not in aside for file in own]
    tokens = list(filterfalse(notes.is_note, tokens))
    if tokens and all(_is_byproduct(file) or notes.is_note(file) for file in others):
        is_sure = not others or token_headers.is_known(tokens[0].head(token_headers.HEAD_BYTES))
        if is_sure or _indexes(listing, tokens):
            return tokens
    is_packed = _are_packed(listing, arrays) and one_format.choose(listing).files == arrays
    return arrays if is_packed else []


def _are_packed(listing: Listing, arrays: Sequence[SourceFile]) -> bool:
    """Whether `.npy` files are shards of tokens for `pack`, and none is the column it names."""
    settings = listing.settings
    if not settings.pack or settings.tokenize:
        return False
    names = {formats.stem(file) for file in arrays}
    columns = {settings.rename.get(name, name) for name in names}
    return (
        settings.pack.column == settings.rename.get(COLUMN, COLUMN)
        and settings.pack.column not in columns
        and len({re.sub(r"[-._ 0-9]", "", splits.WORD.sub("", name)) for name in names}) == 1
    )


def _is_byproduct(file: SourceFile) -> bool:
    return bool(_BYPRODUCT.fullmatch(basename(file.relative)))


def _indexes(listing: Listing, files: Sequence[SourceFile]) -> dict[SourceFile, SourceFile]:
    """The index of each file that has one."""
    indexes: dict[SourceFile, SourceFile] = {}
    for suffix, theirs in _INDEXES.items():
        own = [file for file in files if formats.suffix(file) == suffix]
        names = {join(dirname(file.relative), formats.stem(file) + theirs): file for file in own}
        found = _beside(listing, list(names), theirs)
        if theirs == ".idx":
            marks = sources.each(Megatron.is_one, found)
            found = [index for index, is_one in zip(found, marks, strict=True) if is_one]
        indexes |= {names[index.relative]: index for index in found}
    return indexes


def _named_by_indexes(listing: Listing) -> list[SourceFile]:
    """The token files of a path that names nothing but indexes."""
    indexes = listing.candidates
    for suffix, theirs in _INDEXES.items():
        if not indexes or not all(file.relative.endswith(theirs) for file in indexes):
            continue
        if theirs == ".idx" and not Megatron.is_one(indexes[0]):
            continue
        names = [file.relative.removesuffix(theirs) + suffix for file in indexes]
        found = _beside(listing, names, suffix)
        if missing := set(names) - {file.relative for file in found}:
            raise DataError(
                f"{listing.settings.path} has the index of {min(missing)}, but that file of tokens "
                "is missing or cannot be read. Put it beside its index."
            )
        return found
    return []


def _beside(listing: Listing, names: Sequence[str], suffix: str) -> list[SourceFile]:
    """The files of these names that exist, even if a file's path or a glob leaves them out."""
    known = {file.relative: file for file in listing.files}
    if listing.kind != "folder" and not known.keys() >= set(names):
        location = listing.settings.location
        last = names[0] if listing.kind == "file" else f"*{suffix}"
        path = join(dirname(sources.absolute(location.path).rstrip("/")), last)
        location = location._replace(path=path, version=listing.version)
        try:
            found = sources.find(location, listing.stopping).files
        except UnreachableError:
            raise
        except DataError:
            # A store may also refuse to say whether a key exists.
            found = []
        known = {file.relative: file for file in found} | known
    return [known[name] for name in names if name in known]


def _refuse_unindexed(
    files: Sequence[SourceFile], indexes: Mapping[SourceFile, SourceFile]
) -> None:
    for file in files:
        if file not in indexes:
            raise DataError(
                f"{file} has no index, though {next(iter(indexes)).relative} has one. Add its "
                "index, or leave it out with a glob. To read all as raw tokens, set "
                "header = false and `dtype`."
            )
