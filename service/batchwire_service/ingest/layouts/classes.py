"""Image and audio folders, in which each folder is a class, perhaps within a folder for a split."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from posixpath import basename, commonpath, dirname, normpath

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import one_format, sidecars, splits
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Splits, folder_of
from batchwire_service.readers import formats
from batchwire_service.readers.media import MediaFiles
from batchwire_service.storage import sources, urls
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.names import is_ignored

Labels = dict[SourceFile, str | None]

_MAX_SIBLINGS = 16
_MAX_LISTS = 32
_CHECKSUMS = re.compile("md5|sha[0-9]|checksum", re.IGNORECASE)


def find(listing: Listing) -> DatasetFiles | None:
    if not {"images", "audio"} & {listing.settings.format, *listing.by_format}:
        return None
    choice = one_format.choose(listing)
    if not issubclass(choice.reader, MediaFiles):
        return None
    division = splits.by_words(listing, choice.files, allowed=not are_classes(choice.files))
    labels = _labels(division.splits)
    by_split = {split: set(filter(None, own.values())) for split, own in labels.items()}
    classes = set[str]().union(*by_split.values())
    # `train2017`, `val2017` and `unlabeled2017` are no true classes.
    named = sum(bool(splits.named_by(name)) for name in classes)
    is_unlabelled = len(classes) < 2 or 2 * named > len(classes)
    if not listing.settings.format and (is_unlabelled or choice.format == "audio"):
        _refuse_annotated(listing, choice)
    warnings, empty = [*division.warnings, *_unlike_splits(by_split)], set[str]()
    if "" in labels and not division.warnings:
        warnings += _splits_in_lists(choice)
    if listing.kind == "folder" and classes and "" in labels:
        empty, differing = _beside_siblings(listing, classes)
        warnings += differing
    vocabulary = sorted(classes | empty) if empty else None
    return DatasetFiles(
        f"{choice.format} in class folders" if classes else choice.format,
        partial(choice.reader, labels=list(labels.values()), classes=vocabulary),
        division.splits,
        [*division.left_out, *choice.left_out],
        warnings,
        facts=vocabulary,
    )


def are_classes(files: Sequence[SourceFile]) -> bool:
    """`car/`, `test_tube/` and `train/` are, and so is any folder with one split's name in it."""
    folders = {folder_of(file) for file in files} - {""}
    named = {folder for folder in folders if splits.named_by(folder.replace("/", "-"))}
    if not named:
        return not all(splits.named_by(formats.stem(file)) for file in files)
    return named != folders and not any("/" in folder for folder in named)


def _labels(divided: Splits) -> dict[str, Labels]:
    """A file's folders, less those that all splits share and that which names its own."""
    if "" in divided:
        return {"": {file: folder_of(file) or None for file in divided[""]}}
    folders = {split: set(map(folder_of, files)) for split, files in divided.items()}
    shared = len(commonpath(set[str]().union(*folders.values())))
    labels = {}
    for split, files in divided.items():
        paths = {folder: folder[shared:].strip("/").split("/") for folder in folders[split]}
        for folder, path in paths.items():
            if named := splits.first_named(folder[shared:]):
                path.remove(named)
        # An archive that was unpacked into a folder of its own name gives `train/train/`.
        firsts = {path[0] if path else "" for path in paths.values()}
        twice = len(firsts) == 1 and splits.named_by(min(firsts)) in splits.synonyms(split)
        names = {folder: "/".join(path[twice:]) or None for folder, path in paths.items()}
        labels[split] = {file: names[folder_of(file)] for file in files}
    if any(any(own.values()) for own in labels.values()):
        return labels
    # The class may be in the name of the split's folder, as with `train_cats` and `train_dogs`.
    rests = {f: splits.without_words(basename(f)) for own in folders.values() for f in own}
    if len({rests[folder] for folder in folders.get("train", ())} - {""}) < 2:
        return labels
    return {s: {f: rests[folder_of(f)] or None for f in files} for s, files in divided.items()}


def _refuse_annotated(listing: Listing, choice: one_format.Choice) -> None:
    """Files with no classes, beside a list of them, have their labels in that list."""
    texts = [
        file
        for file in listing.files
        if formats.BY_SUFFIX.get(formats.suffix(file)) in sidecars.TEXT_FORMATS
        and (file in choice.left_out[:_MAX_LISTS] or "annotation" in file.relative)
        and not _CHECKSUMS.search(file.relative)
    ]
    if not texts:
        return
    names = sidecars.Names(choice.files)
    for file in texts[:_MAX_LISTS]:
        is_coco = formats.suffix(file) == ".json" and b'"image_id"' in file.head(2**16)
        if is_coco or (names.are_in(file) and _says_more(file)):
            is_coco |= b'"images"' in file.head(2**16)
            raise DataError(
                f"{listing.settings.path} holds {choice.format} beside "
                f"{'COCO annotations' if is_coco else 'a list of them'}, {file.relative}, which "
                f"batchwire does not read. {sidecars.JOIN} To serve the files alone, set "
                f'format = "{choice.format}".'
            )


def _says_more(table: SourceFile) -> bool:
    """Bare names, one to a line, label nothing, unless they are those of a split."""
    is_bare = formats.suffix(table) == ".txt" and not re.search(rb"[ \t,;|]", table.head(2**16))
    return not is_bare or bool(splits.named_by(formats.stem(table)))


def _splits_in_lists(choice: one_format.Choice) -> list[str]:
    """Some datasets keep all files together, and name those for testing in a `test.txt`."""
    lists = [
        file
        for file in choice.left_out
        if formats.BY_SUFFIX.get(formats.suffix(file)) in sidecars.TEXT_FORMATS
        and splits.meaning(splits.named_by(formats.stem(file)) or "train") != "train"
    ]
    names = sidecars.Names(choice.files if lists else [])
    return [
        f"{file.relative} seems to list a split, but all files are served as one dataset. "
        "If they should not be, give each split a folder of its own."
        for file in lists[:_MAX_LISTS]
        if names.are_in(file)
    ][:1]


def _unlike_splits(classes: Mapping[str, set[str]]) -> list[str]:
    most = max(classes, key=lambda split: len(classes[split]))
    return [
        f"split {split!r} shares no class with {most!r}, so its labels may mean nothing. "
        "Check that its files lie in a folder for each class."
        for split, own in classes.items()
        if classes[most] and not own & classes[most]
    ]


def _beside_siblings(listing: Listing, classes: set[str]) -> tuple[set[str], list[str]]:
    """The empty folders that are classes, and a warning if a sibling's classes differ.

    `train/` and `val/` may be served apart, and must then number their classes alike.
    """
    location, settings = listing.settings.location, listing.settings
    path = sources.absolute(location.path).rstrip("/")
    path = path if urls.scheme(path) else normpath(path)
    if any("/" in name for name in classes) or (urls.scheme(path) and path.count("/") < 3):
        return set(), []

    def subfolders(folder: str) -> list[str]:
        return sources.subfolders(location._replace(path=folder), listing.stopping)

    filled = {file.relative.partition("/")[0] for file in listing.files}
    empty = {other[:-1] for other in listing.others if other.find("/") == len(other) - 1}
    empty = {name for name in empty - filled if not is_ignored(name)}
    names = [name for name in subfolders(dirname(path)) if name != basename(path)]
    names.sort(key=lambda name: not splits.named_by(name))
    siblings = {name: set(subfolders(f"{dirname(path)}/{name}")) for name in names[:_MAX_SIBLINGS]}
    siblings = {
        name: own for name, own in siblings.items() if 2 * len(own & classes) >= len(classes)
    }
    if not splits.named_by(basename(path)):
        empty &= set[str]().union(*siblings.values())
    mine, label = classes | empty, settings.rename.get("label", "label")
    if settings.encode.get(label) or settings.encode.get("label"):
        return empty, []
    return empty, [
        f"its classes differ from those of its sibling folder {name}, in {min(own ^ mine)!r}, so "
        "one label may mean two things. Serve the folder above as splits, add each missing class "
        "as an empty folder, or give both one vocabulary with encode = { label = [...] }."
        for name, own in siblings.items()
        if own != mine
    ][:1]
