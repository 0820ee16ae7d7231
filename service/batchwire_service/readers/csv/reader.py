"""The CSV reader. It guesses types from a sample, and revises them once if a row disagrees."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers.base import (
    Chunk,
    Context,
    Part,
    Reader,
    SchemaRevisedError,
    numbered,
)
from batchwire_service.readers.csv import dialect, escapes, non_rows, types, values
from batchwire_service.readers.csv.fields import Columns, split
from batchwire_service.readers.csv.records import Records, records
from batchwire_service.readers.csv.values import TEXT, TEXT_TYPES, Pattern
from batchwire_service.readers.evidence import UndecidedError
from batchwire_service.readers.strays import Strays
from batchwire_service.storage.base import SourceFile

BLOCK_BYTES = 4 * 2**20
SAMPLE_BYTES = 2**18
# Blocks that are parsed while the consumer works on an earlier one.
_AHEAD = 3
_MINUS_ZERO = re.compile(rb"-0+(?![0-9])")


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

    def note_evidence(self) -> None:
        is_sample = not self._has_seen_all
        types.note(self._seen.values(), self._types, self.context, is_sample=is_sample)

    def _schema(self, file: SourceFile) -> pa.Schema:
        notations, names = self._types.notations[file], filter(None, self._dialects[file].names)
        return pa.schema([(name, notations.get(name, TEXT).type) for name in names])

    def _sample(self, file: SourceFile) -> None:
        found = self._dialects[file] = dialect.detect(file, self.context)
        wanted = filter(self.context.is_wanted, filter(None, found.names))
        columns: dict[str, values.Patterns] = {name: {} for name in wanted}
        self._seen[file] = types.FilePatterns(file, found.syntax.delimiter, columns)
        for block in self._blocks(file, SAMPLE_BYTES):
            self._observe(file, self._as_text(file, block))
            break

    def _survey(self) -> None:
        """Settles the types by looking at all rows of all files."""
        for file in self.files:
            with file_errors(file):
                for block in self._blocks(file, BLOCK_BYTES):
                    text = self._as_text(file, block)
                    self._observe(file, text, thorough=self.context.file_count > 1)
        self._types, self._has_seen_all = types.infer(self._seen.values(), self.context), True
        if self._types.doubts:
            raise UndecidedError(self._types.doubts[0])

    def _blocks(self, file: SourceFile, size: int) -> Iterator[Records]:
        """A file's rows, in blocks of about `size` bytes. What is no data is in their faults."""
        return non_rows.checked(self._below_header(file, size), partial(self._below_header, file))

    def _below_header(self, file: SourceFile, size: int = BLOCK_BYTES) -> Iterator[Records]:
        found, settings, header = self._dialects[file], self.context.settings, None
        if not found.names:
            return
        lines = dialect.lines_from(found.line, file, self.context, size)
        for block in records(lines, found.syntax, file, self.context):
            block.width = len(found.names)
            if settings.escape is None:
                escapes.check(block, file, has_escaped_nulls=found.has_escaped_nulls)
            # Many writers of TSV quote nothing, so two stray quotes may look like a pair.
            is_open = found.syntax.delimiter == "\t" and settings.quoting is None
            if is_open and b'"' in block.data and (line := block.joined_line()):
                raise DataError(
                    f"{file}, line {line}: quotes join lines that each look like a row. If quotes "
                    "are just text here, set the dataset setting `quoting` to false, else to true."
                )
            if found.has_header and header is None:
                if block.faults and block.faults[0][0] == found.line:
                    raise DataError(
                        f"{file}, line {found.line}: a quote in the header does not close. "
                        "Correct it, or if quotes are just text, set `quoting` to false. If the "
                        "line is a title, pass over it with the dataset setting `skip_lines`."
                    )
                header = next(block.rows())[2]
                block.data = block.data[len(header.encode()) :]
                block.line += header.count("\n")
            if header:
                non_rows.reject_header(block, header)
            if found.units_line and block.line <= found.units_line:
                problem = "the row holds units (if it is data, move it lower down)"
                block.reject({found.units_line: problem})
            if block.data:
                yield block

    def _wanted(self, file: SourceFile) -> dict[int, str]:
        names = enumerate(self._dialects[file].names)
        return {i: name for i, name in names if name and name in self._seen[file].columns}

    def _as_text(self, file: SourceFile, block: Records) -> Columns:
        wanted = dict.fromkeys(self._wanted(file), TEXT)
        return split(block, wanted).columns if wanted else {}

    def _observe(self, file: SourceFile, columns: Columns, *, thorough: bool = False) -> bool:
        """Notes the patterns in the columns that came as text, and says whether any is new.

        A column is passed over once it has a word. `thorough` goes on while it has only words,
        since such a column is an error beside another file's numbers.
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
        """Revises the types if a block's values contradict them."""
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
        places = {name: i for i, name in enumerate(self._dialects[file].names)}
        # Which rows are malformed must not depend on the columns that one pass asks for.
        used = self._wanted(file) | {places[name]: name for name in names}
        notations = {i: self._types.notations[file].get(name, TEXT) for i, name in used.items()}
        strays, blocks = Strays(file, self.context), self._blocks(file, BLOCK_BYTES)
        declared, count = self.context.declared_type, 0
        with ThreadPoolExecutor(_AHEAD, "csv") as pool:
            parsed = ordered_map(pool, lambda block: split(block, notations), blocks, _AHEAD)
            for fields in parsed:
                block, columns = fields.block, fields.columns
                self._check(file, columns)
                arrays, failed = {}, dict[int, str]()
                for i, name in used.items():
                    if notations[i].type in TEXT_TYPES:
                        text = fields.text(i, is_declared=declared(name) is not None)
                        arrays[name] = text.cast(notations[i].type)
                        if declared(name) is None:
                            strays.add(name, text, block.line_of)
                        continue
                    array = arrays[name] = values.convert(columns[i], notations[i])
                    if array.type == pa.int64() and _is_unlike_floats(array, block):
                        self._seen[file].unlike_floats.add(name)
                    for row in values.failures(columns[i], array):
                        value = columns[i][row].as_py()[:80]
                        failed.setdefault(row, f"{value!r} in column {name!r} is not {array.type}")
                self._report(file, block, failed)
                batch = pa.record_batch({name: arrays[name] for name in names})
                numbers, total = block.numbers(len(batch))
                batch, count = numbered(batch, count + numbers), count + total
                if failed:
                    batch = batch.take(np.delete(np.arange(len(batch)), list(failed)))
                if len(batch):
                    yield batch, block.done
        strays.warn()

    def _report(self, file: SourceFile, block: Records, failed: dict[int, str]) -> None:
        """Reports a block's malformed rows. `failed` has those with a value of the wrong type."""
        faults = block.faults + [(block.line_of(row), problem) for row, problem in failed.items()]
        if faults and self.context.settings.on_error == "skip":
            # Starting again later would report these rows twice.
            self._revise()
        for line, problem in sorted(faults):
            self.context.malformed(f"{file}, line {line}", problem)
        if block.empty:
            first = f"{file}, line {block.empty}"
            self.context.warn("empty", f"Leaving out rows of only empty fields, first {first}.")


def _is_unlike_floats(integers: pa.Array, block: Records) -> bool:
    """Whether some of a block's integers might come out otherwise if their text were a float's."""
    least, most = (bound or 0 for bound in pc.min_max(integers).as_py().values())
    return max(-least, most) >= 10**15 or bool(
        least <= 0 <= most and _MINUS_ZERO.search(block.data)
    )
