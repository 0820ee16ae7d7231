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
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Block(NamedTuple):
    """Whole lines, the number of the first, and the share of the file read once they are."""

    data: bytes
    line: int
    done: float


def utf8(file: SourceFile, context: Context, size: int = BLOCK_BYTES) -> Iterator[Block]:
    """Valid UTF-8 with no byte-order mark, cut anywhere between two characters.

    Without a mark or the `encoding` setting, the first bytes beyond ASCII decide between UTF-8
    and Windows-1252.
    """
    with decompressed(file, context) as stream:
        data, line, first = stream.read(size), 1, True
        encoding = context.settings.encoding or _by_start(data)
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        while data:
            following = stream.read(size)
            if decoder is None and not data.isascii():
                decoder = codecs.getincrementaldecoder(_guess(data + following[:3]))()
            if decoder is not None:
                try:
                    data = decoder.decode(data, not following).encode()
                except UnicodeDecodeError as error:
                    before = error.object[: error.start].decode(error.encoding, "ignore")
                    line += before.count("\n")
                    raise DataError(
                        f"{file}, line {line}: the bytes {error.object[error.start : error.end]!r} "
                        "do not fit the file's encoding. Correct them, or name the right one with "
                        "the dataset setting `encoding`."
                    ) from None
            yield Block(data.removeprefix(codecs.BOM_UTF8) if first else data, line, stream.done)
            line += count_lines(data)
            data, first = following, False


def lines(file: SourceFile, context: Context, size: int = BLOCK_BYTES) -> Iterator[Block]:
    """Blocks that end where a line does. If a file's lines end in CR alone, that becomes LF."""
    pending: list[bytes] = []
    line, bare_returns = 1, None
    for data, _, done in utf8(file, context, size):
        if bare_returns is None and (b"\n" in data or b"\r" in data[:-1]):
            bare_returns = b"\n" not in data
        data = data.replace(b"\r", b"\n") if bare_returns else data
        end = data.rfind(b"\n") + 1
        held = sum(map(len, pending))
        context.check_row(held + (data.find(b"\n") if end else len(data)), f"{file}, line {line},")
        if end:
            whole = b"".join([*pending, memoryview(data)[:end]])
            yield Block(whole, line, done)
            line += count_lines(whole)
            pending = []
        pending.append(data[end:])
    if rest := b"".join(pending):
        yield Block(rest, line, 1.0)


def count_lines(data: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _by_start(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    sample = data[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _guess(data: bytes) -> str:
    """Damaged UTF-8 still has mostly valid sequences, which Windows-1252 text almost never has."""
    text = data.decode("utf-8", "surrogateescape")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    invalid = len(text) - len(data.decode("utf-8", "ignore"))
    return "cp1252" if invalid > 0.9 * beyond_ascii else "utf-8"
