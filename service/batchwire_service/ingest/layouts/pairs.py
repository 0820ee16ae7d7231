"""Finding images or clips that belong together, as an image and its mask do."""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence

from batchwire_service.ingest.layouts import names
from batchwire_service.ingest.layouts.base import folder_of
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

Pair = tuple[SourceFile, SourceFile]
# Each file with its folder and its stem.
_Named = Sequence[tuple[SourceFile, str, str]]

# Words for what a model is given, and for what it is to make. The last may also name a class.
INPUT = re.compile(r"\b(images?|imgs?|rgb|inputs?|source|noisy|l[rq]|low|blur(red|ry)?)\b")
TARGET = re.compile(
    r"\b(masks|labels|targets|ann|\w*annot\w*|gt|ground ?truth|seg(mentation)?s?|semantic|trimaps?"
    r"|depths?|manual|mattes?|conditioning)\b"
)
_TARGET_OR_CLASS = re.compile(r"\b(mask|label|target|clean|h[rq]|high|sharp)\b")
_NUMBER = re.compile("[0-9]+")
_ENDING = re.compile("(?<=[0-9])[^0-9]*$")


def find(files: Sequence[SourceFile]) -> Pair | None:
    """Two files that make a pair, if pairs occur throughout."""
    named = [(file, sys.intern(folder_of(file)), formats.stem(file)) for file in files]
    return _by_folders(named) or _by_words(named) or _by_endings(named)


def _by_folders(named: _Named) -> Pair | None:
    """Finds targets that have folders of their own, as in `images/1.png` and `masks/1.png`."""
    words = {folder: _spaced(folder) for folder in {folder for _, folder, _ in named}}
    for kind in (TARGET, _TARGET_OR_CLASS):
        targets = {folder for folder in words if kind.search(words[folder])}
        inputs = {folder for folder in words.keys() - targets if INPUT.search(words[folder])}
        others = inputs or (words.keys() - targets if kind is TARGET else set())
        if not targets or not others:
            continue
        given, wanted = (
            {_id(stem): file for file, folder, stem in named if folder in folders}
            for folders in (others, targets)
        )
        if inputs and kind is TARGET:
            # Nobody has classes called `images` and `masks`, whatever the files are called.
            return _match(given, wanted) or (given[min(given)], wanted[min(wanted)])
        if pair := _match(given, wanted):
            return pair
    return None


def _by_words(named: _Named) -> Pair | None:
    """Finds targets that lie among their inputs, as in `1.png` and `1_mask.png`."""
    # Names mostly differ only in numbers, so there are few to look into.
    patterns = [sys.intern(_NUMBER.sub(" ", stem)) for _, _, stem in named]
    spaced = {pattern: _spaced(pattern) for pattern in set(patterns)}
    targets = {p for p in spaced if TARGET.search(spaced[p]) or _TARGET_OR_CLASS.search(spaced[p])}
    if not targets:
        return None
    given, wanted = dict[str, SourceFile](), dict[str, SourceFile]()
    for (file, folder, stem), pattern in zip(named, patterns, strict=True):
        (wanted if pattern in targets else given)[f"{folder}/{_id(stem)}"] = file
    return _match(given, wanted)


def _by_endings(named: _Named) -> Pair | None:
    """Finds files that differ only after their last number, as `1.jpg` and `1.png` do."""
    by_ending = defaultdict[str, dict[str, SourceFile]](dict)
    for file, folder, stem in named:
        row = f"{folder}/{_ENDING.sub('', stem)}".lstrip("/")
        by_ending[file.relative[len(row) :]][row] = file
    first, second, *_ = *sorted(by_ending.values(), key=len, reverse=True), {}
    shared = first.keys() & second.keys()
    if len(shared) > max(1, len(named) / 4):
        return first[min(shared)], second[min(shared)]
    return None


def _match(given: dict[str, SourceFile], wanted: dict[str, SourceFile]) -> Pair | None:
    """An input and its target, if most targets have one. Only some inputs may have a target."""
    shared = given.keys() & wanted.keys()
    if len(shared) > max(len(wanted) / 2, len(given) / 10):
        return given[min(shared)], wanted[min(shared)]
    return None


def _id(stem: str) -> str:
    """What a file's name shares with its partner's: its first number, or else its first word."""
    number = _NUMBER.search(stem)
    return number[0] if number else "".join(names.words(stem)[:1])


def _spaced(name: str) -> str:
    return " ".join(names.words(name))
