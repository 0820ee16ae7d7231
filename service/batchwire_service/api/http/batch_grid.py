"""The batch at a step, for the status page."""

from pydantic import NonNegativeInt

from batchwire_service.api.http import batch, grid
from batchwire_service.api.http.models import Traced
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.tables.base import Check


class GridQuery(batch.Query):
    """The batch route's arguments. With `row`, only the cell there and at `column` is wanted."""

    dataset: str
    row: NonNegativeInt | None = None
    column: NonNegativeInt = 0


class BatchGrid(Traced):
    """Like `models.Batch`, with the values of the first rows as a grid."""

    dataset: str
    fingerprint: str
    steps: int
    row_ids: list[int]
    repeated: bool
    grid: grid.Grid


def as_json(catalog: Catalog, query: GridQuery, check: Check) -> str:
    budget = catalog.budget
    with batch.locate(catalog, query.dataset, query, check) as step:
        if query.row is not None:
            return grid.cell_as_json(step.producer, step.head, query.row, query.column, budget)
        with grid.read(step.producer, step.view.schema, step.head, budget) as shown:
            return BatchGrid(
                **dict(step.traced),
                dataset=step.view.name,
                fingerprint=step.view.dataset.fingerprint,
                steps=step.steps,
                row_ids=step.row_ids,
                repeated=step.repeated,
                grid=shown,
            ).model_dump_json()
