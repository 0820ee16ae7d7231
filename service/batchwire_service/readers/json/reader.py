"""The JSON reader. It guesses each file's schema from a sample, and revises it at most once."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import LimitError, file_errors
from batchwire_service.readers.base import (
    MAX_COLUMNS,
    Chunk,
    Context,
    Part,
    Reader,
    SchemaRevisedError,
    numbered,
)
from batchwire_service.readers.decoding import BLOCK_BYTES
from batchwire_service.readers.evidence import UndecidedError
from batchwire_service.readers.json import fast, framing, orient, syntax
from batchwire_service.readers.json.framing import RowTexts
from batchwire_service.readers.json.inference import TOO_DEEP, Path, Shape, TooLargeError
from batchwire_service.readers.strays import Strays
from batchwire_service.storage.base import SourceFile

SAMPLE_ROWS = 500
_SAMPLE_BYTES = 2**17
# Rows that Arrow refuses are offered again in pieces of this size, so one bad row costs little.
_RETRY_BYTES = 2**16
# A key that a row lacks still takes a cell, so sparse rows can be far larger than their text.
_MAX_CELLS = 2**22
_FEW_FIELDS = 64


class _Piece(NamedTuple):
    """Some parsed rows with their lines, the malformed ones among them, and the share read.

    Attributes:
        gaps: For each malformed row, how many of the parsed ones come before it.
    """

    rows: pa.Table | list[dict[str, Any]]
    lines: Sequence[int] | Array
    problems: list[tuple[int, str]]
    done: float
    gaps: Sequence[int] = ()


class Json(Reader):
    """The reader of JSON and JSON Lines."""

    def __init__(self, files: Sequence[SourceFile], context: Context) -> None:
        super().__init__(files, context)
        self._files = [_File(file, context) for file in files]
        self._sampled = self._settled = False

    def parts(self) -> list[Part]:
        if not self._sampled:
            self._sampled = True
            for file in self._files:
                file.sample()
            if self._lacks_named_columns():
                self._settle()
        keys = [key for file in self._files for key in file.names()]
        keys = keys or list(self.context.columns_elsewhere)
        for file in self._files:
            for line, problem in () if keys else file.first_problem:
                raise UndecidedError(f"{file.source}, line {line}: {problem}. Correct it.")
        parts = []
        for file in self._files:
            # A part with no columns is never read, but its rows and bad rows count.
            unknown = dict.fromkeys(file.names() or keys[:1], pa.null())
            file.schema = file.shape.schema()
            schema = pa.schema(unknown | {field.name: field.type for field in file.schema})
            parts.append(Part(file.source, file.source.size, schema, partial(self._read, file)))
        return parts

    def _lacks_named_columns(self) -> bool:
        """Whether the settings name a column that the samples lack, or give no type for.

        Settings are checked before any row is read, so the whole files must then be looked at.
        """
        settings = self.context.settings
        known = {key for file in self._files for key in file.others} | {
            field.name
            for file in self._files
            for field in file.shape.schema()
            if not str(field.type).rstrip(">").endswith("null")
        }
        known |= {settings.rename.get(key, key) for key in known}
        named = {*(settings.columns or ()), *settings.rename, *settings.types}
        return not known >= {*named, *settings.shape, *settings.encode}

    def _settle(self) -> None:
        if not self._settled:
            self._settled = True
            for file in self._files:
                file.settle()

    def _read(self, file: "_File", columns: Sequence[str]) -> Iterator[Chunk]:
        skipping = self.context.settings.on_error == "skip"
        strays = Strays(file.source, self.context)
        count = 0
        for rows, lines, problems, done, gaps in file.pieces():
            # Settling before the first skip keeps a restart from logging it again.
            if not self._settled and ((problems and skipping) or file.outgrown()):
                self._settle()
                if any(each.outgrown() for each in self._files):
                    raise SchemaRevisedError
            for line, problem in problems:
                self.context.malformed(f"{file.source}, line {line}", problem)
            own = np.arange(len(rows))
            numbers = count + own + np.searchsorted(gaps, own, "right")
            count += len(rows) + len(gaps)
            if not len(rows):
                continue
            table = pa.Table.from_pylist(rows, file.schema) if isinstance(rows, list) else rows
            held = dict(zip(table.column_names, table.combine_chunks().columns, strict=True))
            arrays = {name: held.get(name, pa.nulls(len(rows))) for name in columns}
            for name, text in arrays.items():
                is_inferred = text.type == pa.string() and self.context.declared_type(name) is None
                if is_inferred and not self.context.is_for_template(name, columns):
                    strays.add(name, text.chunk(0), lines.__getitem__)
            for batch in pa.table(arrays).to_batches():
                yield numbered(batch, numbers[: len(batch)]), done
                numbers = numbers[len(batch) :]
        strays.warn()


class _File:
    """One file, and what has been learnt of its rows.

    Attributes:
        schema: The schema of the wanted columns, as `parts` last gave it.
        others: The unwanted keys, each with whether it has one type, which Arrow needs to parse it.
    """

    def __init__(self, source: SourceFile, context: Context) -> None:
        self.source = source
        self.shape, self._unwanted = Shape(context), Shape(context)
        self.others: dict[str, bool] = {}
        self.schema = pa.schema([])
        self.first_problem: list[tuple[int, str]] = []
        self._context = context
        self._complete = False
        # While a wide schema keeps gaining keys, Arrow would be slow to set up and then refuse.
        self._growing = False

    def names(self) -> list[str]:
        return [*self.shape.schema().names, *self.others]

    def outgrown(self) -> bool:
        """Whether rows have been seen that `schema` does not hold."""
        return bool(self.shape.schema() != self.schema)

    def sample(self) -> None:
        """Infers the columns and their types from the first rows."""
        source, context = self.source, self._context
        with file_errors(source):
            blocks = (b for b in framing.rows(source, context, _SAMPLE_BYTES) if len(b.texts))
            for rows in blocks:
                is_alone = len(rows.texts) == 1 and not any(blocks)
                if is_alone and context.settings.format != "jsonl" and not rows.in_array:
                    orient.check(rows.texts[0].as_py(), source, context)
                self._one_by_one(sample := rows.part(0, SAMPLE_ROWS))
                # Which keys a chat template gets depends on which others there are.
                if context.settings.tokenize and context.settings.tokenize.chat:
                    self._start_again(sample, {})
                # So the error names the odd value, though it comes first.
                if context.settings.on_error == "error" and (kinds := self.shape.majority()):
                    self._start_again(sample, kinds)
                break
        if not self.names():
            self.settle()

    def _start_again(self, sample: RowTexts, kinds: Mapping[Path, str]) -> None:
        self.shape, self.first_problem = self.shape.anew(kinds), []
        self._one_by_one(sample)

    def settle(self) -> None:
        """Finds the shape of all rows. It takes a second pass if a key's first value is odd."""
        if self._complete:
            return
        self.shape.votes.clear()
        with file_errors(self.source):
            deque(self.pieces(), 0)
            if kinds := self.shape.majority():
                self.shape = self.shape.anew(kinds)
                deque(self.pieces(), 0)

    def pieces(self) -> Iterator[_Piece]:
        for rows in framing.rows(self.source, self._context, BLOCK_BYTES):
            if len(rows.texts):
                yield from self._parsed(rows)
            if rows.unclosed:
                problem = rows.unclosed, "the array has no closing bracket, so it may be cut short"
                self.first_problem = self.first_problem or [problem]
                yield _Piece([], [], [problem], rows.done)
        self._complete = True

    @property
    def _fields(self) -> int:
        return len(self.shape.seen) + len(self._unwanted.seen)

    def _parsed(self, rows: RowTexts) -> Iterator[_Piece]:
        """Parses rows with Arrow, dividing what it refuses until little is left for Python."""
        self._context.tick()
        count = records = len(rows.texts)
        if self._fields > _FEW_FIELDS:
            # About how many objects the rows' lists hold.
            records += pc.sum(pc.count_substring_regex(rows.texts, r"[\[,]\s*\{")).as_py()
        shares = min(count, 1 + records * self._fields // _MAX_CELLS)
        if shares == 1 and self.shape.writes_json:
            yield self._one_by_one(rows)
            return
        if shares == 1 and not self._growing:
            others = [field for field in self._unwanted.schema() if self.others[field.name]]
            if (table := fast.parse(rows.texts, self.shape, others)) is not None:
                yield _Piece(table, rows.lines, [], rows.done)
                return
        shares = shares if shares > 1 else min(count, 1 + rows.texts.nbytes // _RETRY_BYTES)
        if shares == 1:
            yield self._one_by_one(rows)
            return
        step = -(-count // shares)
        for start in range(0, count, step):
            yield from self._parsed(rows.part(start, step))

    def _one_by_one(self, rows: RowTexts) -> _Piece:
        good, lines, problems, gaps, fields = [], list[int](), [], [], self._fields
        for text, line in zip(rows.texts.to_pylist(), rows.lines.tolist(), strict=True):
            try:
                good += self._absorb(syntax.objects(text, line))
                lines += [line] * (len(good) - len(lines))
            except syntax.MalformedRowError as error:
                problems.append((line, str(error)))
                gaps.append(len(good))
            except (TooLargeError, RecursionError) as error:
                reason = TOO_DEEP if isinstance(error, RecursionError) else error
                raise LimitError(f"{self.source}, line {line}: {reason}") from None
        self._growing = _FEW_FIELDS < fields < self._fields
        self.first_problem = self.first_problem or problems[:1]
        return _Piece(good, lines, problems, rows.done, gaps)

    def _absorb(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        wanted = self._context.is_wanted
        others = [(syntax.check_text(k, k), r.pop(k)) for r in rows for k in [*r] if not wanted(k)]
        rows = self.shape.absorb(rows)
        for key, value in others:
            if self.others.get(key, len(self.others) < MAX_COLUMNS):
                try:
                    self.others[key] = bool(self._unwanted.absorb([{key: value}]))
                except (syntax.MalformedRowError, TooLargeError):
                    self.others[key] = False
        return rows
