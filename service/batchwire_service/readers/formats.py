"""Telling which format a dataset's files are in."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.readers import arrow, compression
from batchwire_service.readers.base import Reader
from batchwire_service.readers.columnar import Columnar
from batchwire_service.readers.csv import Csv
from batchwire_service.readers.images import Images
from batchwire_service.readers.json import Json
from batchwire_service.readers.numpy import Numpy
from batchwire_service.readers.safetensors import Safetensors
from batchwire_service.readers.text import Text
from batchwire_service.readers.tokens import Tokens
from batchwire_service.readers.webdataset import WebDataset
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

# Each format's reader and suffixes. Formats that have one reader can share a folder.
FORMATS: dict[str, tuple[type[Reader], str]] = {
    "parquet": (Columnar, ".parquet .parq .pq"),
    "arrow": (Columnar, ".arrow .arrows .feather .ipc"),
    "csv": (Csv, ".csv"),
    "tsv": (Csv, ".tsv .tab"),
    "json": (Json, ".json"),
    "jsonl": (Json, ".jsonl .ndjson"),
    "text": (Text, ".txt .text"),
    "npy": (Numpy, ".npy"),
    "npz": (Numpy, ".npz"),
    "tokens": (Tokens, ".bin .tokens"),
    "safetensors": (Safetensors, ".safetensors"),
    "images": (Images, ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm"),
    "webdataset": (WebDataset, ".tar .tgz"),
}
_BY_SUFFIX = {suffix: name for name, (_, known) in FORMATS.items() for suffix in known.split()}
_BY_MAGIC = {b"PAR1": "parquet"} | dict.fromkeys(arrow.MAGIC, "arrow")
_NOTES = re.compile(
    r"((?i:readme|licen[cs]e)|COPYING|NOTICE|CHANGELOG|CITATION)(?i:\.(md|txt|rst|cff))?"
    r"|dataset_infos?\.json"
)
# These often lie beside data as notes, statistics or an index. Each yields to those after it.
_WEAK = ("tokens", "text", "json")


def detect(
    files: Sequence[SourceFile], settings: DatasetSettings, *, named: bool
) -> tuple[type[Reader], list[SourceFile], list[SourceFile]]:
    """The reader, its files, and the others that are not known clutter.

    `named` says that the path is the one file itself, which is then never taken for clutter.
    """
    if any("_delta_log" in file.relative.split("/") for file in files):
        raise DataError(
            f"{settings.path} is a Delta table, whose files include deleted rows. "
            "Export it as Parquet."
        )
    kept = [file for file in files if named or not _is_clutter(file)]
    found: dict[str | None, list[SourceFile]] = {}
    names = [_by_name(file) for file in kept]
    unnamed = [file for file, name in zip(kept, names, strict=True) if not name]
    by_content = iter(sources.each(_by_content, unnamed))
    for file, name in zip(kept, names, strict=True):
        found.setdefault(name or next(by_content), []).append(file)
    wanted = settings.format or ("tokens" if settings.dtype else None)
    reader = FORMATS[wanted][0] if wanted else _choose(found, settings.path)
    mine = {f for name in filter(None, found) if FORMATS[name][0] is reader for f in found[name]}
    if wanted in found and reader is Columnar:
        mine = set(found[wanted])
    # If `part-0` was told by its content, then `part-1` is data too, however damaged.
    told = {suffix(file) for file in mine} - _BY_SUFFIX.keys()
    mine |= {file for file in found.get(None, ()) if suffix(file) in told}
    # With `format`, a file's suffix counts for nothing unless some file has the right one.
    mine = mine or set(kept)
    if not mine:
        raise DataError(f"{settings.path} holds no files. Check the path.")
    left = [file for file in kept if file not in mine and not wanted]
    return reader, [file for file in kept if file in mine], left


def suffix(file: SourceFile) -> str:
    """In lower case, and without that of its compression."""
    path = PurePosixPath(file.relative.lower())
    return (path.with_suffix("") if path.suffix in compression.SUFFIXES else path).suffix


def _is_clutter(file: SourceFile) -> bool:
    parts = file.relative.split("/")
    # Hadoop marks its own files with an underscore, but cameras name photographs so too.
    hidden = any(part.startswith("_") and "=" not in part for part in parts)
    is_note = bool(_NOTES.fullmatch(parts[-1]))
    return is_note or (hidden and _BY_SUFFIX.get(suffix(file)) != "images")


def _by_name(file: SourceFile) -> str | None:
    if name := _BY_SUFFIX.get(suffix(file)):
        return name
    if file.relative.lower().endswith((".snappy", ".sz")) and not suffix(file):
        return "safetensors"
    return None


def _by_content(file: SourceFile) -> str | None:
    start = file.head(8)
    return next((name for magic, name in _BY_MAGIC.items() if start.startswith(magic)), None)


def _choose(found: dict[str | None, list[SourceFile]], path: str) -> type[Reader]:
    names = sorted(filter(None, found))
    if not names:
        raise DataError(
            f"{path} holds no data in a format that batchwire recognises. If it is one of "
            f"{', '.join(FORMATS)}, say which with the dataset setting `format`."
        )
    for weak in _WEAK:
        if len(names) > 1 and weak in names:
            names.remove(weak)
    if "images" in names and {"parquet", "arrow"} & set(names):
        names.remove("images")
    for name in names[1:]:
        if FORMATS[name][0] is not FORMATS[names[0]][0]:
            raise DataError(
                f"{path} holds both {names[0]} ({found[names[0]][0].relative}) and {name} "
                f"({found[name][0].relative}). Pick one with the setting `format`, or a glob."
            )
    return FORMATS[names[0]][0]
