"""A file as blocks of whole records, in which every quote either opens or closes a field.

Arrow and the `csv` module agree on such text. On any other they drop quotes or swallow rows.
"""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_service.readers.base import Context
from batchwire_service.readers.csv.syntax import Syntax
from batchwire_service.readers.decoding import Block, count_lines
from batchwire_service.storage.base import SourceFile

# A line, and what is wrong with the row that starts there.
Fault = tuple[int, str]

_LITERAL = "(if quotes are just text here, set quoting = false)"
_UNCLOSED = f"a quote opens and does not close {_LITERAL}"

# `max_row_size` is the limit, and the module has no setting for one reader.
csv.field_size_limit(2**31 - 1)


@dataclass
class Records:
    """A block of whole CSV records, not yet split into fields.

    Attributes:
        data: The records, ending in a line break. Blank lines stand in for those in `faults`.
        line: The number of the first line in the file.
        done: The share of the file that has been read with this block.
        width: The number of fields in a good row.
        faults: The records that are no rows. `good_rows` adds those of another width.
        empty: The first line of a whole row of empty fields, if `good_rows` has met one.
        unfilled: The lines of all records of only empty fields that `good_rows` has met.
        escaped: The first line that is well formed only if a backslash escapes a quote.
        had_padding: Spaces were dropped from outside a field's quotes.
        added_breaks: By a record's line, the line breaks that the file has only as escapes.
    """

    data: bytes
    syntax: Syntax
    line: int
    done: float = 1.0
    width: int = 0
    faults: list[Fault] = field(default_factory=list)
    empty: int | None = None
    unfilled: Sequence[int] = ()
    escaped: int | None = None
    had_padding: bool = False
    added_breaks: dict[int, int] = field(default_factory=dict)

    def rows(self) -> Iterator[tuple[int, list[str], str]]:
        """Each record's first line, its fields and its text."""
        text, line, start = self.data.decode(), self.line, 0
        stream = io.StringIO(text, newline="")
        for cells in csv.reader(stream, delimiter=self.syntax.delimiter):
            record, start = text[start : stream.tell()], stream.tell()
            yield line, cells, record
            line += record.count("\n") - self.added_breaks.get(line, 0)

    def reject(self, problems: Mapping[int, str]) -> None:
        """Moves the records that start on the lines in `problems` from `data` to `faults`."""
        texts = []
        for line, _, text in self.rows():
            if line in problems and text.strip():
                self.faults.append((line, problems[line]))
                texts.append("\n" * (text.count("\n") - self.added_breaks.pop(line, 0)))
            else:
                texts.append(text)
        self.data = "".join(texts).encode()

    @cached_property
    def good_rows(self) -> tuple[bytes, list[int]]:
        """The text of the rows that have the right width and are not blank, and the line of each.

        Empty fields beyond the width are cut off.
        """
        texts, lines, width, delimiter = [], [], self.width, self.syntax.delimiter
        self.unfilled = unfilled = list[int]()
        for line, cells, text in self.rows():
            # Where there is one column, "" is how a null is written.
            if not text.strip(" \t\r\n" + delimiter) or (width > 1 and not any(cells)):
                self.empty = self.empty or (line if len(cells) == width > 1 else None)
                unfilled += [line] * (len(cells) > 1)
            elif len(cells) < width or "".join(cells[width:]).strip(' \t"'):
                problem = f"expected {width} fields but found {len(cells)}"
                if breaks := text.rstrip("\n").count("\n") - self.added_breaks.get(line, 0):
                    problem += f", in {breaks + 1} lines that quotes join {_LITERAL}"
                self.faults.append((line, problem))
            else:
                texts.append(text.rsplit(delimiter, len(cells) - width)[0] or '""')
                lines.append(line)
        return "\n".join([*texts, ""]).encode(), lines

    def line_of(self, row: int) -> int:
        return self.good_rows[1][row]

    def numbers(self, rows: int) -> tuple[Indices, int]:
        """Which of the block's records each of its good `rows` is, and how many records it has."""
        gaps = sorted([*self.unfilled, *(line for line, _ in self.faults)])
        numbers = np.arange(rows)
        if gaps:
            numbers += np.searchsorted(gaps, self.good_rows[1])
        return numbers, rows + len(gaps)

    def joined_line(self) -> int | None:
        """The first line where quotes join several lines that each have a whole row's fields."""
        codes, delimiter = np.frombuffer(self.data, np.uint8), self.syntax.delimiter
        quotes, marks = (np.flatnonzero(codes == ord(each)) for each in '"' + delimiter)
        for line, _, text in self.rows() if (quotes.searchsorted(marks) % 2).any() else ():
            counts = [each.count(delimiter) + 1 for each in text.rstrip("\n").split("\n")]
            if len(counts) > 1 and set(counts) == {self.width}:
                return line
        return None


def records(
    blocks: Iterable[Block], syntax: Syntax, file: SourceFile, context: Context
) -> Iterator[Records]:
    """Joins blocks of lines into blocks of records. A record may take up to `max_row_size`."""
    held: list[bytes] = []
    start = 0
    for data, line, done in blocks:
        start = start if held else line
        held.append(data if data.endswith(b"\n") else data + b"\n")
        if len(held) == 1 or b'"' in data or not syntax.quoting:
            joined = b"".join(held)
            whole, rest = cut(joined, syntax, start, final=False)
            if whole.data:
                yield replace(whole, done=done)
            held = [rest] if rest else []
            start += count_lines(joined) - count_lines(rest) if rest else 0
        where = f"{file}, line {start}, where a quote opens and may never close,"
        context.check_row(sum(map(len, held)), where)
    if held:
        yield cut(b"".join(held), syntax, start, final=True)[0]


def cut(data: bytes, syntax: Syntax, line: int, *, final: bool) -> tuple[Records, bytes]:
    """Divides lines into their whole records and, unless they are `final`, an unfinished one."""
    if syntax.escape and (b"\\" in data or not syntax.quoting):
        return _rewritten(data, syntax, line, final)
    if b'"' not in data:
        return Records(data, syntax, line), b""
    if not syntax.quoting:
        return Records(syntax.with_literal_quotes(data), syntax, line), b""
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    # A quote at position 0 wraps round to the final line break.
    beside = codes[np.concatenate([quotes[0::2] - 1, quotes[1::2] + 1])]
    if not np.isin(beside, [ord(syntax.delimiter), *b'"\r\n']).all() or (final and len(quotes) % 2):
        return _rewritten(data, syntax, line, final)
    end = len(data)
    while (before := quotes.searchsorted(end)) % 2:
        end = data.rfind(b"\n", 0, quotes[before - 1]) + 1
    return Records(data[:end], syntax, line), data[end:]


def _rewritten(data: bytes, syntax: Syntax, line: int, final: bool) -> tuple[Records, bytes]:
    """The slow path of `cut`, which rewrites field by field each record that has a quote."""
    pieces, found, at, counted = [], Records(b"", syntax, line), 0, 0
    # By position, the lines of the records that may have been cut short at an escaped quote.
    suspects: dict[int, int] = {}
    while special := syntax.special.search(data, at):
        start = max(at, data.rfind(b"\n", at, special.start()) + 1)
        start = max(start, data.rfind(b"\r", start, special.start()) + 1)
        pieces.append(data[at:start])
        line, counted = line + data.count(b"\n", counted, start), start
        fields, at, is_regular = [], start, True
        while match := syntax.field.match(data, at):
            at = match.end()
            fields.append(syntax.standard(match))
            if fields[-1] != match[0] and not syntax.escape:
                is_regular &= match["bare"] is None
                found.had_padding |= match["bare"] is None
            if match["end"] in b"\r\n":
                break
        else:
            if not final and syntax.unfinished.fullmatch(data, at):
                return replace(found, data=b"".join(pieces)), data[start:]
            found.faults.append((line + data.count(b"\n", start, at), _UNCLOSED))
            at, is_regular = data.index(b"\n", at) + 1, False
            fields = [b"\n" * data.count(b"\n", start, at)]
        pieces.append(record := b"".join(fields))
        if added := record.count(b"\n") - data.count(b"\n", start, at):
            found.added_breaks[line] = added
        if match is None or data.find(b'\\"', start, at) >= 0:
            suspects[start] = line
        if not (is_regular or found.escaped or syntax.escape):
            escaped = (n for place, n in suspects.items() if syntax.reads_as_escaped(data, place))
            found.escaped, suspects = next(escaped, None), {}
    return replace(found, data=b"".join([*pieces, data[at:]])), b""
