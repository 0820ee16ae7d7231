"""A file as blocks of whole records, in which every quote either opens or closes a field."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt

from batchwire_service.readers.base import Context
from batchwire_service.readers.decoding import Block, count_lines
from batchwire_service.storage.base import SourceFile

Positions = npt.NDArray[np.intp]
# A line, and what is wrong with the row that starts there.
Fault = tuple[int, str]

_QUOTE, _LF, _CR = b'"\n\r'


@dataclass
class Records:
    """A block of whole CSV records, not yet split into fields.

    Attributes:
        data: Ends in a line break.
        faults: Records whose quotes do not close. Blank lines have taken their place.
    """

    data: bytes
    delimiter: str
    line: int
    done: float
    faults: list[Fault] = field(default_factory=list)

    @cached_property
    def codes(self) -> npt.NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def quotes(self) -> Positions:
        return np.flatnonzero(self.codes == _QUOTE) if b'"' in self.data else np.empty(0, np.intp)

    @cached_property
    def bounds(self) -> Positions:
        """Where each record starts, and the last ends."""
        ends = self.codes == _LF
        if b"\r" in self.data:
            ends[:-1] |= (self.codes[:-1] == _CR) & ~ends[1:]
        return np.concatenate([[0], self._unquoted(np.flatnonzero(ends)) + 1])

    @cached_property
    def delimiters(self) -> Positions:
        return self._unquoted(np.flatnonzero(self.codes == ord(self.delimiter)))

    def lines(self) -> Positions:
        """The line on which each record starts."""
        return self.line + np.flatnonzero(self.codes == _LF).searchsorted(self.bounds[:-1])

    def columns_at(self, positions: Positions) -> Positions:
        starts = self.bounds[self.bounds.searchsorted(positions, "right") - 1]
        return self.delimiters.searchsorted(positions) - self.delimiters.searchsorted(starts)

    def cells(self, index: int) -> list[bytes]:
        """One record's fields, with their quotes."""
        start, end = self.bounds[index : index + 2]
        first, last = self.delimiters.searchsorted([start, end])
        cuts = self.delimiters[first:last].tolist()
        spans = zip([start - 1, *cuts], [*cuts, end], strict=True)
        return [self.data[a + 1 : b].rstrip(b"\r\n") for a, b in spans]

    def has_regular_quotes(self) -> bool:
        if not len(self.quotes):
            return True
        # A quote at position 0 wraps round to the final line break.
        beside = np.concatenate([self.quotes[0::2] - 1, self.quotes[1::2] + 1])
        return bool(np.isin(self.codes[beside], [ord(self.delimiter), _QUOTE, _LF, _CR]).all())

    def _unquoted(self, positions: Positions) -> Positions:
        if not len(self.quotes):
            return positions
        outside: Positions = positions[self.quotes.searchsorted(positions) % 2 == 0]
        return outside


def records(
    blocks: Iterable[Block], delimiter: str, file: SourceFile, context: Context
) -> Iterator[Records]:
    """Holds back a record that is still inside quotes, up to the largest size of a row."""
    held: list[bytes] = []
    start = 0
    for data, line, done in blocks:
        data = data if data.endswith(b"\n") else data + b"\n"
        if not held:
            start = line
        held.append(data)
        if len(held) == 1 or b'"' in data:
            whole, rest = cut(b"".join(held), delimiter, start, done, final=False)
            if whole.data:
                yield whole
            held = [rest] if rest else []
            start += count_lines(whole.data) if rest else 0
        where = f"{file}, line {start}, where a quote opens and may never close,"
        context.check_row(sum(map(len, held)), where)
    if held:
        yield cut(b"".join(held), delimiter, start, 1.0, final=True)[0]


def cut(
    data: bytes, delimiter: str, line: int, done: float, *, final: bool
) -> tuple[Records, bytes]:
    """The whole records of some lines, and the unfinished one that follows them."""
    if b'"' in data and b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    found = Records(data, delimiter, line, done)
    if found.has_regular_quotes():
        if len(found.quotes) % 2 == 0:
            return found, b""
        if not final:
            end = found.bounds[-1]
            return Records(data[:end], delimiter, line, done), data[end:]
    whole, rest, faults = _requoted(data, delimiter, line, final)
    return Records(whole, delimiter, line, done, faults), rest


def _requoted(
    data: bytes, delimiter: str, line: int, final: bool
) -> tuple[bytes, bytes, list[Fault]]:
    """Drops spaces around quoted fields, and quotes the fields in which a quote is just text."""
    mark = re.escape(delimiter.encode())
    pad = b"[%s]*+" % b" \t".replace(delimiter.encode(), b"")
    quoted = re.compile(rb'%s("[^"]*+(?:""[^"]*+)*+(")?)%s' % (pad, pad))
    plain = re.compile(rb"[^%s\r\n]*+" % mark)
    enders = delimiter.encode() + b"\r\n"
    pieces: list[bytes] = []
    faults: list[Fault] = []
    at = counted = 0
    while (quote := data.find(b'"', at)) >= 0:
        start = max(at, data.rfind(b"\n", at, quote) + 1)
        start = max(start, data.rfind(b"\r", start, quote) + 1)
        pieces.append(data[at:start])
        at = start
        record: list[bytes] = []
        while not record or data[at - 1] not in b"\r\n":
            match = quoted.match(data, at)
            if match and match[2] and data[match.end()] in enders:
                cell, end = match[1], match.end()
            elif match and not match[2] and not final:
                return b"".join(pieces), data[start:], faults
            elif match and b"\n" in match[1]:
                line, counted = line + data.count(b"\n", counted, at), at
                faults.append((line, "a quote opens and does not close"))
                at = data.index(b"\n", at) + 1
                record = [b"\n" * data.count(b"\n", start, at)]
                break
            else:
                end = match.end() if (match := plain.match(data, at)) else at
                cell = data[at:end]
                cell = b'"%s"' % cell.replace(b'"', b'""') if b'"' in cell else cell
            record.append(cell + data[end : end + 1])
            at = end + 1
        pieces += record
    return b"".join([*pieces, data[at:]]), b"", faults
