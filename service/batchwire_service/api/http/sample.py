"""A dataset's columns and first rows, as the status page shows them."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import column_stats, nesting
from batchwire_proto.steps import Runs
from batchwire_service.api import preview
from batchwire_service.api.http import thumbnails
from batchwire_service.api.http.models import ColumnInfo
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.producer import Producer

_ROWS, _MAX_COLUMNS = 4, 200
_MAX_VALUE, _MAX_PICTURES_BYTES = 256, 6 * 2**20
# The pictures as URLs, and again in the answer's JSON.
_ANSWER_BYTES = 2 * _MAX_PICTURES_BYTES


class Cell(BaseModel):
    # Text, because JavaScript's numbers would round an int64.
    text: str
    is_note: bool
    picture: str | None = None


class Sample(BaseModel):
    columns: list[ColumnInfo]
    omitted_columns: int
    rows: list[list[Cell]]


def as_json(catalog: Catalog, name: str) -> str:
    names = catalog.find(name).require().schema.names
    view = catalog.view(pb.Selection(dataset=name, columns=names[:_MAX_COLUMNS]), 0)
    budget, fields = catalog.budget, column_stats.widened(view.schema)
    sample = Sample(
        columns=[ColumnInfo(name=f.name, type=_type(f.type)) for f in fields],
        omitted_columns=len(names) - len(view.schema),
        rows=[],
    )
    room = _MAX_PICTURES_BYTES
    with (
        budget.claim(_ANSWER_BYTES, "Showing sample rows"),
        Producer(view, None, budget).batches(Runs(0, min(_ROWS, view.table.rows))) as pieces,
    ):
        for piece in pieces:
            for index, cells in enumerate(_rows(piece)):
                for cell, column in zip(cells, piece.columns, strict=True):
                    picture = thumbnails.of(column.slice(index, 1), budget)
                    if picture and len(picture) <= room:
                        cell.picture, room = picture, room - len(picture)
                sample.rows.append(cells)
        return sample.model_dump_json()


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
