"""Guesses types from a sample, checks every block against the guess, and revises it once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers.base import Chunk, Context, Part, Reader, SchemaRevisedError
from batchwire_service.readers.csv import dialect, types, values
from batchwire_service.readers.csv.fields import Columns, split_any, split_clean
from batchwire_service.readers.csv.records import Records, records
from batchwire_service.readers.csv.values import Notation, Pattern
from batchwire_service.storage.base import SourceFile

BLOCK_BYTES = 4 * 2**20
SAMPLE_BYTES = 2**18
# Blocks that are parsed while the consumer works on an earlier one.
_AHEAD = 3
_FLOATS = (pa.float32(), pa.float64())


class Csv(Reader):
    """The reader of CSV and TSV files."""

    def __init__(self, files: Sequence[SourceFile], context: Context) -> None:
        super().__init__(files, context)
        self._dialects: dict[SourceFile, dialect.Dialect] = {}
        self._seen: dict[SourceFile, types.FilePatterns] = {}
        self._types = types.InferredTypes({})
        self._has_seen_all = False

    def parts(self) -> list[Part]:
        if not self._dialects:
            for file in self.files:
                with file_errors(file):
                    self._sample(file)
            self._types = types.infer(self._seen.values(), self.context)
            if not self._types.firm:
                self._survey()
        return [Part(f, f.size, self._schema(f), partial(self._read, f)) for f in self.files]

    def _schema(self, file: SourceFile) -> pa.Schema:
        notations, text = self._types.notations[file], Notation(pa.string())
        names = filter(None, self._dialects[file].names)
        return pa.schema([(name, notations.get(name, text).type) for name in names])

    def _sample(self, file: SourceFile) -> None:
        found = self._dialects[file] = dialect.detect(file, self.context)
        wanted = filter(self.context.is_wanted, filter(None, found.names))
        self._seen[file] = types.FilePatterns(file, found.delimiter, {name: {} for name in wanted})
        for block in self._blocks(file, SAMPLE_BYTES):
            self._observe(file, self._as_text(file, block))
            break

    def _survey(self) -> None:
        """Looks at all rows of all files."""
        for file in self.files:
            with file_errors(file):
                for block in self._blocks(file, BLOCK_BYTES):
                    self._observe(file, self._as_text(file, block), thorough=len(self.files) > 1)
        self._types, self._has_seen_all = types.infer(self._seen.values(), self.context), True
        if self._types.doubts:
            raise DataError(self._types.doubts[0])

    def _blocks(self, file: SourceFile, size: int) -> Iterator[Records]:
        found = self._dialects[file]
        if not found.names:
            return
        lines = dialect.lines_from(found.line, file, self.context, size)
        has_header = found.has_header
        for block in records(lines, found.delimiter, file, self.context):
            if has_header:
                if block.faults and block.faults[0][0] == found.line:
                    raise DataError(
                        f"{file}, line {found.line}: a quote in the header does not close. "
                        "Correct it, or pass over the line with the dataset setting `skip_lines`."
                    )
                end, has_header = int(block.bounds[1]), False
                line = block.line + block.data.count(b"\n", 0, end)
                block = Records(block.data[end:], found.delimiter, line, block.done, block.faults)
            if block.data:
                yield block

    def _wanted(self, file: SourceFile) -> dict[int, str]:
        names = enumerate(self._dialects[file].names)
        return {i: name for i, name in names if name and name in self._seen[file].columns}

    def _as_text(self, file: SourceFile, block: Records) -> Columns:
        width, wanted = len(self._dialects[file].names), self._wanted(file)
        if not wanted:
            return {}
        clean = split_clean(block, width, dict.fromkeys(wanted, pa.string()), ".")
        return clean or split_any(block, width, list(wanted))[0]

    def _observe(self, file: SourceFile, columns: Columns, *, thorough: bool = False) -> bool:
        """Notes the patterns of the columns that came as text. True if any is new.

        `thorough` also goes on with a column of only words, which may conflict with another file.
        """
        news = False
        for index, name in self._wanted(file).items():
            seen, declared = self._seen[file].columns[name], self.context.declared_type(name)
            is_settled = types.is_text(seen) if declared is None else declared == pa.string()
            if thorough and declared is None and seen.keys() <= {Pattern.WORD, Pattern.MISSING}:
                is_settled = False
            if not is_settled and columns[index].type == pa.string():
                for pattern, example in values.patterns(columns[index]).items():
                    news |= pattern not in seen
                    seen.setdefault(pattern, example)
        return news

    def _check(self, file: SourceFile, columns: Columns) -> None:
        if self._has_seen_all or not self._observe(file, columns):
            return
        now = types.infer(self._seen.values(), self.context)
        if now.notations != self._types.notations or not now.firm:
            self._revise()

    def _revise(self) -> None:
        before = self._types.notations
        if not self._has_seen_all:
            self._survey()
        if self._types.notations != before:
            raise SchemaRevisedError

    def _read(self, file: SourceFile, names: Sequence[str]) -> Iterator[Chunk]:
        found, notations = self._dialects[file], self._types.notations[file]
        width = len(found.names)
        places = {name: i for i, name in enumerate(found.names)}
        asked = {places[name]: name for name in names}
        # Which rows are malformed must not depend on the columns that one pass asks for.
        used = self._wanted(file) | asked
        notation_at = {i: notations.get(name, Notation(pa.string())) for i, name in used.items()}
        marks = {notation.decimal for notation in notation_at.values() if notation.type in _FLOATS}
        decimal = max(marks, default=".")
        direct = {i: _direct_type(notation, decimal) for i, notation in notation_at.items()}
        quick = partial(split_clean, width=width, types=direct, decimal=decimal)
        for block, columns in _ahead(quick, self._blocks(file, BLOCK_BYTES)):
            if columns is not None:
                self._check(file, columns)
                arrays, failed = self._convert(columns, notation_at, used)
            if columns is None or failed:
                columns, lines, faults = split_any(block, width, list(used))
                self._check(file, columns)
                arrays, failed = self._convert(columns, notation_at, used)
                faults += [(int(lines[row]), problem) for row, problem in failed.items()]
                if faults and self.context.settings.on_error == "skip":
                    # Starting again later would report these rows twice.
                    self._revise()
                for line, problem in sorted(faults):
                    self.context.malformed(f"{file}, line {line}", problem)
                if failed:
                    keep = pa.array(np.delete(np.arange(len(lines)), list(failed)))
                    arrays = {i: array.take(keep) for i, array in arrays.items()}
            batch = pa.record_batch({name: arrays[i] for i, name in asked.items()})
            if len(batch):
                yield batch, block.done

    def _convert(
        self, columns: Columns, notation_at: dict[int, Notation], names: dict[int, str]
    ) -> tuple[Columns, dict[int, str]]:
        """The typed columns, and what is wrong with each row that has a value they cannot hold."""
        arrays, failed = dict(columns), dict[int, str]()
        for index, text in columns.items():
            name, notation = names[index], notation_at[index]
            if text.type != pa.string():
                try:
                    arrays[index] = text if text.type == notation.type else text.cast(notation.type)
                except pa.ArrowInvalid:
                    # The caller finds the row when it tries again with text.
                    return arrays, {0: "out of range"}
                continue
            if notation.type == pa.string() and self.context.declared_type(name) is None:
                arrays[index] = values.trimmed(text)
                continue
            arrays[index] = values.convert(text, notation)
            for row in values.failures(text, arrays[index]):
                value = text[row].as_py()[:80]
                failed.setdefault(row, f"{value!r} in column {name!r} is not {notation.type}")
        return arrays, failed


def _direct_type(notation: Notation, decimal: str) -> pa.DataType:
    """What Arrow may convert a column to by itself."""
    if pa.types.is_integer(notation.type):
        return pa.int64()
    if notation.type in _FLOATS and notation.decimal == decimal:
        return pa.float64()
    return pa.date32() if notation.type == pa.date32() else pa.string()


def _ahead(
    split: Callable[[Records], Columns | None], blocks: Iterable[Records]
) -> Iterator[tuple[Records, Columns | None]]:
    with ThreadPoolExecutor(_AHEAD, "csv") as pool:
        yield from ordered_map(pool, lambda block: (block, split(block)), blocks, _AHEAD)
