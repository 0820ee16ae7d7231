"""Why a Parquet or Arrow file cannot be read, where pyarrow's error does not say."""

import base64
import contextlib
import struct
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers import ipc_schema
from batchwire_service.storage.base import SourceFile

_UNPACK = "which leaves no way to read a part of it. Unpack it with `{}`, and serve the result"
_ENCRYPTED = "it is encrypted. Write a copy without encryption, and serve that"
_BY_START = {
    b"version https://git-lfs": "it is a Git LFS pointer, and holds no data. Run `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip, " + _UNPACK.format("gunzip"),
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd, " + _UNPACK.format("unzstd"),
    b"PARE": _ENCRYPTED,
}
# A file ends with the magic that it begins with.
_FILE_MAGIC = (b"PAR1", b"ARROW1", b"FEA1")
_PAGES = (b"<!doctype", b"<html", b"<head", b"<?xml", b"<error")
_SCHEMA_KEY = b"\x0cARROW:schema\x18"


def of(file: SourceFile) -> DataError | None:
    """The error for a file that failed to open, if its first or last bytes show the cause."""
    head = file.head(min(256, file.size)) if file.size else b""
    cause = next((cause for start, cause in _BY_START.items() if head.startswith(start)), None)
    if not head:
        cause = "it is empty. Replace or remove the file"
    elif head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(_PAGES):
        cause = (
            "it is a web page, as a download that failed or needed a login leaves. "
            "Download it again, from the address of the file itself"
        )
    for magic in _FILE_MAGIC:
        if head.startswith(magic) and (file.size < 12 or _tail(file, len(magic)) != magic):
            cause = "it is cut short, or is still being written. Replace or remove the file"
    return DataError(f"Cannot read {file}: {cause}.") if cause else None


@contextlib.contextmanager
def opening(file: SourceFile) -> Iterator[None]:
    """Turns a failure to read a file's schema into a `DataError` that gives the cause."""
    with file_errors(file):
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            if "more than 64 bits" in str(error):
                raise _wide_integers(file) from error
            if found := of(file):
                raise found from error
            if not file.head(8).startswith((*_FILE_MAGIC, b"\xff\xff\xff\xff")):
                raise DataError(
                    f"Cannot read {file}: it does not begin as Parquet or Arrow does. Replace or "
                    "remove the file, or name its true format with the dataset setting `format`."
                ) from error
            raise


@contextlib.contextmanager
def column(name: str, file: SourceFile) -> Iterator[None]:
    """Turns Arrow's refusal of a column's values into a `DataError` that names the column."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        remedy = "Replace or remove the file"
        if "decrypt" in reason.lower():
            reason, remedy = "it is encrypted", "Write a copy without encryption"
        elif "Length spanned by list offsets" in reason:
            reason = "its lists do not match their values, as when DuckDB writes a null ARRAY"
            remedy = "Cast it to a list, such as FLOAT[], and write it again"
        raise DataError(
            f"Cannot read {file}: in column {name!r}, {reason}. "
            f"{remedy}, or leave the column out with the dataset setting `columns`."
        ) from error


def refuse_encrypted(
    file: SourceFile, tail: bytes, footer: pq.FileMetaData, wanted: Callable[[str], bool]
) -> None:
    """Raises if a wanted column is encrypted.

    Call it before asking for a column chunk's metadata: if that is encrypted, pyarrow aborts.
    A readable footer of an encrypted file is followed by its signature. Reading one of its columns
    from the `tail` alone always fails, and the error tells whether a key is missing.
    """
    if int.from_bytes(tail[-8:-4], "little") == footer.serialized_size or not footer.num_row_groups:
        return
    with pq.ParquetFile(pa.BufferReader(tail), metadata=footer) as parquet:
        for name in filter(wanted, parquet.schema_arrow.names):
            try:
                next(parquet.iter_batches(1, [0], [name], False), None)
            except (pa.ArrowException, OSError) as error:
                if "decrypt" in str(error).lower():
                    with column(name, file):
                        raise


def _wide_integers(file: SourceFile) -> DataError:
    """The error for a file with polars' Int128 or UInt128, which pyarrow cannot open."""
    try:
        which = ", ".join(map(repr, ipc_schema.wide_integers(_schema_fields(file))))
    except (struct.error, ValueError, IndexError):
        which = ""
    return DataError(
        f"Cannot read {file}: {f'column {which}' if which else 'a column'} holds 128-bit integers, "
        "which Arrow lacks. In polars, cast it to Int64, Decimal(38, 0) or String, or drop it, and "
        "write the file again."
    )


def _schema_fields(file: SourceFile) -> list[ipc_schema.FlatBuffersTable]:
    head = file.head(8)
    if head.startswith(b"ARROW1"):
        size = int.from_bytes(_tail(file, 10)[:4], "little")
        return ipc_schema.of_footer(_tail(file, size + 10))
    if not head.startswith(b"PAR1"):
        return ipc_schema.of_message(file.head(8 + int.from_bytes(head[4:], "little")))
    footer = _tail(file, int.from_bytes(_tail(file, 8)[:4], "little") + 8)
    # After the key come a varint, whose last byte alone is below 128, and the schema in base64.
    value = footer[footer.rindex(_SCHEMA_KEY) + len(_SCHEMA_KEY) :]
    start = 1 + next(index for index, byte in enumerate(value) if byte < 128)
    size = sum((byte & 127) << 7 * index for index, byte in enumerate(value[:start]))
    return ipc_schema.of_message(base64.b64decode(value[start : start + size]))


def _tail(file: SourceFile, size: int) -> bytes:
    size = min(size, file.size)
    return bytes(file.read([(file.size - size, size)])[0])
