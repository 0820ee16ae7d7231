"""Files of one format, among whatever else lies in their folder. The layout of last resort."""

import dataclasses
import io
import re
from collections.abc import Sequence
from posixpath import basename, join
from typing import NamedTuple

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import huggingface, sidecars, splits
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Splits, folder_of
from batchwire_service.readers import formats, numpy
from batchwire_service.readers.base import Reader
from batchwire_service.readers.columnar import Columnar
from batchwire_service.readers.formats import FORMATS
from batchwire_service.storage.base import SourceFile

# These often lie beside data as notes, statistics or an index. Each yields to those after it.
_WEAK = ("tokens", "text", "json")
_WORD_AND_SEPARATOR = re.compile(rf"[-._ ]?{splits.WORD.pattern}", re.IGNORECASE)


class Choice(NamedTuple):
    """The format that a listing is read in, its files, and the other candidates."""

    format: str
    files: list[SourceFile]
    left_out: list[SourceFile]

    @property
    def reader(self) -> type[Reader]:
        return FORMATS[self.format][0]


def find(listing: Listing) -> DatasetFiles:
    choice = choose(listing)
    if not (listing.settings.format or listing.settings.dtype):
        sidecars.refuse_alone(listing, choice.format, choice.files, choice.left_out)
    division = splits.divide(listing, choice.files, even_one=choice.reader is Columnar)
    if choice.format == "npy" and division.left_out and _are_one_table(choice.files):
        division = splits.Division({"": choice.files})
    own = _same_columns(division.splits) if choice.format == "npy" else division.splits
    left_out = [*division.left_out, *choice.left_out]
    reader = choice.reader
    return DatasetFiles(choice.format, reader, own, left_out, division.warnings, unit=reader.unit)


def choose(listing: Listing) -> Choice:
    settings, found = listing.settings, listing.by_format
    wanted = settings.format or ("tokens" if settings.dtype else None)
    name = wanted or _strongest(found, settings.path)
    reader = FORMATS[name][0]
    names = [each for each in filter(None, found) if FORMATS[each][0] is reader]
    files = [file for each in names for file in found[each]]
    if wanted and wanted in found and reader is Columnar:
        files = list(found[wanted])
    if None in found:
        # If `part-0` was told by its content, then `part-1` is data too, however damaged.
        told = set(map(formats.suffix, files)) - formats.BY_SUFFIX.keys()
        files += [file for file in found[None] if formats.suffix(file) in told]
    # With `format`, a file's suffix counts for nothing unless some file has the right one.
    mine = {file.relative for file in files or listing.candidates}
    mine -= {file.relative for file in huggingface.derived(listing)}
    if not mine:
        raise DataError(f"{settings.path} holds no files. Check the path.")
    left_out = [file for file in listing.candidates if file.relative not in mine]
    return Choice(name, [file for file in listing.candidates if file.relative in mine], left_out)


def _strongest(found: dict[str | None, list[SourceFile]], path: str) -> str:
    names = sorted(filter(None, found))
    if not names:
        raise DataError(
            f"{path} holds no data in a format that batchwire recognises. If it is one of "
            f"{', '.join(FORMATS)}, say which with the dataset setting `format`."
        )
    # A few recordings may be samples, so audio has to outnumber and outweigh even notes.
    others = [name for name in names if name != "audio"]
    if "audio" in names:
        audio, notes = found["audio"], [file for name in others for file in found[name]]
        is_most = len(audio) > len(notes) and sidecars.outweigh(audio, notes)
        if others and not (is_most and set(others) <= set(_WEAK)):
            names.remove("audio")
    for weak in _WEAK:
        if len(names) > 1 and weak in names:
            names.remove(weak)
    if "images" in names and {"parquet", "arrow"} & set(names):
        names.remove("images")
    for name in names[1:]:
        if FORMATS[name][0] is not FORMATS[names[0]][0]:
            is_table = {"csv", "tsv", "jsonl"} & {name, names[0]} and "images" in (name, names[0])
            raise DataError(
                f"{path} holds both {names[0]} ({found[names[0]][0].relative}) and {name} "
                f"({found[name][0].relative}). Pick one with the setting `format`, or a glob."
                + (f" {sidecars.JOIN}" if is_table else "")
            )
    return names[0]


def _are_one_table(files: Sequence[SourceFile]) -> bool:
    """As `x.npy` is with `train_mask.npy` and `test_mask.npy`, which have its length."""
    if len(set(map(folder_of, files))) > 1:
        return False
    try:
        return len({numpy.header(io.BytesIO(file.head(2**16)))[0][:1] for file in files}) == 1
    except ValueError:
        return False


def _same_columns(divided: Splits) -> Splits:
    """An `.npy` file names a column, so `x_train.npy` is read as if it were `train/x.npy`."""

    def moved(file: SourceFile) -> SourceFile:
        column = _WORD_AND_SEPARATOR.sub("", stem := formats.stem(file)).strip("-._ ") or "data"
        # By its own word, since `x_val.npy` and `x_dev.npy` are two tables of one split.
        # No listed folder begins with a dot, so this is no real one.
        folder = join(folder_of(file), ".".join(["", *splits.WORD.findall(stem)]).lower())
        ending = basename(file.relative).removeprefix(stem)
        return dataclasses.replace(file, relative=f"{folder}/{column}{ending}")

    def renamed(files: list[SourceFile]) -> list[SourceFile]:
        arrays = {file for file in files if formats.suffix(file) == ".npy"}
        plain = {folder_of(file) for file in arrays if not splits.named_by(formats.stem(file))}
        return [moved(f) if f in arrays and folder_of(f) not in plain else f for f in files]

    return {split: renamed(files) if split else files for split, files in divided.items()}
