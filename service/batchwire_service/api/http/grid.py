"""Rows as the status page shows them: text, class names and thumbnails."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from batchwire_proto import column_stats, nesting
from batchwire_proto.errors import OptionError
from batchwire_proto.steps import Runs
from batchwire_service.api import preview
from batchwire_service.api.http import thumbnails
from batchwire_service.api.http.models import ColumnInfo
from batchwire_service.serving.producer import Producer

MAX_COLUMNS = 200
_MAX_CELLS, _MAX_VALUE, _MAX_PICTURES_BYTES = 4096, 256, 6 * 2**20
# The memory for a cell's text, as Python objects and as JSON.
_CELL_BYTES = 2**11
# The most that an expanded cell shows, as `preview` weighs it, and the memory that this takes.
_MAX_WHOLE_VALUE, _WHOLE_BYTES = 2**20, 12 * 2**20


class Cell(BaseModel):
    """One value, as text, because JavaScript's numbers would round an int64.

    Attributes:
        is_note: The text is about the value, which is null or long.
        is_long: The value is only described.
    """

    text: str
    is_note: bool
    is_long: bool
    picture: str | None = None


class Grid(BaseModel):
    """A table of cells, and how much of it was left out for lack of room."""

    columns: list[ColumnInfo]
    omitted_columns: int
    rows: list[list[Cell]] = []
    omitted_pictures: int = 0


@contextlib.contextmanager
def read(producer: Producer, run: Runs) -> Iterator[Grid]:
    """Makes a grid of as many rows and columns as fit, and claims its memory for the block."""
    schema, budget = producer.view.schema, producer.budget
    fields = list(column_stats.widened(schema))[:MAX_COLUMNS]
    grid = Grid(
        columns=[ColumnInfo(name=f.name, type=_type(f.type)) for f in fields],
        omitted_columns=len(schema) - len(fields),
    )
    length, room = min(run.length, _MAX_CELLS // len(fields)), _MAX_PICTURES_BYTES
    # The pictures are held as URLs, and again in the answer's JSON.
    needed = 2 * room + _CELL_BYTES * length * len(fields) if length else 0
    with budget.claim(needed, "Showing rows"):
        with producer.batches(Runs(run.start, length)) as pieces:
            for whole in pieces:
                piece = whole.select(range(len(fields)))
                for index, cells in enumerate(_rows(piece, _MAX_VALUE)):
                    for cell, column in zip(cells, piece.columns, strict=True):
                        picture = thumbnails.of(column.slice(index, 1), budget)
                        if picture and len(picture) <= room:
                            cell.picture, room = picture, room - len(picture)
                        elif picture:
                            grid.omitted_pictures += 1
                    grid.rows.append(cells)
        yield grid


def cell_as_json(producer: Producer, run: Runs, row: int, column: int) -> str:
    """One cell of the grid of `run`, with far more room for its value than a grid gives it."""
    if row < run.length:
        with (
            producer.budget.claim(_WHOLE_BYTES, "Showing a value"),
            producer.batches(Runs(run.start + row, 1)) as pieces,
        ):
            piece = next(pieces)
            if column < piece.num_columns:
                return next(_rows(piece.select([column]), _MAX_WHOLE_VALUE))[0].model_dump_json()
    raise OptionError(f"There is no cell at row {row} and column {column}. Reload the page.")


def _rows(piece: pa.RecordBatch, max_value: int) -> Iterator[list[Cell]]:
    shown = preview.abridged(piece, max_value, 2**62, short_floats=True)
    summarised, classes = set(shown.summarised), column_stats.classes(piece.schema)
    for index, row in enumerate(shown.rows):
        yield [
            Cell(
                text=_text(value, classes.get(column, [])),
                is_note=value is None or (index, column) in summarised,
                is_long=(index, column) in summarised,
            )
            for column, value in row.items()
        ]


def _text(value: Any, classes: list[Any]) -> str:
    if isinstance(value, int) and 0 <= value < len(classes):
        return f"{value} ({str(classes[value])[:_MAX_VALUE]})"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _type(kind: pa.DataType) -> str:
    """A type's name, which for tensors and lists is shorter than Arrow's own."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"{kind.value_type}{list(kind.shape)}"
    if nesting.is_list(kind) and not pa.types.is_map(kind):
        size = f", {kind.list_size}" if pa.types.is_fixed_size_list(kind) else ""
        return f"list<{_type(kind.value_type)}{size}>"
    return str(kind)
