"""What to tell the owner of data that batchwire does not read."""

import json
import re
from importlib import resources
from posixpath import basename, dirname, join
from typing import NamedTuple

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import notes
from batchwire_service.ingest.layouts.base import Listing
from batchwire_service.readers import formats
from batchwire_service.storage import sources, urls
from batchwire_service.storage.base import SourceFile


class _SourceFormat(NamedTuple):
    """A format that a Python source can read.

    Attributes:
        source: The name of a file in `sources/`, which has the code.
        mark: Matches the name of a file that only this format has.
        is_folder: The source opens the folder of that file, and not the file.
    """

    title: str
    source: str
    mark: str
    is_folder: bool


_KINDS = (
    _SourceFormat("a Mosaic MDS dataset", "mds", r".*\.mds(\.\w+)?", True),
    _SourceFormat("a LitData dataset", "litdata", r"chunk-\d+-\d+(\.zstd)?\.bin", True),
    _SourceFormat("a Zarr store", "zarr", r"zarr\.json|\.zarray|\.zgroup", True),
    _SourceFormat("an LMDB database", "lmdb", r".*\.l?mdb", True),
    _SourceFormat("TFRecord data", "tfrecord", r".*\.tfrec(ords?)?(-\d+-of-\d+)?", True),
    _SourceFormat("HDF5 data", "hdf5", r".*\.(h5|hdf5?)", False),
)
_ANY_MARK = re.compile("|".join(f"({kind.mark})" for kind in _KINDS), re.IGNORECASE)
_PACKED = (".zip", ".7z", ".rar", ".xz", ".bz2", ".lz4")


def refuse_known(listing: Listing) -> None:
    """Raises, with the code of a source, if the path holds data in a format that one can read."""
    files = [file for name in (None, "tokens", "json") for file in listing.by_format.get(name, ())]
    files = [file for file in files if _ANY_MARK.fullmatch(basename(file.relative))]
    marks = [file.relative for file in files if listing.kind == "file" or not notes.is_note(file)]
    marks += [path for path in listing.others if path.endswith((".zarray", ".zgroup"))]
    if not marks:
        return
    mark = min(marks, key=lambda path: path.count("/"))
    kind = next(k for k in _KINDS if re.fullmatch(k.mark, basename(mark), re.IGNORECASE))
    opened = join(sources.absolute(listing.root), dirname(mark) if kind.is_folder else mark)
    opened = "A LOCAL COPY" if urls.scheme(opened) else opened
    code = resources.files(__package__).joinpath(f"sources/{kind.source}.txt").read_text()
    raise DataError(
        f"{listing.settings.path} holds {kind.title} ({mark}), which batchwire reads through a "
        "Python source. To serve other files there in its place, name their `format`. Otherwise "
        'replace `path` with source = "rows:Rows" and source_args = '
        f"{json.dumps([opened.rstrip('/')], ensure_ascii=False)}. Add source_cache = true to read "
        "it once into the cache, after which filters, `image` and the other settings work as on "
        f"files. Save this as rows.py beside batchwire.toml:\n\n{code}"
    )


def advice(listing: Listing, file: SourceFile) -> str:
    """How to serve a file whose suffix names no format."""
    if formats.suffix(file) in _PACKED:
        return f"To serve {file.relative}, unpack it."
    named = "" if listing.kind == "file" else f"give the glob {listing.glob(file)} and "
    return (
        f"If {file.relative} is in a format that batchwire reads, such as csv, jsonl, text or "
        f"tokens, {named}say which with the dataset setting `format`. Otherwise convert it to "
        "Parquet, or read it in a `source` with `source_cache = true`."
    )


def setting_for(name: str) -> str:
    """The settings that choose the format `name` from among others."""
    if name != "tokens":
        return f'format = "{name}"'
    return 'format = "tokens" and, for raw ones, their type in `dtype`, such as dtype = "uint16"'
