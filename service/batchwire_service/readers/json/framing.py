"""Cutting a file into the text of each row."""

import json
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
from batchwire_service.readers.json.syntax import ran_out
from batchwire_service.storage.base import SourceFile

_HEAD_BYTES = 2**16
_GAP = re.compile(r"[ \t\r\n,]*")
# No string spans lines.
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[][{},]')
# It only finds where a value ends, so it leaves numbers as they are.
_SCANNER = json.JSONDecoder(parse_int=len, parse_float=len)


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
    in_array: bool = False
    unclosed: int | None = None

    def part(self, start: int, count: int) -> "RowTexts":
        lines = self.lines[start : start + count]
        return RowTexts(self.texts.slice(start, count), lines, self.done)


def rows(file: SourceFile, context: Context, size: int) -> Iterator[RowTexts]:
    """A file's rows, in blocks of about `size` bytes."""
    head = b""
    for start in decoding.utf8(file, context, _HEAD_BYTES):
        head = head + start.data if head.strip() else start.data
        if len(head.lstrip()) >= _HEAD_BYTES // 2:
            break
    blocks = _lines(file, context, size) if _is_lines(head) else _values(file, context, size, head)
    for block in blocks:
        context.tick()
        if len(block.texts):
            sizes = pc.binary_length(block.texts).to_numpy()
            context.check_row(int(sizes.max()), f"{file}, line {block.lines[sizes.argmax()]},")
        yield block


def _is_lines(head: bytes) -> bool:
    """Whether a file is JSON Lines, by most of its first lines, since one may be damaged."""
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
        offsets = pa.py_buffer(np.append(0, ends).astype(np.int64))
        texts = pa.LargeStringArray.from_buffers(len(ends), offsets, pa.py_buffer(data))
        texts = pc.ascii_trim(texts, " \t\r\n")
        kept = np.flatnonzero(pc.binary_length(texts).to_numpy())
        yield RowTexts(texts.take(kept) if len(kept) < len(texts) else texts, line + kept, done)


def _values(file: SourceFile, context: Context, size: int, head: bytes) -> Iterator[RowTexts]:
    """The rows of a file that is not JSON Lines: an array's items, or objects that span lines."""
    in_array = opening = unclosed = head.lstrip().startswith(b"[")
    first = re.match(rb"\s*?(?:\[\s*?\n)?([ \t]*){", head)
    row_start = f"\n{first[1].decode()}{{" if first else None
    held, line, enough = "", 1, 0
    for block in chain(decoding.utf8(file, context, size), [None]):
        held += block.data.decode() if block else ""
        if opening and "[" in held:
            held, opening = held.replace("[", " ", 1), False
        # A long row is scanned again only when it has doubled.
        if block and len(held) < enough:
            continue
        texts, lines, at = [], [], 0
        while (start := gap.end() if (gap := _GAP.match(held, at)) else at) < len(held):
            line, at = line + held.count("\n", at, start), start
            end, is_damaged = _scan(held, start)
            if end and row_start and row_start in held[start:end]:
                row_start = None
            end = end or _end(held, start, row_start if is_damaged else None)
            if end is None and block:
                break
            text = held[start:end].rstrip(" \t\r\n,")
            # The array's own bracket may have closed a row that lacks one.
            if end is None or text == "]" or text[0] + text[-1] == "{]":
                unclosed = False
                # Skipping a row that has swallowed others would lose them uncounted.
                if is_damaged and re.search(r"[,}]\s*{", text):
                    raise DataError(
                        f"{file}, line {line}: a bracket or quote is not closed, so the rows after "
                        "it cannot be told apart. Correct it."
                    )
            if text != "]":
                texts.append(text)
                lines.append(line)
            line, at = line + text.count("\n"), start + len(text)
        held = held[at:]
        context.check_row(len(held), f"{file}, line {line},")
        enough = min(2 * len(held), context.settings.max_row_size)
        found = pa.array(texts, pa.large_string()), np.array(lines), block.done if block else 1.0
        yield RowTexts(*found, in_array, line if unclosed and not block else None)


def _scan(text: str, start: int) -> tuple[int | None, bool]:
    """The end of the object or list at `start`, or None and whether more text cannot mend it."""
    try:
        return _SCANNER.raw_decode(text, start)[1] if text[start] in "{[" else None, False
    except (json.JSONDecodeError, RecursionError) as error:
        return None, isinstance(error, json.JSONDecodeError) and not ran_out(error)


def _end(text: str, start: int, row_start: str | None) -> int | None:
    """Where a damaged row ends: its brackets close, or a line starts as the first row does."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if depth and row_start and text.endswith(row_start, start, token.end()):
            return token.start()
        if token[0] == "]" and not depth:
            return max(token.start(), start + 1)
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth <= 0 and token[0] in "{}[],":
            return token.end()
    return None
