"""Telling a file that describes the data from the data, so that it is never served in its place."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from posixpath import basename

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_proto import nesting
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest.layouts import splits
from batchwire_service.ingest.layouts.base import Listing
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

JOIN = (
    "To serve files with their labels or captions, list them in a metadata.csv or metadata.jsonl "
    "whose column `file_name` has each file's path."
)
TEXT_FORMATS = ("csv", "tsv", "json", "jsonl", "text")

_NAME = re.compile(
    r"(.*[-._])?(index|meta|metadata|manifest|info|config|schema|stats|statistics"
    r"|labels|classes|annotations|attributes)",
    re.IGNORECASE,
)
# Code, documents, checksums, models and the archive that a folder came in.
_NOT_DATA = re.compile(
    r"|\.(py|pyc|ipynb|sh|bat|r|sql|js|md|rst|html?|pdf|docx?|xlsx?|ods|ya?ml|toml|cfg|ini|log|lock"
    r"|bak|orig|tmp|crc|md5|sha\d*|dvc|zip|7z|rar|svg|eps|db|names|cff|bib"
    r"|joblib|ckpt|onnx)"
)
# Data that batchwire does not read, and what may be that if it is named for a split.
_BULK = re.compile(
    r"\.(tfrecords?(-.*)?|tfrec|array_record(-.*)?|h5|hdf5|nc|mat|orc|avro|nii|dcm"
    r"|mp4|mov|avi|mkv|webm|xz|bz2|lz4)"
)
_BULK_IN_SPLITS = ("", ".bin", ".zip", ".7z", ".rar")
_MODEL = re.compile("model|weights|checkpoint|ckpt|epoch", re.IGNORECASE)
# How many times as large such data must be, for any text beside it to count as a note.
_DWARFS = 10
_HEAD_BYTES, _HEAD_ROWS = 2**16, 256
# Enough to rule out chance, both as files that are named and as files that are looked into.
_FEW = 3


def refuse_alone(
    listing: Listing, name: str, served: Sequence[SourceFile], left_out: Sequence[SourceFile]
) -> None:
    """Raises if the files that would be served, in the format `name`, only describe others."""
    if name not in (*TEXT_FORMATS, "parquet"):
        return
    data = list(filter(_is_bulk, left_out))
    # One such file may be a demonstration beside a table.
    is_demo = len(data) == 1 and name not in ("text", "json") and not _is_split(data[0])
    if name == "parquet" or is_demo or not outweigh(data, served, _DWARFS):
        data = [file for file in left_out if not _NOT_DATA.fullmatch(formats.suffix(file))]
        if not data or not all(_describes(file, name, served, data) for file in served[:_FEW]):
            return
    [(suffix, count)] = Counter(map(formats.suffix, data)).most_common(1)
    example = next(file for file in data if formats.suffix(file) == suffix)
    theirs = formats.BY_SUFFIX.get(suffix)
    if theirs in ("images", "audio"):
        remedy = f'{JOIN} To serve the files alone, set format = "{theirs}".'
    elif theirs:
        remedy = f'To serve those, set format = "{theirs}".'
    else:
        remedy = f"batchwire does not read {suffix or 'those'} files, so convert them to Parquet."
    raise DataError(
        f"{listing.settings.path} holds {count:,} {suffix or 'other'} file(s), such as "
        f"{example.relative}, and {served[0].relative} seems only to describe them. {remedy} "
        f'If {served[0].relative} is the data, set format = "{name}".'
    )


def outweigh(files: Sequence[SourceFile], others: Sequence[SourceFile], times: int = 1) -> bool:
    return sum(file.size for file in files) > times * sum(file.size for file in others)


class Names:
    """What a table might call some files by."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self._files = {basename(file.relative): file for file in files}
        self._needed = min(len(self._files), _FEW)
        for file in files:
            if len(stem := formats.stem(file)) > 3 and not stem.isalpha():
                self._files[stem] = file

    def are_in(self, table: SourceFile) -> bool:
        """Whether the start of a table has the names of several of the files, or of all.

        A table that names a document again and again was made from it, and is the data.
        """
        counts = Counter(word for word in _words(table) if word in self._files)
        named = {
            file
            for word, count in counts.items()
            for file in [self._files[word]]
            if count == 1 or formats.BY_SUFFIX.get(formats.suffix(file)) not in TEXT_FORMATS
        }
        return len(named) >= self._needed


def _is_bulk(file: SourceFile) -> bool:
    suffix = formats.suffix(file)
    is_data = _BULK.fullmatch(suffix) or (suffix in _BULK_IN_SPLITS and _is_split(file))
    return bool(is_data) and not _MODEL.search(file.relative)


def _is_split(file: SourceFile) -> bool:
    return bool(splits.named_by(formats.stem(file)))


def _describes(
    table: SourceFile, name: str, served: Sequence[SourceFile], data: Sequence[SourceFile]
) -> bool:
    kinds = Counter(formats.BY_SUFFIX.get(formats.suffix(file)) for file in data)
    if name != "parquet" and kinds["audio"] >= max(2, len(served)) and outweigh(data, served):
        return True
    if _NAME.fullmatch(formats.stem(table)):
        # Beside Parquet lie its statistics and figures, and beside a table its notes.
        is_binary = name != "parquet" and not kinds.keys() <= set(TEXT_FORMATS)
        if is_binary or outweigh(data, served):
            return True
    return Names(data).are_in(table)


def _words(table: SourceFile) -> Iterator[str]:
    """A name that is not UTF-8, or has a space, is missed. That costs a hint, and no value."""
    if formats.suffix(table) != ".parquet":
        yield from re.findall(r"[\w.-]+", table.head(_HEAD_BYTES).decode(errors="replace"))
        return
    with file_errors(table), table.open() as source, pq.ParquetFile(source) as parquet:
        schema = parquet.schema_arrow
        # A table that holds bytes has its files in it, whatever else it says of them.
        if any(nesting.is_bytes(kind) or pa.types.is_struct(kind) for kind in schema.types):
            return
        texts = [field.name for field in schema if nesting.is_text(nesting.plain_type(field.type))]
        for column in next(parquet.iter_batches(_HEAD_ROWS, columns=texts), ()):
            yield from map(basename, filter(None, column.to_pylist()))
