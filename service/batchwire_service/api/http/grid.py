"""Rows as the status page shows them: text, class names and thumbnails."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from batchwire_proto import column_stats, nesting
from batchwire_proto.steps import Runs
from batchwire_service.api import preview
from batchwire_service.api.http import thumbnails
from batchwire_service.api.http.models import ColumnInfo
from batchwire_service.core.budget import Budget
from batchwire_service.serving.producer import Producer

MAX_COLUMNS = 200
_MAX_CELLS, _MAX_VALUE, _MAX_PICTURES_BYTES = 4096, 256, 6 * 2**20
# A cell's text, as Python objects and as JSON.
_CELL_BYTES = 2**11


class Cell(BaseModel):
    # Text, because JavaScript's numbers would round an int64.
    text: str
    is_note: bool
    picture: str | None = None


class Grid(BaseModel):
    columns: list[ColumnInfo]
    omitted_columns: int
    rows: list[list[Cell]] = []
    omitted_pictures: int = 0


@contextlib.contextmanager
def read(producer: Producer, schema: pa.Schema, run: Runs, budget: Budget) -> Iterator[Grid]:
    """The first rows and columns, as many as fit. Their memory is claimed until the block ends."""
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
                for index, cells in enumerate(_rows(piece)):
                    for cell, column in zip(cells, piece.columns, strict=True):
                        picture = thumbnails.of(column.slice(index, 1), budget)
                        if picture and len(picture) <= room:
                            cell.picture, room = picture, room - len(picture)
                        elif picture:
                            grid.omitted_pictures += 1
                    grid.rows.append(cells)
        yield grid


def _rows(piece: pa.RecordBatch) -> Iterator[list[Cell]]:
    shown = preview.abridged(piece, _MAX_VALUE, 2**62, short_floats=True)
    summarised, classes = set(shown.summarised), column_stats.classes(piece.schema)
    for index, row in enumerate(shown.rows):
        yield [
            Cell(
                text=_text(value, classes.get(column, [])),
                is_note=value is None or (index, column) in summarised,
            )
            for column, value in row.items()
        ]


def _text(value: Any, classes: list[Any]) -> str:
    if isinstance(value, int) and 0 <= value < len(classes):
        return f"{value} ({str(classes[value])[:_MAX_VALUE]})"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _type(kind: pa.DataType) -> str:
    """Shorter than Arrow's own names for tensors and lists."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"{kind.value_type}{list(kind.shape)}"
    if nesting.is_list(kind) and not pa.types.is_map(kind):
        size = f", {kind.list_size}" if pa.types.is_fixed_size_list(kind) else ""
        return f"list<{_type(kind.value_type)}{size}>"
    return str(kind)
