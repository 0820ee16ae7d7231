"""Finding each image's mask among loose files, by a word in its folder or name, or its suffix."""

import re
from collections.abc import Callable, Sequence
from posixpath import commonpath

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import names, pairs, splits
from batchwire_service.ingest.layouts.base import folder_of
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

_MASK = re.compile(rf"{pairs.TARGET.pattern}|\b(mask|label|target)\b")
_ROLE = re.compile(rf"{_MASK.pattern}|{pairs.INPUT.pattern}")
_TOKEN = re.compile(r"\d+|[A-Z]?[^\W\dA-Z_]+|[A-Z]+")
_REMEDY = (
    "Give each mask its image's name, as in `images/1.jpg` and `masks/1.png`, or `1.png` and "
    "`1_mask.png`. Or list them in a metadata.csv, in columns `file_name` and `mask_file_name`."
)


def masks_of(files: Sequence[SourceFile], path: str) -> dict[SourceFile, SourceFile | None]:
    """Each image among `files` with its mask, if it has one. Raises unless that is beyond doubt."""
    shared = len(commonpath(set(map(folder_of, files))))
    rules: list[Callable[[SourceFile], bool]] = [
        lambda file: _says(_MASK, folder_of(file)[shared:]),
        lambda file: _says(_MASK, formats.stem(file)),
        lambda file: formats.suffix(file) == ".png",
    ]
    for rule in rules:
        if 0 < len(masks := set(filter(rule, files))) < len(files):
            break
    else:
        raise DataError(f"`image.masks` is set, but no file in {path} is named as one. {_REMEDY}")
    by_key = _by_key([file for file in files if file in masks], path)
    images = _by_key([file for file in files if file not in masks], path)
    for key in sorted(by_key.keys() - images.keys()):
        raise DataError(f"{path} has no image for the mask {by_key[key].relative}. {_REMEDY}")
    return {image: by_key.get(key) for key, image in images.items()}


def _by_key(files: Sequence[SourceFile], path: str) -> dict[str, SourceFile]:
    """The files by what an image's path shares with its mask's: all but the words for a role."""
    folders = {folder: _folder_key(folder) for folder in set(map(folder_of, files))}
    found: dict[str, SourceFile] = {}
    for file in files:
        tokens = map(str.lower, _TOKEN.findall(formats.stem(file)))
        key = " ".join([folders[folder_of(file)], *(t for t in tokens if not _ROLE.fullmatch(t))])
        if (other := found.setdefault(key, file)) is not file:
            raise DataError(
                f"{path} has both {other.relative} and {file.relative}, so images and masks "
                f"cannot be paired by name. {_REMEDY}"
            )
    return found


def _folder_key(folder: str) -> str:
    """A folder's path, in which a name such as `train_masks` is cut down to its split."""
    kept = (splits.named_by(name) if _says(_ROLE, name) else name for name in folder.split("/"))
    return "".join(f"{name}/" for name in kept if name)


def _says(words: re.Pattern[str], name: str) -> bool:
    return bool(words.search(" ".join(names.words(name))))
