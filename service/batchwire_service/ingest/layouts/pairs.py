"""Finding images or clips that belong together, as an image and its mask do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from batchwire_service.ingest.layouts.base import folder_of
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

# Words for the part that a file plays in its row: what a model is given, or is to make.
_INPUTS = "images?|imgs?|jpegimages|leftimg8bit|rgb|inputs?|noisy|l[rq]"
_TARGETS = (
    "masks?|labels?|annotations?|targets?|gt(fine|coarse)?|ground[-_ ]?truth|trimaps?|depths?"
    "|seg(mentations?|mentationclass)?|clean|h[rq]"
)
_ROLE = re.compile(f"(?<![a-z])({_INPUTS}|{_TARGETS})(?![a-z])")
_TARGET = re.compile(f"(?<![a-z])({_TARGETS})(?![a-z])")
# What follows the last number in a name.
_ENDING = re.compile("(?<=[0-9])[^0-9]+$")
_SEPARATORS = re.compile(r"[\W_]+")
_MAX_VARIANTS = 8


def find(files: Sequence[SourceFile]) -> tuple[SourceFile, SourceFile] | None:
    """Two files that make a pair, if pairs occur throughout."""
    variants = _by_variant(files)
    commonest = sorted(variants, key=lambda variant: -len(variants[variant]))[:_MAX_VARIANTS]
    for common, rare in combinations(commonest, 2):
        first, second = variants[common], variants[rare]
        shared = first.keys() & second.keys()
        if _TARGET.findall(common) != _TARGET.findall(rare):
            # Only some of the images may have masks.
            is_throughout = len(shared) > max(len(second) / 2, len(first) / 10)
        else:
            is_throughout = len(shared) > max(1, len(files) / 4)
        if is_throughout:
            return first[min(shared)], second[min(shared)]
    return None


def _by_variant(files: Sequence[SourceFile]) -> dict[str, dict[tuple[str, str], SourceFile]]:
    """The files of each variant, by the row that they belong to.

    A path's variant is its words for roles, what follows its last number, and its suffix. The rest
    of the path names the row. So `images/1.jpg` and `masks/1_a.png` are two variants of one row.
    """
    folders = set(map(folder_of, files))
    role_folders = _role_folders(folders)
    parted = {folder: _without_roles(folder, role_folders) for folder in folders}
    variants = defaultdict[str, dict[tuple[str, str], SourceFile]](dict)
    for file in files:
        folder, folder_roles = parted[folder_of(file)]
        stem = formats.stem(file).lower()
        rest = _ROLE.sub("", stem)
        row = _ENDING.sub("", rest)
        roles = " ".join(match[0] for match in _ROLE.finditer(stem))
        variant = f"{folder_roles} {roles} {rest[len(row) :]}{formats.suffix(file)}"
        variants[variant][folder, _SEPARATORS.sub(" ", row).strip()] = file
    return variants


def _role_folders(folders: Iterable[str]) -> dict[str, set[str]]:
    """The folders whose whole name is a role, by the path of their parent."""
    found = defaultdict[str, set[str]](set)
    for folder in folders:
        parts = folder.lower().split("/")
        for depth, name in enumerate(parts):
            if _ROLE.fullmatch(name):
                found["/".join(parts[:depth])].add(name)
    return found


def _without_roles(folder: str, role_folders: Mapping[str, set[str]]) -> tuple[str, str]:
    """A folder's path without its roles, and those roles.

    Beside `masks/`, any folder plays a role, as `scans/` does. But `no_mask/` is a class.
    """
    kept, roles, parts = list[str](), list[str](), folder.lower().split("/")
    for depth, name in enumerate(parts):
        siblings = role_folders.get("/".join(parts[:depth]), ())
        if name in siblings or (siblings and not any(role in name for role in siblings)):
            roles.append(name)
        else:
            roles += [match[0] for match in _ROLE.finditer(name)]
            kept += _SEPARATORS.split(_ROLE.sub("", name))
    return " ".join(filter(None, kept)), "/".join(roles)
