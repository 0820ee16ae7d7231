"""The file formats, and telling which one a file is in."""

from collections.abc import Sequence
from posixpath import splitext

from batchwire_service.readers import arrow, compression
from batchwire_service.readers.base import Reader
from batchwire_service.readers.columnar import Columnar
from batchwire_service.readers.csv import Csv
from batchwire_service.readers.json import Json
from batchwire_service.readers.media import Audio, Images, MediaFiles, Videos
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
    "tokens": (Tokens, ".bin .tokens .ds"),
    "safetensors": (Safetensors, ".safetensors"),
    "images": (
        Images,
        ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .apng .mpo .jp2 .j2k"
        " .jpf .jpx .pbm .pnm .pfm .tga .qoi .pcx .dib .dds .sgi .ras .psd",
    ),
    "audio": (
        Audio,
        ".wav .flac .mp3 .ogg .oga .opus .aif .aiff .au .caf .m4a .aac .sph .wma .aifc .snd .w64"
        " .rf64 .bwf .wave .nist .mp2 .voc .8svx .avr .paf .ircam",
    ),
    "videos": (Videos, ".mp4 .mov .avi .mkv .webm .mpeg .mpg"),
    "webdataset": (WebDataset, ".tar .tgz"),
}
BY_SUFFIX = {suffix: name for name, (_, known) in FORMATS.items() for suffix in known.split()}
# The formats whose files are each one row's picture, sound or video, with the name of that column.
MEDIA_COLUMNS = {
    name: kind.column for name, (kind, _) in FORMATS.items() if issubclass(kind, MediaFiles)
}
MEDIA = {suffix for suffix, name in BY_SUFFIX.items() if name in MEDIA_COLUMNS}
_BY_MAGIC = {b"PAR1": "parquet"} | dict.fromkeys(arrow.MAGIC, "arrow")


def group(files: Sequence[SourceFile]) -> dict[str | None, list[SourceFile]]:
    """The files of each format, told by name or else by content. None has the rest."""
    names = [_by_name(file) for file in files]
    unnamed = [file for file, name in zip(files, names, strict=True) if not name]
    by_content = iter(sources.each(_by_content, unnamed))
    groups: dict[str | None, list[SourceFile]] = {}
    for file, name in zip(files, names, strict=True):
        groups.setdefault(name or next(by_content), []).append(file)
    return groups


def suffix(file: SourceFile) -> str:
    """A file's suffix in lower case, less any for compression: `.csv` for `A.CSV.gz`."""
    return _split(file)[1].lower()


def stem(file: SourceFile) -> str:
    """A file's name without folders, suffix or compression: `a` for `x/a.csv.gz`."""
    return _split(file)[0]


def is_compressed(file: SourceFile) -> bool:
    return splitext(file.relative)[1].lower() in compression.SUFFIXES


def _split(file: SourceFile) -> tuple[str, str]:
    start, end = _at_last_dot(file.relative.rpartition("/")[2])
    return _at_last_dot(start) if end.lower() in compression.SUFFIXES else (start, end)


def _at_last_dot(name: str) -> tuple[str, str]:
    """As `splitext`, but faster, since it runs several times for each file."""
    start, dot, end = name.rpartition(".")
    return (start, dot + end) if start.lstrip(".") else (name, "")


def _by_name(file: SourceFile) -> str | None:
    if name := BY_SUFFIX.get(suffix(file)):
        return name
    if file.relative.lower().endswith((".snappy", ".sz")) and not suffix(file):
        return "safetensors"
    return None


def _by_content(file: SourceFile) -> str | None:
    start = file.head(8)
    return next((name for magic, name in _BY_MAGIC.items() if start.startswith(magic)), None)
