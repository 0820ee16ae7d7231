"""Files of one format, among whatever else lies in their folder. The layout of last resort."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from posixpath import basename, join, splitext
from typing import NamedTuple

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import huggingface, notes, splits, text, unread, unserved
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Splits, folder_of
from batchwire_service.readers import formats, numpy
from batchwire_service.readers.base import Reader
from batchwire_service.readers.columnar import Columnar
from batchwire_service.readers.formats import FORMATS
from batchwire_service.storage.base import SourceFile

# These often lie beside data as notes, labels or an index. Each yields to those after it.
_WEAK = ("tokens", "text", "json")
_FIGURES = re.compile("(assets|docs|figures|figs)/[^/]+$")
_MAX_FIGURES = 4
# `x1` and `x2` are the names of two variables.
_SHARD_NUMBER = re.compile(r"(?<!^[A-Za-z])[0-9]+")
_WORD_AND_SEPARATOR = re.compile(rf"[-._ ]?{splits.WORD.pattern}", re.IGNORECASE)


class Choice(NamedTuple):
    """The format that a listing is read in, and the files that are to be served."""

    format: str
    files: list[SourceFile]

    @property
    def reader(self) -> type[Reader]:
        return FORMATS[self.format][0]


def find(listing: Listing) -> DatasetFiles:
    name, files = choice = choose(listing)
    division = splits.divide(listing, files, even_one=choice.reader is Columnar)
    if name == "npy" and len(division.files) < len(files) and _are_one_table(files):
        division = splits.Division({"": files})
    if division.warnings and listing.kind == "folder" and not listing.format:
        _refuse_held_out(listing, files)
    left_out = unserved.account(listing, name, division.files, known=huggingface.derived(listing))
    own = _same_columns(division.splits) if name == "npy" else division.splits
    if name == "text" and listing.kind == "folder" and not listing.format:
        for each in own.values():
            text.check(listing, each)
    if name == "npy" and not listing.format:
        _refuse_shards([file for each in own.values() for file in each], listing.settings.path)
    return DatasetFiles(
        name,
        choice.reader,
        own,
        left_out,
        division.warnings,
        unit=choice.reader.unit,
        is_stacked=listing.kind == "folder",
        is_portable=True,
    )


def choose(listing: Listing) -> Choice:
    """Picks the format that the data is in, and its files. The caller accounts for the others."""
    found, wanted = listing.by_format, listing.format
    name = wanted or _format_of_data(listing)
    reader = FORMATS[name][0]
    alike = [each for each in filter(None, found) if FORMATS[each][0] is reader]
    files = [file for each in alike for file in found[each]]
    if wanted and wanted in found and reader is Columnar:
        files = list(found[wanted])
    if None in found:
        # If `part-0` was told by its content, then `part-1` is data too, however damaged.
        told = set(map(formats.suffix, files)) - formats.BY_SUFFIX.keys()
        files += [f for f in found[None] if formats.suffix(f) in told and not notes.is_note(f)]
    # With `format`, a file's suffix counts for nothing unless some file has the right one.
    mine = {file.relative for file in files or listing.candidates}
    mine -= {file.relative for file in huggingface.derived(listing)}
    if listing.kind == "folder":
        mine -= {file.relative for file in _not_data(files, name)}
    if not mine:
        raise DataError(f"{listing.settings.path} holds no files. Check the path.")
    return Choice(name, [file for file in listing.candidates if file.relative in mine])


def _format_of_data(listing: Listing) -> str:
    """The format that is likeliest to be the data, with the others as its notes or figures."""
    found = listing.by_format
    unread.refuse_known(listing)

    def may_be_data(file: SourceFile) -> bool:
        return listing.kind == "file" or (file.size > 0 and not notes.is_note(file))

    unknown = list(filter(may_be_data, found.get(None, ())))
    known = sorted(filter(None, found))
    data = [name for name in known if any(map(may_be_data, found[name]))]
    if unknown and not data:
        raise DataError(
            f"{listing.settings.path} holds no data in a format that batchwire recognises. "
            + unread.advice(listing, max(unknown, key=lambda file: file.size))
        )
    if not known:
        raise DataError(
            f"{listing.settings.path} holds no data in a format that batchwire recognises. If it "
            f"is one of {', '.join(FORMATS)}, say which with the dataset setting `format`."
        )

    def strength(name: str) -> tuple[int, int]:
        if name not in formats.MEDIA_COLUMNS:
            return _WEAK.index(name) if name in _WEAK else len(_WEAK), len(found[name])
        if name == "videos" and not listing.settings.video:
            return -2, 0  # Any other data comes first, and must then account for the videos.
        others = [other for other in data if other not in formats.MEDIA_COLUMNS]
        is_aside = any(unserved.are_figures(found[name], other) for other in others)
        return -1 if is_aside else len(_WEAK) + 1, len(found[name])

    if not data:
        return max(known, key=lambda name: sum(file.size for file in found[name]))
    return max(data, key=strength)


def _not_data(files: Sequence[SourceFile], name: str) -> list[SourceFile]:
    """The notes, figures and compressed copies among files that all have the format `name`."""
    if name in formats.MEDIA_COLUMNS:
        figures = [file for file in files if _FIGURES.match(file.relative)]
        return figures if len(figures) <= min(_MAX_FIGURES, len(files) // 3) else []
    paths = {file.relative for file in files}
    copies = [f for f in filter(formats.is_compressed, files) if splitext(f.relative)[0] in paths]
    return [*copies, *notes.among(files)]


def _refuse_held_out(listing: Listing, files: Sequence[SourceFile]) -> None:
    """Raises if one dataset would take in `test.csv`, or `data_test.csv` beside `data.csv`."""
    stems = {formats.stem(file) for file in files}
    for file in files:
        stem = formats.stem(file)
        is_held_out = splits.meaning(splits.named_by(stem) or "train") != "train"
        if is_held_out and (not (rest := splits.without_words(stem)) or rest in stems):
            raise DataError(
                f"{listing.settings.path} holds {file.relative}, which would be served together "
                "with the other files, since their names make no splits. Put `train` in the names "
                f"of those for training or, to take all as one, give the glob {listing.glob(file)}."
            )


def _refuse_shards(arrays: Sequence[SourceFile], path: str) -> None:
    """Raises if a folder's `.npy` files, which would be its columns, are all numbered in series."""
    series = Counter((folder_of(f), _SHARD_NUMBER.sub("0", formats.stem(f))) for f in arrays)
    with_columns = {folder for (folder, _), count in series.items() if count == 1}
    for file in arrays:
        if formats.suffix(file) == ".npy" and folder_of(file) not in with_columns:
            raise DataError(
                f"{path} holds .npy files that are numbered like shards, but each .npy file of a "
                f'folder is a column. {numpy.JOIN} If they are columns, set format = "npy".'
            )


def _are_one_table(files: Sequence[SourceFile]) -> bool:
    """Whether arrays have one folder and length, as `x.npy` and `train_mask.npy` may."""
    if len(set(map(folder_of, files))) > 1:
        return False
    try:
        return len({numpy.header(io.BytesIO(file.head(2**16)))[0][:1] for file in files}) == 1
    except ValueError:
        return False


def _same_columns(divided: Splits) -> Splits:
    """Gives all splits' arrays the same names, by reading `x_train.npy` as `train/x.npy`."""

    def moved(file: SourceFile) -> SourceFile:
        column = _WORD_AND_SEPARATOR.sub("", stem := formats.stem(file)).strip("-._ ") or "data"
        # By its own word, since `x_val.npy` and `x_dev.npy` are two tables of one split.
        # No listed folder begins with a dot, so this is no real one.
        folder = join(folder_of(file), ".".join(["", *splits.WORD.findall(stem)]).lower())
        ending = basename(file.relative).removeprefix(stem)
        return file.renamed(f"{folder}/{column}{ending}")

    def renamed(files: list[SourceFile]) -> list[SourceFile]:
        arrays = {file for file in files if formats.suffix(file) == ".npy"}
        plain = {folder_of(file) for file in arrays if not splits.named_by(formats.stem(file))}
        return [moved(f) if f in arrays and folder_of(f) not in plain else f for f in files]

    return {split: renamed(files) if split else files for split, files in divided.items()}
