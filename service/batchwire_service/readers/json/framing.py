"""Cutting a file into the text of each row, without parsing it."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.readers import decoding
from batchwire_service.readers.base import Context
from batchwire_service.readers.json.syntax import starts_well
from batchwire_service.storage.base import SourceFile

_HEAD_BYTES = 2**16
_SPACE = " \t\r\n"
_TOKENS = bytes(byte in b'"{}[],\n' for byte in range(256))
_STEPS = np.array([(byte in b"{[") - (byte in b"}]") for byte in range(256)], np.int8)


class RowTexts(NamedTuple):
    """A block of JSON rows, not yet parsed.

    Attributes:
        texts: Each row's text, trimmed and not empty.
        lines: The line on which each starts.
        unclosed: The file's last line, if it ends between two rows of an array.
    """

    texts: pa.LargeStringArray
    lines: Array
    done: float
    unclosed: int | None = None

    def part(self, start: int, count: int) -> "RowTexts":
        lines = self.lines[start : start + count]
        return RowTexts(self.texts.slice(start, count), lines, self.done)


def rows(file: SourceFile, context: Context, size: int) -> Iterator[RowTexts]:
    head = _head(file, context)
    blocks = _lines(file, context, size) if _is_lines(head) else _values(file, context, size, head)
    for block in blocks:
        context.tick()
        if len(block.texts):
            sizes = pc.binary_length(block.texts).to_numpy()
            context.check_row(int(sizes.max()), f"{file}, line {block.lines[sizes.argmax()]},")
        yield block


def _head(file: SourceFile, context: Context) -> bytes:
    head = b""
    for block in decoding.utf8(file, context, _HEAD_BYTES):
        head = head + block.data if head.strip() else block.data
        if len(head.lstrip()) >= _HEAD_BYTES // 2:
            break
    return head


def _is_lines(head: bytes) -> bool:
    """Goes by most of the first lines, so that a damaged first row does not decide."""
    lines = [line for line in map(bytes.strip, head.splitlines()) if line]
    if re.match(rb"\s*\[\s*[{\]]", head):
        return False
    whole = sum(line.startswith(b"{") and line.endswith(b"}") for line in lines)
    if head.lstrip().startswith(b"["):
        return 2 * whole >= len(lines)
    partial = sum(not line.startswith(b"{") or line.endswith((b",", b"[")) for line in lines)
    return not head.lstrip().startswith(b"{") or whole >= partial


def _lines(file: SourceFile, context: Context, size: int) -> Iterator[RowTexts]:
    for data, line, done in decoding.lines(file, context, size):
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        ends = ends if data.endswith(b"\n") else np.append(ends, len(data))
        texts = pc.ascii_trim(_segments(data, ends), _SPACE)
        yield _without(RowTexts(texts, np.arange(line, line + len(ends)), done), "")


def _values(file: SourceFile, context: Context, size: int, head: bytes) -> Iterator[RowTexts]:
    """The items of an array, or values that span lines."""
    opening = unclosed = head.lstrip().startswith(b"[")
    cutter = _Cutter(head)
    held, line, enough = b"", 1, 0
    for block in chain(decoding.utf8(file, context, size), [None]):
        held += block.data if block else b""
        if opening and b"[" in held:
            held, opening = held.replace(b"[", b" ", 1), False
        # A long row is scanned again only when it has doubled.
        if block and len(held) < enough:
            continue
        ends = cutter.ends(held)
        end = int(ends[-1]) if len(ends) else 0
        start = len(held) - len(held[end:].lstrip(b" \t\r\n,"))
        where = "{}, line {}".format(file, line + held.count(b"\n", 0, start))
        context.check_row(len(held) - start, f"{where},")
        if block is None and start < len(held):
            _check_swallowed(held[start:].decode(), where)
            ends, unclosed = np.append(ends, len(held)), False
        found = _without(_located(held, ends, line, block.done if block else 1.0), "")
        kept = _without(found, "]")
        unclosed &= len(kept.texts) == len(found.texts)
        # The array's own bracket may have closed a row that lacks one.
        overrun = pc.and_(pc.starts_with(kept.texts, "{"), pc.ends_with(kept.texts, "]"))
        for index in pc.indices_nonzero(overrun).to_pylist():
            _check_swallowed(kept.texts[index].as_py(), f"{file}, line {kept.lines[index]}")
            unclosed = False
        held, line = held[start:], line + held.count(b"\n", 0, start)
        enough = min(2 * len(held), context.settings.max_row_size)
        last = int(kept.lines[-1]) if len(kept.lines) else line
        yield kept._replace(unclosed=last if unclosed and block is None else None)


def _check_swallowed(text: str, where: str) -> None:
    """Skipping a row that has swallowed others would lose them uncounted."""
    if starts_well(text) is False and re.search(r"[,}]\s*{", text):
        raise DataError(
            f"{where}: a bracket or quote is not closed, so the rows after it cannot be told "
            "apart. Correct it."
        )


class _Cutter:
    """Finds where rows end by counting brackets.

    A row that lacks a bracket ends at the next line that starts as the file's first row does.
    """

    def __init__(self, head: bytes) -> None:
        first = re.match(rb"\s*?(?:\[\s*?\n)?([ \t]*){", head)
        self._indent = len(first[1]) if first else None

    def ends(self, data: bytes) -> Array:
        found, start = [], 0
        while True:
            ends, restart = self._until_damage(data[start:])
            found.append(ends + start)
            if restart is None:
                return np.concatenate(found)
            start += restart

    def _until_damage(self, data: bytes) -> tuple[Array, int | None]:
        at, tokens = _structure(data)
        steps = _STEPS[tokens]
        total = np.cumsum(steps, dtype=np.int64)
        depth = total - np.minimum.accumulate(np.minimum(total, 0))
        before = np.append(0, depth)[:-1]
        closing = (before == 0) & (tokens == ord("]"))
        ends = np.sort(np.append(at[depth == 0] + 1, at[closing]))
        if self._indent is None:
            return ends, None
        inner = at[(before > 0) & (tokens == ord("{")) & (at > self._indent)]
        raw = np.frombuffer(data, np.uint8)
        aligned = inner[(raw[inner - self._indent - 1] == ord("\n")) & (raw[inner - 1] <= 32)]
        if len(aligned):
            earlier = ends[ends <= aligned[0]]
            valid = starts_well(data[earlier[-1] if len(earlier) else 0 :].decode())
            if valid is False:
                return np.append(earlier, aligned[0]), int(aligned[0])
            if valid:
                self._indent = None
        return ends, None


def _structure(data: bytes) -> tuple[Array, Array]:
    """The places and bytes of the brackets and commas outside strings. No string spans lines."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    at = np.flatnonzero(np.frombuffer(data.translate(_TOKENS), np.bool_))
    tokens = np.frombuffer(data, np.uint8)[at]
    quotes, breaks = tokens == ord('"'), tokens == ord("\n")
    count = np.cumsum(quotes)
    count -= np.maximum.accumulate(count * breaks)
    outside = (count & 1 == 0) & ~quotes & ~breaks
    return at[outside], tokens[outside]


def _located(data: bytes, ends: Array, line: int, done: float) -> RowTexts:
    texts = pc.ascii_ltrim(_segments(data, ends), _SPACE + ",")
    breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    lines = line + np.searchsorted(breaks, ends - pc.binary_length(texts).to_numpy())
    return RowTexts(pc.ascii_rtrim(texts, _SPACE + ","), lines, done)


def _segments(data: bytes, ends: Array) -> pa.LargeStringArray:
    offsets = pa.py_buffer(np.append(0, ends).astype(np.int64))
    return pa.LargeStringArray.from_buffers(len(ends), offsets, pa.py_buffer(data))


def _without(found: RowTexts, text: str) -> RowTexts:
    kept = pc.not_equal(found.texts, text)
    if not kept.false_count:
        return found
    lines = found.lines[kept.to_numpy(zero_copy_only=False)]
    return RowTexts(found.texts.filter(kept), lines, found.done)
