"""Folders of media, in which each folder is a class, perhaps within a folder for a split."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from posixpath import basename, commonpath, dirname, normpath

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import masked, one_format, pairs, splits, unserved
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Splits, folder_of
from batchwire_service.readers import formats
from batchwire_service.readers.media import Images, MediaFiles
from batchwire_service.storage import sources, urls
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.names import is_ignored

Labels = dict[SourceFile, str | None]

_MAX_SIBLINGS = 16


def find(listing: Listing) -> DatasetFiles | None:
    if not formats.MEDIA_COLUMNS.keys() & {listing.settings.format, *listing.by_format}:
        return None
    choice = one_format.choose(listing)
    if not issubclass(choice.reader, MediaFiles):
        return None
    if choice.reader is Images and listing.settings.image and listing.settings.image.masks:
        return _with_masks(listing, choice.files)
    division = splits.by_words(listing, choice.files, allowed=not are_classes(choice.files))
    labels = _labels(division.splits)
    by_split = {split: set(filter(None, own.values())) for split, own in labels.items()}
    classes = set[str]().union(*by_split.values())
    left_out = unserved.account(listing, choice.format, division.files, classes=classes)
    if not listing.format:
        _refuse_pairs(listing, choice.format, division.splits)
    if _numbers_its_classes(listing) and not listing.format:
        _refuse_other_classes(listing, by_split)
    missing, warnings = set[str](), list[str]()
    if listing.kind == "folder" and classes and "" in labels:
        missing, warnings = _classes_of_siblings(listing, classes)
    vocabulary = sorted(classes | missing) if missing else None
    return DatasetFiles(
        f"{choice.format} in class folders" if classes else choice.format,
        partial(choice.reader, is_labelled=bool(classes), classes=vocabulary),
        division.splits,
        left_out,
        [*division.warnings, *warnings],
        facts=vocabulary,
        facts_of={file: label for own in labels.values() for file, label in own.items()}.get,
        has_labels=True,
        is_portable=True,
    )


def _with_masks(listing: Listing, files: Sequence[SourceFile]) -> DatasetFiles:
    """The layout of images with masks. Folders are classes only if they hold both kinds."""
    masks = masked.masks_of(files, listing.settings.path)
    paired = {image: mask for image, mask in masks.items() if mask}
    division = splits.by_words(listing, list(masks), allowed=not are_classes(list(masks)))
    served = {name: own for name, own in division.splits.items() if any(map(paired.get, own))}
    unmasked = sorted(division.splits.keys() - served.keys())
    labels: Labels = {}
    if all(folder_of(image) == folder_of(mask) for image, mask in paired.items()):
        labels = {file: label for own in _labels(served).values() for file, label in own.items()}
    classes = set(filter(None, labels.values()))
    rows = [*division.files, *paired.values()]
    return DatasetFiles(
        "images with masks",
        partial(Images, is_labelled=bool(classes), masks=paired),
        served,
        unserved.account(listing, "images", rows, classes=classes),
        [*division.warnings, *(f"its split {n} has no masks, and is left out." for n in unmasked)],
        attachments=list(paired.values()),
        facts=bool(classes),
        facts_of=labels.get,
        has_labels=True,
    )


def are_classes(files: Sequence[SourceFile]) -> bool:
    """Whether the files' folders are classes and not splits, as `car/` and `train/` are."""
    folders = {folder_of(file) for file in files} - {""}
    named = {folder for folder in folders if splits.named_by(folder.replace("/", "-"))}
    if not named:
        return not all(splits.named_by(formats.stem(file)) for file in files)
    return named != folders and not any("/" in folder for folder in named)


def _labels(divided: Splits) -> dict[str, Labels]:
    """Each file's label: its folder's path, less what all splits share and its split's name."""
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


def _refuse_pairs(listing: Listing, name: str, divided: Splits) -> None:
    for pair in filter(None, map(pairs.find, divided.values())):
        first, second = (file.relative for file in pair)
        column = formats.MEDIA_COLUMNS[name]
        setting = 'If they are images and masks, set image = { masks = ["mask"] }. '
        raise DataError(
            f"{listing.settings.path} holds {name} that come in pairs, such as {first} and "
            f"{second}, but each file would be a row of its own. {setting * (name == 'images')}"
            "To keep any pairs together, list them in a metadata.csv, with their paths in columns "
            f"such as `{column}_file_name` and `mask_file_name`. If each is a row, set "
            f'format = "{name}".'
        )


def _numbers_its_classes(listing: Listing) -> bool:
    """Whether a label is served, and its codes come from the folders and not from `encode`."""
    settings = listing.settings
    names = {"label", settings.rename.get("label", "label")}
    is_served = settings.columns is None or not names.isdisjoint(settings.columns)
    return is_served and not any(map(settings.encode.get, names))


def _refuse_other_classes(listing: Listing, by_split: Mapping[str, set[str]]) -> None:
    """Raises if a split has a class for which the training split has no folder."""
    training = next((split for split in by_split if splits.meaning(split) == "train"), None)
    if training is None:
        return
    folders = set(_folders(listing.others))
    folders -= {*map(dirname, folders), *map(folder_of, listing.candidates)}
    empty = list(filter(_is_of_training, folders))
    for split, classes in by_split.items():
        for name in sorted(classes - by_split[training]):
            if not any(path.endswith(f"/{name}") for path in empty):
                raise _other_class(listing, name, split, training)


def _is_of_training(folder: str) -> bool:
    return splits.meaning(splits.named_by(splits.first_named(folder)) or "") == "train"


def _other_class(listing: Listing, name: str, split: str, training: str) -> DataError:
    return DataError(
        f"{listing.settings.path} has the class {name!r} in {split}, but not in {training}, so its "
        "label would mean nothing to a model. If that folder is no class, move its files up out of "
        "it. If it is one, list every class with encode = { label = [...] }, or set `format` to "
        "number all that are found. To serve no labels, leave `label` out of `columns`."
    )


def _classes_of_siblings(listing: Listing, classes: set[str]) -> tuple[set[str], list[str]]:
    """The classes that have no files here but must be numbered, and any warning.

    `train/` and `val/` may be served apart, and must then number their classes alike. So a held-out
    split takes the classes of `train/`, and an empty folder is a class if a sibling fills it.
    """
    location, stopping = listing.settings.location, listing.stopping
    path = sources.absolute(location.path).rstrip("/")
    path = path if urls.scheme(path) else normpath(path)
    is_bucket = urls.scheme(path) and path.count("/") < 3
    if is_bucket or any("/" in name for name in classes) or not _numbers_its_classes(listing):
        return set(), []

    def inside(*names: str) -> list[str]:
        return sources.children(location._replace(path="/".join([dirname(path), *names])), stopping)

    def filled(wanted: Collection[str]) -> set[str]:
        return {name for name in wanted if any(inside(sibling, name) for sibling in siblings)}

    names = [name for name in _folders(inside()) if name != basename(path)]
    names.sort(key=lambda name: not splits.named_by(name))
    siblings = {name: set(_folders(inside(name))) for name in names[:_MAX_SIBLINGS]}
    siblings = {name: theirs for name, theirs in siblings.items() if theirs & classes}
    if training := _training_sibling(basename(path), siblings):
        for name in [] if listing.format else sorted(classes - siblings[training]):
            raise _other_class(listing, name, basename(path), f"its sibling folder {training}")
        return filled(siblings[training] - classes), []
    own = {name for name in _folders(listing.others) if "/" not in name and not is_ignored(name)}
    missing = filled(own - {file.relative.partition("/")[0] for file in listing.files})
    return missing, [
        f"its classes differ from those of its sibling folder {name}, in {min(theirs ^ own)!r}, so "
        "one label may mean two things. Add each missing class as an empty folder, or give both "
        "one vocabulary with encode = { label = [...] }."
        for name, theirs in siblings.items()
        if theirs != own and 2 * len(theirs & classes) >= len(classes)
    ][:1]


def _training_sibling(name: str, siblings: Collection[str]) -> str | None:
    """The folder that trains for the held-out split `name`: `pets_train` for `pets_val`."""
    if not splits.named_by(name) or _is_of_training(name):
        return None
    alike = (s for s in siblings if splits.without_words(s) == splits.without_words(name))
    return next(filter(_is_of_training, alike), None)


def _folders(paths: Collection[str]) -> list[str]:
    return [path[:-1] for path in paths if path.endswith("/")]
