"""The rows in the status page's panels: a dataset's first ones, and the batch at a step."""

from pydantic import BaseModel, NonNegativeInt

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.steps import Runs
from batchwire_service.api.http import batch, grid, problems
from batchwire_service.api.http.models import LocatedBatch
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.producer import Producer
from batchwire_service.serving.reading import Reading
from batchwire_service.tables.base import Check

_SAMPLE_ROWS = 4


class PanelQuery(BaseModel):
    """Names a dataset. With `row`, only the cell there and at `column` is wanted."""

    dataset: str
    row: NonNegativeInt | None = None
    column: NonNegativeInt = 0


class GridQuery(PanelQuery, batch.Query):
    """A panel's arguments, with those of the batch route."""


class BatchGrid(LocatedBatch):
    """Like `models.Batch`, with the values of the first rows as a grid."""

    grid: grid.Grid


def sample(catalog: Catalog, query: PanelQuery, check: Check) -> str:
    schema = catalog.find(query.dataset).require().schema
    selection = pb.Selection(dataset=query.dataset, columns=schema.names[: grid.MAX_COLUMNS])
    view = catalog.view(selection, 0)
    run = Runs(0, min(_SAMPLE_ROWS, view.table.rows))
    producer = Producer(Reading.of_first_rows(view), catalog.budget, check)
    with problems.recorded(view):
        if query.row is not None:
            return grid.cell_as_json(producer, run, query.row, query.column)
        with grid.read(producer, run) as shown:
            shown.omitted_columns = len(schema) - len(shown.columns)
            return shown.model_dump_json()


def batch_at(catalog: Catalog, query: GridQuery, check: Check) -> str:
    with batch.locate(catalog, query.dataset, query, check) as (located, producer, run):
        if query.row is not None:
            return grid.cell_as_json(producer, run, query.row, query.column)
        with grid.read(producer, run) as shown:
            return BatchGrid(**dict(located), grid=shown).model_dump_json()
