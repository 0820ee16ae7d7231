"""A text file as blocks of UTF-8, however it was compressed and encoded."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwire_service.core.errors import DataError
from batchwire_service.readers.base import Context
from batchwire_service.readers.compression import decompressed
from batchwire_service.storage.base import SourceFile

BLOCK_BYTES = 4 * 2**20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Block(NamedTuple):
    """Some of a file's text, the number of its first line, and the share of the file now read."""

    data: bytes
    line: int
    done: float


def utf8(file: SourceFile, context: Context, size: int) -> Iterator[Block]:
    """A file as blocks of UTF-8 with no byte-order mark. A block may end within a line.

    The file is in the encoding that its mark declares, or else `encoding`, or else UTF-8. If its
    lines end in CR alone, that becomes LF.
    """
    with decompressed(file, context) as stream:
        data, line, bare_returns = stream.read(size), 1, None
        marked = (name for mark, name in _MARKS.items() if data.startswith(mark))
        stated = next(marked, context.settings.encoding)
        # UTF-16 with no mark can be valid UTF-8, with a zero beside each letter.
        if not stated and b"\0" in data[:2]:
            raise _undecodable(file, line, b"\0", "utf-8")
        decoder = codecs.getincrementaldecoder(encoding := stated or "utf-8")()
        while data:
            following = stream.read(size)
            try:
                data = decoder.decode(data, not following).encode()
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, "ignore")
                line += before.count("\n") or before.count("\r")
                found = error.object[error.start : error.end]
                raise _undecodable(file, line, found, encoding) from None
            except UnicodeError:
                raise _undecodable(file, line, data[:2], encoding) from None
            if bare_returns is None and (b"\n" in data or b"\r" in data[:-1]):
                bare_returns = b"\n" not in data
            data = data.replace(b"\r", b"\n") if bare_returns else data
            yield Block(data, line, stream.done)
            data, line = following, line + count_lines(data)


def lines(file: SourceFile, context: Context, size: int) -> Iterator[Block]:
    """A file as blocks of whole lines, in UTF-8."""
    pending: list[bytes] = []
    for data, line, done in utf8(file, context, size):
        end = data.rfind(b"\n") + 1
        held = sum(map(len, pending))
        context.check_row(held + (data.find(b"\n") if end else len(data)), f"{file}, line {line},")
        if end:
            yield Block(b"".join([*pending, memoryview(data)[:end]]), line, done)
            pending = []
        pending.append(data[end:])
    if rest := b"".join(pending):
        yield Block(rest, line + count_lines(data), 1.0)


def count_lines(data: bytes) -> int:
    """Counts line feeds, several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _undecodable(file: SourceFile, line: int, found: bytes, encoding: str) -> DataError:
    return DataError(
        f"{file}, line {line}: the bytes {found!r} are not {encoding.removesuffix('-sig')} text. "
        "Correct them, or if the file has no byte-order mark, name its encoding with the dataset "
        'setting `encoding`, such as "cp1252" for a file saved by Excel, or "utf-16-le".'
    )
