"""A dataset's columns and first rows, for the status page."""

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.steps import Runs
from batchwire_service.api.http import grid, problems
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.producer import Producer
from batchwire_service.serving.reading import Reading
from batchwire_service.tables.base import Check

_ROWS = 4


def as_json(catalog: Catalog, name: str, row: int | None, column: int, check: Check) -> str:
    """The grid of the dataset's first rows or, with `row`, the one cell there and at `column`."""
    schema, budget = catalog.find(name).require().schema, catalog.budget
    view = catalog.view(pb.Selection(dataset=name, columns=schema.names[: grid.MAX_COLUMNS]), 0)
    run = Runs(0, min(_ROWS, view.table.rows))
    producer = Producer(Reading.of_first_rows(view), budget, check)
    with problems.recorded(view):
        if row is not None:
            return grid.cell_as_json(producer, run, row, column, budget)
        with grid.read(producer, view.schema, run, budget) as shown:
            shown.omitted_columns = len(schema) - len(shown.columns)
            return shown.model_dump_json()
