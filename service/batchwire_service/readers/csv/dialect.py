"""Finding a file's delimiter, header and way of writing text, from its first lines."""

import logging
import re
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from batchwire_service.core.errors import DataError, LimitError
from batchwire_service.readers.base import MAX_COLUMNS, Context
from batchwire_service.readers.csv import escapes, non_rows
from batchwire_service.readers.csv.records import Records, cut
from batchwire_service.readers.csv.syntax import ESCAPED_NULL, Syntax
from batchwire_service.readers.csv.values import SPACES, is_data
from batchwire_service.readers.decoding import Block, lines
from batchwire_service.readers.strays import NULLS
from batchwire_service.storage.base import SourceFile

log = logging.getLogger(__name__)

# In a tie the first wins, since it is the least likely to be part of a value.
_DELIMITERS = "\t;,|"
# For a file of one column, in which commas are text.
_NO_DELIMITER = "\x1f"
_HEAD_BYTES, _HEAD_ROWS = 2**18, 100
_SEP_LINE = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*\r?\n', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """How one CSV file is laid out.

    Attributes:
        names: One for each field of a row; None for a row index. Further fields must be empty.
        line: The line on which the header, or else the first row, starts.
        has_escaped_nulls: The first rows have `\\N`, so the writer may escape text too.
        units_line: The line of a row of units below the header, if there is one.
    """

    syntax: Syntax
    names: list[str | None]
    line: int
    has_header: bool
    has_escaped_nulls: bool
    units_line: int | None


class _FirstRecord(NamedTuple):
    """One of a file's first records.

    Attributes:
        cells: The values, trimmed, and without the empty ones at the end.
        text: The record in the standard form.
    """

    line: int
    width: int
    cells: list[str]
    text: str

    def bare(self, delimiter: str) -> list[str | None]:
        """Each field as it is written, or None if it is in quotes."""
        written = '"'.join(self.text.split('"')[::2]).rstrip("\r\n").split(delimiter)
        return [None if '"' in field else field for field in written]


def lines_from(
    first: int, file: SourceFile, context: Context, size: int
) -> Generator[Block, None, None]:
    """A file's blocks of lines, from the line numbered `first`."""
    for data, line, done in lines(file, context, size):
        if line < first:
            *skipped, data = data.split(b"\n", first - line)
            line += len(skipped)
        if data and line >= first:
            yield Block(data, line, done)


def detect(file: SourceFile, context: Context) -> Dialect:
    settings = context.settings
    head, line, whole = _head(file, context)
    delimiter = settings.delimiter
    if declared := _SEP_LINE.match(head):
        delimiter = delimiter or declared[1].decode()
        head, line = head[declared.end() :], line + 1
    if delimiter and (not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise DataError(
            f"Cannot split {file} at {delimiter!r}. The dataset setting `delimiter` must be an "
            "ASCII character other than a quote or a line break."
        )

    nulls = ("",) if settings.escape is False else ("", ESCAPED_NULL)

    def cut_at(mark: str) -> Records:
        syntax = Syntax(mark, settings.quoting is not False, bool(settings.escape), nulls=nulls)
        found, _ = cut(head, syntax, line, final=whole)
        return found if found.data.strip() else cut(head, syntax, line, final=True)[0]

    blocks = {mark: cut_at(mark) for mark in delimiter or _DELIMITERS}
    tried = {mark: _rows(block, head, file) for mark, block in blocks.items()}
    if delimiter is None:
        delimiter = max(tried, key=lambda mark: _fit(tried[mark]))
        if not _fit(tried[delimiter])[0] or _is_one_column(tried[delimiter], delimiter):
            delimiter = _NO_DELIMITER
            blocks[delimiter] = cut_at(delimiter)
            tried[delimiter] = _rows(blocks[delimiter], head, file)
    block, rows = blocks[delimiter], tried[delimiter]
    has_escaped_nulls = any(
        ESCAPED_NULL in row.cells and ESCAPED_NULL in row.bare(delimiter) for row in rows
    )
    if settings.escape is None:
        # Escapes would otherwise show as some other fault of the layout.
        escapes.check(block, file, has_escaped_nulls=has_escaped_nulls)
    if settings.skip_lines is None:
        rows = _below_titles(rows, settings.header not in (None, True), file)
        if settings.header is None and _is_above_header(rows):
            raise DataError(
                f"{file}, line {rows[0].line}, looks like a title above the header. If it is, set "
                f"the dataset setting `skip_lines` to {rows[1].line - 1}. If it is the header, set "
                "`header` to true."
            )
    line = rows[0].line if rows else line
    has_header = bool(rows) and settings.header in (None, True)
    names: list[str | None] = []
    if isinstance(settings.header, list):
        names = list(settings.header)
    elif rows and not has_header:
        width = max(len(row.cells) for row in rows if row.width == rows[0].width)
        names = [f"column_{i}" for i in range(width)]
    elif rows and settings.header is None and _lacks_header(rows):
        raise DataError(
            f"{file}, line {line}, looks like data, not a header: {', '.join(rows[0].cells)[:80]}. "
            "Set the dataset setting `header` to false or a list of names if it is data, "
            "or to true if it is the header."
        )
    elif rows:
        names = _names(rows)
    syntax = _with_habits(block, rows, names, has_header)
    body = [row.cells for row in rows[1:]] if has_header and len(names) > 1 else []
    units_line = rows[1].line if body and non_rows.are_units(body[0], body[1:]) else None
    return Dialect(syntax, names, line, has_header, has_escaped_nulls, units_line)


def _with_habits(
    block: Records, rows: list[_FirstRecord], names: list[str | None], has_header: bool
) -> Syntax:
    """Adds to a block's syntax what its rows show of how the writer pads and quotes."""
    written = [(row.cells, row.bare(block.syntax.delimiter)) for row in rows]
    header = written[0][1][: len(names)] if has_header else []
    columns = [
        [(cells[i], bare[i]) for cells, bare in written[has_header:] if i < len(cells)]
        for i, name in enumerate(names)
        if name
    ]
    stated = [[pair for pair in each if pair[0] and pair[0] not in NULLS] for each in columns]
    numbers: list[str | None] = []
    words: list[tuple[str, str | None]] = []
    for column in stated:
        if all(is_data(cell) for cell, _ in column):
            numbers += [bare for _, bare in column]
        else:
            words += column
    # A writer that quotes even plain words marks a null by leaving it unquoted, as R does NA.
    quotes_text = all(bare is None for _, bare in words) and (
        any(cell.isalnum() for cell, _ in words) or set(header) == {None}
    )
    quotes_all = bool(numbers) and all(bare is None for each in columns for _, bare in each)
    return replace(
        block.syntax,
        is_padded=block.had_padding or _are_padded(header) or _are_padded(numbers),
        nulls=block.syntax.nulls + (("NA", "NULL") if quotes_text else ()),
        quotes_nulls=quotes_all or len(names) == 1,
    )


def _are_padded(fields: list[str | None]) -> bool:
    """Whether at least half of some names or numbers, which own no spaces, have spaces around."""
    padded = sum(field != field.strip(SPACES) for field in fields if field)
    return 2 * padded >= len(fields) > 0


def _head(file: SourceFile, context: Context) -> tuple[bytes, int, bool]:
    """A file's first lines, the number of the first, and whether they are the whole file."""
    first, head = (context.settings.skip_lines or 0) + 1, b""
    with closing(lines_from(first, file, context, _HEAD_BYTES)) as blocks:
        for data, line, _ in blocks:
            if len(head) >= _HEAD_BYTES // 2 and head.count(b"\n") > 2:
                return head, first, False
            head, first = (head + data, first) if head.strip() else (data, line)
    return head if head.endswith(b"\n") else head + b"\n", first, True


def _rows(found: Records, head: bytes, file: SourceFile) -> list[_FirstRecord]:
    """The first records that are not blank. `found` was cut from `head`."""
    rows: list[_FirstRecord] = []
    delimiter = found.syntax.delimiter
    for number, fields, text in found.rows():
        if not rows and len(fields) > MAX_COLUMNS:
            raise LimitError(
                f"{file} has over {MAX_COLUMNS:,} columns. "
                "Store them as one list, in a format such as Parquet or npy."
            )
        cells = [cell.strip(SPACES) for cell in fields[: MAX_COLUMNS + 1]]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_FirstRecord(number, len(fields), cells, text))
        if len(rows) == _HEAD_ROWS:
            break
    if found.faults and (not rows or found.faults[0][0] < rows[0].line):
        # The first row must not pass for the header because the header is broken.
        cells = head.split(b"\n")[found.faults[0][0] - found.line].decode().split(delimiter)
        rows.insert(0, _FirstRecord(found.faults[0][0], len(cells), cells, delimiter * len(cells)))
    return rows


def _fit(rows: list[_FirstRecord]) -> tuple[float, int]:
    """Scores a delimiter: the share of rows that are as wide as the header, and that width."""
    body = rows[_count_titles(rows) :]
    if not body or body[0].width == 1:
        return 0, 0
    # Fields that hold another delimiter and look like data have been cut in the wrong places.
    torn = any(";" in cell or "\t" in cell for cell in body[0].cells)
    share = sum(row.width == body[0].width for row in body) / len(rows)
    return share, 0 if torn else body[0].width


def _is_one_column(rows: list[_FirstRecord], delimiter: str) -> bool:
    """Whether the file has one column, whose values happen to contain the delimiter."""
    if rows[0].width > 1:
        return False
    body = rows[_count_titles(rows) :]
    return (
        (len(body) == 1 and len(rows) > 2)
        or sum(row.width == body[0].width for row in body) < 0.7 * len(body)
        or (any(row.width == 1 for row in body) and len(body) < 5)
        or (delimiter == "," and all(is_data(",".join(row.cells)) for row in rows[1:]))
    )


def _count_titles(rows: list[_FirstRecord]) -> int:
    """Counts the rows above the header: comments, lone cells, and short rows set apart."""
    if not rows:
        return 0
    counts = Counter(len(row.cells) for row in rows)
    usual = max(counts, key=lambda count: (counts[count], count))
    if usual == 1:
        return 0
    for index, row in enumerate(rows):
        if len(row.cells) >= usual:
            short = [other for other in rows[:index] if len(other.cells) > 1]
            named = not any(map(is_data, row.cells))
            apart = index > 0 and row.line > rows[index - 1].line + 1
            for other in short:
                narrow = 2 * len(other.cells) <= usual
                if not other.cells[0].startswith("#") and not (named and (apart or narrow)):
                    return rows.index(other)
            return index
    return 0


def _below_titles(rows: list[_FirstRecord], headless: bool, file: SourceFile) -> list[_FirstRecord]:
    """Drops the titles from `rows`, and logs that.

    In a `headless` file, a line that has every field, some empty, may be the first row instead.
    """
    count = _count_titles(rows)
    for index, row in enumerate(rows[:count] if headless else ()):
        stated = [i for i, cell in enumerate(row.cells) if cell and cell not in NULLS]
        words = [i for i in stated if not is_data(row.cells[i])]
        titled = row.cells[0].startswith("#") or rows[count].line - row.line > count - index
        if row.width == rows[count].width and not (
            words and (titled or any(_has_data(rows[count:], i) for i in words))
        ):
            count = index
            break
    if count:
        log.warning(
            f"Leaving out what is above line {rows[count].line} of {file} as a title: "
            f"{', '.join(rows[0].cells)[:80]!r}. The dataset setting `skip_lines` says how many "
            "lines to leave out, and 0 keeps all."
        )
    return rows[count:]


def _has_data(rows: list[_FirstRecord], column: int) -> bool:
    return any(column < len(row.cells) and is_data(row.cells[column]) for row in rows[:9])


def _is_above_header(rows: list[_FirstRecord]) -> bool:
    """Whether the first row is a title: it has gaps, the second has words, and numbers follow."""
    if len(rows) < 3:
        return False
    first, second = rows[0].cells, rows[1].cells
    gapped = "" in first[1:] or len(first) < len(second)
    named = all(cell and cell not in NULLS and not is_data(cell) for cell in second[1:])
    return gapped and named and any(_has_data(rows[2:], i) for i in range(1, len(second)))


def _lacks_header(rows: list[_FirstRecord]) -> bool:
    """Whether the first row is data: it has numbers or dates wherever the next rows do."""
    first = rows[0].cells
    if not first[0] and first[1:] == [str(i) for i in range(len(first) - 1)]:
        return False
    if all(is_data(cell) for cell in first if cell):
        return True
    above_data = [c for i, c in enumerate(first) if c and c != "NA" and _has_data(rows[1:], i)]
    return bool(above_data) and all(map(is_data, above_data))


def _names(rows: list[_FirstRecord]) -> list[str | None]:
    """The names of the columns, with None for an unnamed first column of row numbers."""
    header, *body = rows
    width = max(len(row.cells) for row in rows if row.width == header.width)
    cells = [cell.replace("\r\n", "\n") for cell in header.cells]
    cells += [""] * (width - len(header.cells))
    names: list[str | None] = [cell or f"column_{i}" for i, cell in enumerate(cells)]
    if cells[0] in ("", "Unnamed: 0") and all(re.fullmatch(r"\d*", r.cells[0]) for r in body):
        names[0] = None
    return names
