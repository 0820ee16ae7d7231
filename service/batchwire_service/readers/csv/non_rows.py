"""The records that are no data: a repeated header, units, and totals or notes at the end."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_service.readers.csv import values
from batchwire_service.readers.csv.fields import split
from batchwire_service.readers.csv.records import Records
from batchwire_service.readers.csv.values import SPACES, TEXT, Notation
from batchwire_service.readers.decoding import count_lines
from batchwire_service.readers.strays import NULLS

# Blocks are held back until this much follows them, and this many last rows are looked at.
_TAIL_BYTES, _TAIL_ROWS = 2**12, 16
_LABEL = re.compile(
    r"\W*((\w+ |sub)?tota(l|ls|le|al|les)(\W+\w+){,2}|sum(me?a?)?|somme|all|overall|gesamt\w*"
    r"|ergebnis|razem|итого|всего|合计|合計|总计|総計|합계)\W*",
    re.IGNORECASE,
)
_UNITS = SPACES + "$€£¥%"
_MARKS = ".,"
_IF_DATA = " (if it is data, move it higher up)"
_ABSENT = {"", "-", "--", "?", ".", "..", *NULLS}


@dataclass
class _Sum:
    """A column's numbers so far, beside the number that a later row may give as their total."""

    claimed: float
    total: float = 0
    terms: int = 0
    has_negatives: bool = False
    has_fractions: bool = False

    def add(self, numbers: pa.Array) -> None:
        found = numbers.drop_null().to_numpy()
        with np.errstate(all="ignore"):
            self.total += float(found.sum())
        self.terms += int(np.count_nonzero(found))
        self.has_negatives |= bool((found < 0).any())
        self.has_fractions |= bool((found != np.trunc(found)).any())

    @property
    def agrees(self) -> bool:
        # A spreadsheet saves fractions rounded, and adds them unrounded.
        return math.isclose(self.claimed, self.total, rel_tol=0.01 * self.has_fractions)

    @property
    def is_exact(self) -> bool:
        return math.isclose(self.claimed, self.total)

    @property
    def is_beyond_chance(self) -> bool:
        return self.agrees and self.terms > 2 and not self.has_negatives


def reject_header(block: Records, header: str) -> None:
    """Rejects each record that repeats the header, as joining files leaves."""
    header = header.rstrip("\r\n")
    if block.width > 1 and header.encode() in block.data:
        lines = (n for n, _, text in block.rows() if text.strip("\ufeff\r\n") == header)
        block.reject(dict.fromkeys(lines, "the row repeats the header"))


def are_units(first: list[str], below: list[list[str]]) -> bool:
    """Whether a file's first row has no number, and words such as "kg" above columns of numbers."""

    def has_only_numbers(column: int) -> bool:
        cells = [row[column] for row in below if column < len(row) and row[column] not in _ABSENT]
        return len(cells) > 2 and all(map(values.is_data, cells))

    if any(map(values.is_data, first)):
        return False
    stated = [column for column, cell in enumerate(first) if cell not in _ABSENT]
    return sum(map(has_only_numbers, stated)) >= min(2, len(stated)) > 0


def checked(blocks: Iterable[Records], again: Callable[[], Iterable[Records]]) -> Iterator[Records]:
    """Passes on a file's blocks, with any totals and notes at its end rejected.

    `again` gives the blocks once more, for the rare file whose columns must be added up.
    """
    held: deque[Records] = deque()
    sizes: deque[int] = deque()
    for block in blocks:
        held.append(block)
        sizes.append(len(_without_blank_end(block)))
        while sum(sizes) - sizes[0] >= _TAIL_BYTES:
            sizes.popleft()
            yield held.popleft()
    problems = _footer(_tail(held), again) if held and held[0].width > 1 else {}
    for block in held:
        if problems:
            block.reject(problems)
        yield block


def _without_blank_end(block: Records) -> bytes:
    return block.data.rstrip(b" \t\r\n" + block.syntax.delimiter.encode())


def _tail(blocks: Sequence[Records]) -> Records:
    """The last few records of `blocks`, as one block."""
    added = {line: count for block in blocks for line, count in block.added_breaks.items()}
    data = b"".join(block.data for block in blocks)
    whole = replace(blocks[0], data=data, faults=[], added_breaks=added)
    start = len(_without_blank_end(whole))
    count = quotes = 0
    while start and (count < _TAIL_ROWS or quotes % 2 or added):
        start, end = data.rfind(b"\n", 0, start - 1) + 1, start
        quotes += data.count(b'"', start, end)
        count += quotes % 2 == 0
    return replace(whole, data=data[start:], line=whole.line + count_lines(data[:start]))


def _footer(tail: Records, again: Callable[[], Iterable[Records]]) -> dict[int, str]:
    """What is wrong with each of a file's last records that is no data, by its line."""
    rows, follows_blank, was_blank = [], [], False
    for line, fields, _ in tail.rows():
        cells = [cell.strip(SPACES) for cell in fields]
        if any(cells):
            rows.append((line, cells))
            follows_blank.append(was_blank)
        was_blank = not any(cells)
    end = len(rows)
    while end and not any(rows[end - 1][1][1:]) and not values.is_data(rows[end - 1][1][0]):
        end -= 1
    if not end:
        return {}
    problems = {}
    line, cells = rows[end - 1]
    above = [cells for _, cells in rows[: end - 1]]
    if len(cells) >= tail.width and _is_totals(line, cells[: tail.width], above, again):
        problems[line] = f"the row holds the totals of the rows above it{_IF_DATA}"
    if problems or (any(follows_blank[end : end + 1]) and not any(follows_blank[:end])):
        problems |= {line: f"the row is a note below the table{_IF_DATA}" for line, _ in rows[end:]}
    return problems


def _is_totals(
    line: int, cells: list[str], above: list[list[str]], again: Callable[[], Iterable[Records]]
) -> bool:
    """Whether a row's numbers are the sums of the rows above it.

    With a label such as "Total", half must be, since the others may be means. A sum of one term is
    no evidence, as among labels of 0 and 1. With no label all must be, and one exactly, since each
    number of a doubling series is nearly the sum of those before it.
    """
    is_labelled = any(map(_LABEL.fullmatch, cells))
    least = 1 if "" in cells else 2
    if not is_labelled and _count_large(cells, above) < least:
        return False
    for sums in _sums(line, cells, again()):
        agreeing = [each for each in sums if each.agrees]
        if is_labelled:
            if 2 * len(agreeing) >= len(sums) and any(each.terms > 1 for each in agreeing):
                return True
        elif agreeing == sums:
            telling = [each for each in sums if each.is_beyond_chance]
            if len(telling) >= least and any(each.is_exact for each in telling):
                return True
    return False


def _count_large(cells: list[str], above: list[list[str]]) -> int:
    """How many of a row's numbers are large enough to be totals, judged by a few rows above it.

    This spares nearly every file a second pass. It gives 0 if any number is too small.
    """
    count = 0
    for column, cell in enumerate(cells):
        if (claimed := _digits(cell)) is not None:
            near = [_digits(row[column]) or 0 for row in above if column < len(row)]
            if min(near, default=0) >= 0 and claimed < 0.98 * sum(near):
                return 0
            count += claimed > max(near, default=0)
    return count


def _digits(cell: str) -> float | None:
    """A rough value of a number. A comma is decimal unless three digits follow it."""
    try:
        return float(re.sub(r",(?=\d{3}\b)", "", cell.strip(_UNITS)).replace(",", "."))
    except ValueError:
        return None


def _sums(line: int, cells: list[str], blocks: Iterable[Records]) -> list[list[_Sum]]:
    """For each decimal mark, the sum above `line` of each column in which `cells` has a number."""
    sums = {
        (mark, column): _Sum(claimed)
        for mark in _MARKS
        for column, claimed in enumerate(_numbers(pa.array(cells), mark).to_pylist())
        if claimed is not None
    }
    wanted = {column: TEXT for _, column in sums}
    for block in blocks if wanted else ():
        if block.line + count_lines(block.data) > line:
            above = "".join(text for number, _, text in block.rows() if number < line)
            block = replace(block, data=above.encode(), faults=[])
        columns = split(block, wanted).columns
        for (mark, column), each in sums.items():
            each.add(_numbers(columns[column], mark))
    return [[each for (own, _), each in sums.items() if own == mark] for mark in _MARKS]


def _numbers(text: pa.Array, mark: str) -> pa.Array:
    return values.convert(pc.utf8_trim(text, _UNITS), Notation(pa.float64(), mark))
