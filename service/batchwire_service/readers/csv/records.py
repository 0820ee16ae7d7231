"""A file as blocks of whole records, in which every quote either opens or closes a field.

Arrow and the `csv` module agree on such text. On any other they drop quotes or swallow rows.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from batchwire_service.readers.base import Context
from batchwire_service.readers.decoding import Block, count_lines
from batchwire_service.storage.base import SourceFile

# A line, and what is wrong with the row that starts there.
Fault = tuple[int, str]

_UNCLOSED = "a quote opens and does not close (if quotes are just text here, set quoting = false)"

# `max_row_size` is the limit, and the module has no setting for one reader.
csv.field_size_limit(2**31 - 1)


@dataclass
class Records:
    """A block of whole CSV records, not yet split into fields.

    Attributes:
        data: Ends in a line break. Blank lines stand for the records whose quotes do not close.
        width: The number of fields in a good row.
        faults: Those records. `good_rows` adds the ones of another width.
        empty: The first line of only empty fields, if `good_rows` has met one.
    """

    data: bytes
    delimiter: str
    line: int
    done: float = 1.0
    width: int = 0
    faults: list[Fault] = field(default_factory=list)
    empty: int | None = None

    def rows(self) -> Iterator[tuple[int, list[str], str]]:
        """Each record's first line, its fields and its text."""
        text, line, start = self.data.decode(), self.line, 0
        stream = io.StringIO(text, newline="")
        for cells in csv.reader(stream, delimiter=self.delimiter):
            record, start = text[start : stream.tell()], stream.tell()
            yield line, cells, record
            line += record.count("\n")

    @cached_property
    def good_rows(self) -> tuple[bytes, list[int]]:
        """Their text, without empty fields beyond the width, and their lines."""
        texts, lines, width = [], [], self.width
        for line, cells, text in self.rows():
            # Where there is one column, "" is how a null is written.
            stated = "".join(cells) if width > 1 else text.strip(" \t\r\n" + self.delimiter)
            if not stated.strip(" \t"):
                self.empty = self.empty or (line if len(cells) == width > 1 else None)
            elif len(cells) < width or "".join(cells[width:]).strip(' \t"'):
                self.faults.append((line, f"expected {width} fields but found {len(cells)}"))
            else:
                texts.append(text.rsplit(self.delimiter, len(cells) - width)[0] or '""')
                lines.append(line)
        return "\n".join([*texts, ""]).encode(), lines

    def line_of(self, row: int) -> int:
        return self.good_rows[1][row]

    def joined_line(self) -> int | None:
        """Where quotes make one record of several lines that each have a whole row's fields."""
        codes = np.frombuffer(self.data, np.uint8)
        quotes, marks = (np.flatnonzero(codes == ord(each)) for each in '"' + self.delimiter)
        for line, _, text in self.rows() if (quotes.searchsorted(marks) % 2).any() else ():
            counts = [each.count(self.delimiter) + 1 for each in text.rstrip("\n").split("\n")]
            if len(counts) > 1 and set(counts) == {self.width}:
                return line
        return None


def records(
    blocks: Iterable[Block], delimiter: str, file: SourceFile, context: Context
) -> Iterator[Records]:
    """Holds back a record that is still inside quotes, up to the largest size of a row."""
    held: list[bytes] = []
    start = 0
    for data, line, done in blocks:
        start = start if held else line
        data = with_literal_quotes(data, delimiter, context)
        held.append(data if data.endswith(b"\n") else data + b"\n")
        if len(held) == 1 or b'"' in data:
            whole, rest = cut(b"".join(held), delimiter, start, final=False)
            if whole.data:
                yield replace(whole, done=done)
            held = [rest] if rest else []
            start += count_lines(whole.data) if rest else 0
        where = f"{file}, line {start}, where a quote opens and may never close,"
        context.check_row(sum(map(len, held)), where)
    if held:
        yield cut(b"".join(held), delimiter, start, final=True)[0]


def with_literal_quotes(data: bytes, delimiter: str, context: Context) -> bytes:
    """Under `quoting = false`, quotes each field that has a quote in it."""
    if context.settings.quoting is not False:
        return data
    field = rb'(?<![^%s\r\n])[^"%s\r\n]*+"[^%s\r\n]*' % ((re.escape(delimiter.encode()),) * 3)
    return re.sub(field, lambda match: b'"%s"' % match[0].replace(b'"', b'""'), data)


def cut(data: bytes, delimiter: str, line: int, *, final: bool) -> tuple[Records, bytes]:
    """The whole records of some lines, and the unfinished one that follows them."""
    if b'"' not in data:
        return Records(data, delimiter, line), b""
    data = data.replace(b"\r\n", b"\n") if b"\r" in data else data
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    # A quote at position 0 wraps round to the final line break.
    beside = codes[np.concatenate([quotes[0::2] - 1, quotes[1::2] + 1])]
    if not np.isin(beside, [ord(delimiter), *b'"\r\n']).all() or (final and len(quotes) % 2):
        return _requoted(data, delimiter, line, final)
    end = len(data)
    while (before := quotes.searchsorted(end)) % 2:
        end = data.rfind(b"\n", 0, quotes[before - 1]) + 1
    return Records(data[:end], delimiter, line), data[end:]


def _requoted(data: bytes, delimiter: str, line: int, final: bool) -> tuple[Records, bytes]:
    """Drops spaces around quoted fields, and quotes the fields in which a quote is just text."""
    mark = re.escape(delimiter.encode())
    pad = b"[%s]*+" % b" \t".replace(delimiter.encode(), b"")
    opened = rb'"[^"]*+(?:""[^"]*+)*+'
    # A quote that does not close a field is text, unless it has run on into another line.
    plain = rb'(?!%s"[^"\n]*+(?:""[^"\n]*+)*+\n)([^%s\r\n]*+)' % (pad, mark)
    cell = re.compile(rb'(?:%s(%s")%s|%s)([%s\r\n])' % (pad, opened, pad, plain, mark))
    pieces, found, at, counted = [], Records(b"", delimiter, line), 0, 0
    while (quote := data.find(b'"', at)) >= 0:
        start = max(at, data.rfind(b"\n", at, quote) + 1)
        start = max(start, data.rfind(b"\r", start, quote) + 1)
        pieces.append(data[at:start])
        record, at = list[bytes](), start
        while match := cell.match(data, at):
            (quoted, text, end), at = match.groups(b""), match.end()
            record += [b'"%s"' % text.replace(b'"', b'""') if b'"' in text else quoted or text, end]
            if end in b"\r\n":
                break
        else:
            if not final and re.compile(pad + opened).fullmatch(data, at):
                return replace(found, data=b"".join(pieces)), data[start:]
            line, counted = line + data.count(b"\n", counted, at), at
            found.faults.append((line, _UNCLOSED))
            at = data.index(b"\n", at) + 1
            record = [b"\n" * data.count(b"\n", start, at)]
        pieces += record
    return replace(found, data=b"".join([*pieces, data[at:]])), b""
