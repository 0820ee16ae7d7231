"""Guessing each file's schema, reading under it, and revising it at most once."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from batchwire_service.core.errors import DataError, LimitError, file_errors
from batchwire_service.readers.base import Chunk, Context, Part, Reader, SchemaRevisedError
from batchwire_service.readers.decoding import BLOCK_BYTES
from batchwire_service.readers.json import fast, framing, syntax
from batchwire_service.readers.json.framing import RowTexts
from batchwire_service.readers.json.inference import InferredSchema, TooLargeError, too_deep
from batchwire_service.storage.base import SourceFile

SAMPLE_ROWS = 500
_SAMPLE_BYTES = 2**17
# Rows that Arrow refuses are offered again in pieces of this size, so one bad row costs little.
_RETRY_BYTES = 2**16
# A key that a row lacks still takes a cell, so sparse rows can be far larger than their text.
_MAX_CELLS = 2**22
_FEW_FIELDS = 64


class _Piece(NamedTuple):
    rows: pa.Table | list[dict[str, Any]]
    problems: list[tuple[int, str]]
    done: float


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
        if not keys:
            self._refuse_keyless()
        parts = []
        for file in self._files:
            # A part with no columns is never read, but its rows and bad rows count.
            unknown = dict.fromkeys(file.names() or keys[:1], pa.null())
            file.schema = file.shape.schema()
            schema = pa.schema(unknown | {field.name: field.type for field in file.schema})
            parts.append(Part(file.source, file.source.size, schema, partial(self._read, file)))
        return parts

    def _lacks_named_columns(self) -> bool:
        """Settings are checked against the schema before any row is read."""
        settings = self.context.settings
        known = {key for file in self._files for key in file.shape.others} | {
            field.name
            for file in self._files
            for field in file.shape.schema()
            if not str(field.type).rstrip(">").endswith("null")
        }
        known |= {settings.rename.get(key, key) for key in known}
        named = {*(settings.columns or ()), *settings.rename, *settings.types}
        return not known >= {*named, *settings.shape, *settings.encode}

    def _refuse_keyless(self) -> None:
        for file in self._files:
            if file.first_problem:
                line, problem = file.first_problem
                raise DataError(f"{file.source}, line {line}: {problem}. Correct it.")

    def _settle(self) -> None:
        if not self._settled:
            self._settled = True
            for file in self._files:
                file.settle()

    def _read(self, file: "_File", columns: Sequence[str]) -> Iterator[Chunk]:
        skipping = self.context.settings.on_error == "skip"
        for rows, problems, done in file.pieces():
            # Settling before the first skip keeps a restart from logging it again.
            if not self._settled and ((problems and skipping) or file.outgrown()):
                self._settle()
                if any(each.outgrown() for each in self._files):
                    raise SchemaRevisedError
            for line, problem in problems:
                self.context.malformed(f"{file.source}, line {line}", problem)
            if len(rows):
                yield from ((batch, done) for batch in _batches(rows, file.schema, columns))


def _batches(
    rows: pa.Table | list[dict[str, Any]], schema: pa.Schema, columns: Sequence[str]
) -> list[pa.RecordBatch]:
    if isinstance(rows, list):
        table = pa.Table.from_pylist(rows, schema)
    else:
        table = rows.select(schema.names)
    held = dict(zip(schema.names, table.columns, strict=True))
    arrays = {name: held[name] if name in held else pa.nulls(len(rows)) for name in columns}
    return list(pa.table(arrays).combine_chunks().to_batches())


class _File:
    """
    Attributes:
        schema: Of the wanted columns, as last given out.
    """

    def __init__(self, source: SourceFile, context: Context) -> None:
        self.source = source
        self.shape = InferredSchema(context)
        self.schema = pa.schema([])
        self.first_problem: tuple[int, str] | None = None
        self._context = context
        self._complete = False
        # While a wide schema keeps gaining keys, Arrow would be slow to set up and then refuse.
        self._growing = False

    def names(self) -> list[str]:
        return [*self.shape.columns, *self.shape.others]

    def outgrown(self) -> bool:
        return bool(self.shape.schema() != self.schema)

    def sample(self) -> None:
        with file_errors(self.source):
            for rows in framing.rows(self.source, self._context, _SAMPLE_BYTES):
                if len(rows.texts):
                    self._one_by_one(rows.part(0, SAMPLE_ROWS))
                    break
        if not self.names():
            self.settle()

    def settle(self) -> None:
        if not self._complete:
            with file_errors(self.source):
                for _ in self.pieces():
                    pass

    def pieces(self) -> Iterator[_Piece]:
        for rows in framing.rows(self.source, self._context, BLOCK_BYTES):
            if len(rows.texts):
                yield from self._parsed(rows)
            if rows.unclosed:
                problem = rows.unclosed, "the array has no closing bracket, so it may be cut short"
                self.first_problem = self.first_problem or problem
                yield _Piece([], [problem], rows.done)
        self._complete = True

    def _parsed(self, rows: RowTexts) -> Iterator[_Piece]:
        self._context.tick()
        count, shares = len(rows.texts), 1
        if count > 1:
            shares += self._records(rows) * self.shape.fields // _MAX_CELLS
        if shares == 1:
            if not self._growing and (table := fast.parse(rows.texts, self.shape)) is not None:
                yield _Piece(table, [], rows.done)
                return
            shares = min(count, 1 + rows.texts.nbytes // _RETRY_BYTES)
        if shares == 1:
            yield self._one_by_one(rows)
            return
        step = -(-count // shares)
        for start in range(0, count, step):
            yield from self._parsed(rows.part(start, step))

    def _records(self, rows: RowTexts) -> int:
        """The rows, and where there are many keys, about how many objects their lists hold."""
        if self.shape.fields <= _FEW_FIELDS:
            return len(rows.texts)
        items: int = pc.sum(pc.count_substring_regex(rows.texts, r"[\[,]\s*\{")).as_py()
        return len(rows.texts) + items

    def _one_by_one(self, rows: RowTexts) -> _Piece:
        good, problems, fields = [], [], self.shape.fields
        for text, line in zip(rows.texts.to_pylist(), rows.lines.tolist(), strict=True):
            try:
                good += self.shape.absorb(syntax.objects(text, line))
            except syntax.RowError as error:
                problems.append((line, str(error)))
            except (TooLargeError, RecursionError) as error:
                reason = too_deep() if isinstance(error, RecursionError) else error
                raise LimitError(f"{self.source}, line {line}: {reason}") from None
        self._growing = _FEW_FIELDS < fields < self.shape.fields
        self.first_problem = self.first_problem or next(iter(problems), None)
        return _Piece(good, problems, rows.done)
