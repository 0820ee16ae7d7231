"""Finding splits in the names of files and folders, by the words that `datasets` looks for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from posixpath import commonpath

from batchwire_service.ingest.layouts.base import Listing, Splits, folder_of
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

_SYNONYMS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_MEANINGS = {word: split for split, words in _SYNONYMS.items() for word in words}
_WORDS = "|".join(_MEANINGS)
# A word counts if only these, or nothing, stand on both sides of it.
WORD = re.compile(rf"(?<![^-._ 0-9])({_WORDS})(?![^-._ 0-9])", re.IGNORECASE)
_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}.*")
_NUMBERED = re.compile(rf"({_WORDS})(?:[-_.]?\d+)*")


@dataclass(frozen=True)
class Division:
    """The files of each split, and warnings for the operator. Some files may be in no split."""

    splits: Splits
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[SourceFile]:
        return [file for files in self.splits.values() for file in files]


def meaning(word: str) -> str:
    """The usual name of a split: `validation` for `val` or `dev`. Other words mean themselves."""
    return _MEANINGS.get(word, word)


def synonyms(word: str) -> Sequence[str]:
    return _SYNONYMS.get(meaning(word), ())


def named_by(name: str) -> str | None:
    """The split that one file's or folder's name speaks of. `train_val` is one of its own."""
    words = {meaning(word): word for word in map(str.lower, WORD.findall(name))}
    return "_".join(words.values()) or None


def first_named(folders: str) -> str:
    """The first folder of a path that names a split, or "". A Hive partition is a column."""
    return next((name for name in folders.split("/") if "=" not in name and named_by(name)), "")


def without_words(name: str) -> str:
    """A name without its splits and numbers: `masks` for `train_masks`, "" for `train2017`."""
    return "_".join(filter(None, re.split("[-._ 0-9]+", WORD.sub("", name))))


def divide(listing: Listing, files: Sequence[SourceFile], *, even_one: bool = False) -> Division:
    """Divides a folder's files into splits, as the Hub names them or else by their words.

    `even_one` keeps the name of a lone split, as in `data/train-00000-of-00001.parquet`.
    """
    if listing.kind == "folder" and (splits := _hub_style(files, even_one)):
        return Division(splits)
    return by_words(listing, files)


def by_words(listing: Listing, files: Sequence[SourceFile], *, allowed: bool = True) -> Division:
    """Divides files by a split's word in a folder's name, or else in the file's.

    Unless it is `allowed`, and the path is a folder, they stay one dataset.
    """
    folders = {folder_of(file) for file in files}
    shared = len(commonpath(folders)) if folders else 0
    by_folder = {folder: named_by(first_named(folder[shared:])) for folder in folders}
    splits: Splits = {}
    spellings: dict[str, set[str]] = {}
    rest = []
    for file in files:
        folder = folder_of(file)
        if word := by_folder[folder] or _in_name(file):
            splits.setdefault(meaning(word), []).append(file)
            spellings.setdefault(meaning(word), set()).add(word)
        else:
            rest.append(file)
    if allowed and listing.kind == "folder" and _are_meant(splits, rest, shared):
        names = {
            split: min(words) if len(words) == 1 else split for split, words in spellings.items()
        }
        return Division({names[split]: own for split, own in splits.items()})
    held_out = [own[0].relative for split, own in splits.items() if split != "train"]
    if not held_out or not (len(splits) > 1 or (rest and allowed)):
        return Division({"": list(files)})
    warning = (
        f"training and test files, such as {held_out[0]}, are served as one dataset. "
        "If they should not be, give each split a folder or a glob of its own."
    )
    return Division({"": list(files)}, warnings=[warning])


def _are_meant(splits: Splits, rest: Sequence[SourceFile], shared: int) -> bool:
    """Whether names truly mark splits. One may be chance, as may a few among many files."""
    if len(splits) < 2 or not rest:
        return len(splits) > 1
    # With no split for training, the other files are probably the data.
    if not any("train" in split for split in splits):
        return False
    tops = {
        meaning(re.split("[/.]", file.relative[shared:].lstrip("/"))[0].lower())
        for own in splits.values()
        for file in own
    }
    is_plain = "train" in tops and len(tops & _SYNONYMS.keys()) > 1
    return is_plain or len(rest) <= sum(map(len, splits.values()))


def _in_name(file: SourceFile) -> str | None:
    """The split in a file's own name. In a Hive partition, only a bare word counts."""
    # Most names have no such word, and this is quicker than finding their stems.
    if not WORD.search(file.relative.rpartition("/")[2]):
        return None
    stem = formats.stem(file)
    return named_by(stem) if "=" not in folder_of(file) or stem in _MEANINGS else None


def _hub_style(files: Sequence[SourceFile], even_one: bool) -> Splits | None:
    """The splits of files named as on the Hub, by `SPLIT` or `CONFIG/SPLIT`. None for others."""
    named = []
    for file in files:
        if not (pair := _config_and_split(file)):
            return None
        named.append(pair)
    # For Parquet and Arrow a name need only begin with the word, as `trainval` does.
    usual = any(re.match(_WORDS, split) if even_one else named_by(split) for _, split in named)
    in_data = all(
        config == "data" and split not in ("part", "data", "shard") for config, split in named
    )
    # One `train.parquet` alone is just a file.
    alone = len(set(named)) == 1 and not _SHARD.fullmatch(files[0].relative)
    if not (usual or in_data) or alone or not (even_one or len({split for _, split in named}) > 1):
        return None
    several = len({config for config, _ in named}) > 1
    splits: Splits = {}
    for file, (config, split) in zip(files, named, strict=True):
        splits.setdefault(f"{config}/{split}".lstrip("/") if several else split, []).append(file)
    return splits


def _config_and_split(file: SourceFile) -> tuple[str, str] | None:
    folders = file.relative.split("/")[:-1]
    for depth, folder in enumerate(folders):
        if folder in _MEANINGS:
            return "/".join(folders[:depth]), folder
    if any("=" in folder for folder in folders):
        return None
    match = _SHARD.fullmatch(stem := formats.stem(file)) or _NUMBERED.fullmatch(stem)
    return ("/".join(folders), match[1]) if match else None
