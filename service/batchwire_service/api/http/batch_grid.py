"""The batch at a step, for the status page."""

from pydantic import BaseModel

from batchwire_service.api.http import batch, grid
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.tables.base import Check


class Query(batch.Query):
    dataset: str


class BatchGrid(BaseModel):
    """Like `models.Batch`, with the values of the first rows as a grid."""

    dataset: str
    fingerprint: str
    steps: int
    row_ids: list[int]
    repeated: bool
    grid: grid.Grid


def as_json(catalog: Catalog, query: Query, check: Check) -> str:
    with (
        batch.locate(catalog, query.dataset, query, check) as step,
        grid.read(step.producer, step.view.schema, step.head, catalog.budget) as shown,
    ):
        return BatchGrid(
            dataset=step.view.name,
            fingerprint=step.view.dataset.fingerprint,
            steps=step.steps,
            row_ids=step.row_ids,
            repeated=step.repeated,
            grid=shown,
        ).model_dump_json()
