"""A dataset's columns and first rows, for the status page."""

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.steps import Runs
from batchwire_service.api.http import grid
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.producer import Producer
from batchwire_service.tables.base import Check

_ROWS = 4


def as_json(catalog: Catalog, name: str, check: Check) -> str:
    schema, budget = catalog.find(name).require().schema, catalog.budget
    view = catalog.view(pb.Selection(dataset=name, columns=schema.names[: grid.MAX_COLUMNS]), 0)
    run = Runs(0, min(_ROWS, view.table.rows))
    with grid.read(Producer(view, None, budget, check), view.schema, run, budget) as shown:
        shown.omitted_columns = len(schema) - len(shown.columns)
        return shown.model_dump_json()
