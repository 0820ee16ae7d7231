"""A table whose rows name files. Each column of names gets one beside it with the files' bytes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from posixpath import dirname, join, normpath

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.core.errors import DataError
from batchwire_service.readers import media
from batchwire_service.readers.base import (
    CHUNK_BYTES,
    Chunk,
    Context,
    Part,
    Reader,
    RecordNumbers,
    Unit,
    numbered,
    numbers_at,
    with_numbers,
)
from batchwire_service.storage.base import SourceFile

FILE_COLUMN = re.compile(r"(?:(.+)_)?file_name(s?)")

# What one cell names: no file, one, or a list.
Cell = SourceFile | list[SourceFile | None] | None


class ListedFiles(Reader):
    """The reader of `metadata` tables.

    Args:
        reader: The reader of the tables' own format.
        column: What `file_name` is served as.
        listable: The dataset's other files, by their paths. A row can name no file but these.
        members: If one table is read once for each split: the copy that each file belongs to.
        first: The copy that gets the rows which name none of those.
    """

    partitioned = False
    unit = Unit("metadata table(s)", "put the files in more folders, each with a table of its own")

    def __init__(
        self,
        files: Sequence[SourceFile],
        context: Context,
        reader: type[Reader],
        column: str,
        listable: Mapping[str, SourceFile],
        members: Mapping[SourceFile, SourceFile],
        first: SourceFile,
    ) -> None:
        super().__init__(files, context)
        context.needed = FILE_COLUMN.fullmatch
        self._tables, self._column, self._by_path = reader(files, context), column, listable
        self._members, self._first = members, first

    def parts(self) -> list[Part]:
        return list(map(self._with_files, self._tables.parts()))

    def note_evidence(self) -> None:
        self._tables.note_evidence()

    def _with_files(self, part: Part) -> Part:
        names, fields = {}, []
        for field in part.schema:
            if match := FILE_COLUMN.fullmatch(field.name):
                name = match[1] or self._column + match[2]
                name += "_bytes" * (name in part.schema.names)
                is_list = nesting.is_list(nesting.plain_type(field.type))
                names[name] = field.name
                fields.append(pa.field(name, pa.list_(pa.binary()) if is_list else pa.binary()))
        if not names:
            raise DataError(
                f"{part.file} has no column `file_name` or `*_file_name` to name its rows' files. "
                "Add one, or say which files to serve with the dataset setting `format`."
            )
        schema = pa.schema([*fields, *part.schema])
        return replace(part, schema=schema, read=partial(self._read, part, names))

    def _read(
        self, part: Part, names: Mapping[str, str], columns: Sequence[str]
    ) -> Iterator[Chunk]:
        stored = list(dict.fromkeys([*names.values(), *(c for c in columns if c not in names)]))
        before = 0.0
        for batch, numbers, done in with_numbers(part.read(stored)):
            texts = [batch.column(name).to_pylist() for name in names.values()]
            rows, size = dict[int, list[Cell]](), 0
            for index, values in enumerate(zip(*texts, strict=True)):
                where = f"{part.file}, row {numbers[index]}"
                if (cells := self._cells(part.file, values, where)) is not None:
                    rows[index] = cells
                    self.context.check_row(own := sum(file.size for file in _files(cells)), where)
                    size += own
                if rows and (size >= CHUNK_BYTES or index + 1 == len(batch)):
                    share = before + (done - before) * (index + 1) / len(batch)
                    yield _joined(batch, numbers, rows, list(names), columns), share
                    rows, size = {}, 0
            before = done

    def _cells(self, table: SourceFile, values: Sequence[object], where: str) -> list[Cell] | None:
        """The files that a row names, or None if the row is malformed or another split's."""
        missing = []

        def file_of(value: object) -> SourceFile | None:
            if value is None or value == "":
                return None
            path = normpath(join(dirname(table.relative), str(value).replace("\\", "/")))
            if path not in self._by_path:
                missing.append(value)
            return self._by_path.get(path)

        cells: list[Cell] = [
            list(map(file_of, value)) if isinstance(value, list) else file_of(value)
            for value in values
        ]
        files = _files(cells)
        owners = (self._members[file] for file in files if file in self._members)
        if self._members and next(owners, self._first) != table:
            return None
        if missing:
            problem = (
                f"{missing[0]!r} is no file of the dataset, as a path from this table's folder"
            )
            self.context.malformed(where, problem)
            return None
        self.context.attached.update(files)
        return cells


def _files(cells: Sequence[Cell]) -> list[SourceFile]:
    flat = chain.from_iterable(cell if isinstance(cell, list) else [cell] for cell in cells)
    return [file for file in flat if file is not None]


def _joined(
    batch: pa.RecordBatch,
    numbers: RecordNumbers,
    rows: Mapping[int, list[Cell]],
    names: Sequence[str],
    columns: Sequence[str],
) -> pa.RecordBatch:
    """These rows of the table, with the bytes of their files in the columns that are asked for."""
    kept = np.fromiter(rows, np.int64)
    batch = numbered(batch.take(kept), numbers_at(numbers, kept))
    for place, name in enumerate(names):
        if name in columns:
            batch = batch.append_column(name, _bytes([cells[place] for cells in rows.values()]))
    return batch


def _bytes(cells: Sequence[Cell]) -> pa.Array:
    """One column's cells, with each file replaced by its bytes."""
    lists = [cell if isinstance(cell, list) else None for cell in cells]
    if all(each is None for each in lists):
        files = [cell if isinstance(cell, SourceFile) else None for cell in cells]
        return media.contents(files) if any(files) else pa.nulls(len(cells))
    offsets = nesting.offsets_of(np.array([len(each or ()) for each in lists]))
    items = media.contents([file for each in lists for file in each or ()])
    return pa.LargeListArray.from_arrays(offsets, items, mask=pa.array([c is None for c in lists]))
