"""The HTTP routes."""

from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import generate_latest
from starlette.routing import Match
from starlette.types import Scope

from batchwire_proto import VERSION
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_service.api.http import batch, metrics, models, problems, status
from batchwire_service.api.http.caller import CallerCheck
from batchwire_service.api.http.history import History
from batchwire_service.api.http.models import Readiness
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.state import ServerState


def make_app(state: ServerState) -> FastAPI:
    catalog, history, exporter = state.catalog, History(state), metrics.Exporter(state)
    app = FastAPI(
        title="batchwire",
        version=VERSION,
        # FastAPI's own documentation pages load scripts from outside.
        docs_url=None,
        redoc_url=None,
        lifespan=lambda _: history.recording(),
    )
    app.add_exception_handler(BatchwireError, problems.answer)

    # The probes are async, so that they never queue for a thread behind slower routes.
    @app.get("/health")
    async def health() -> models.Health:
        """Answers while the process works, also while it prepares data."""
        return models.Health()

    @app.get("/ready", responses={503: {"model": Readiness}})
    async def ready(response: Response) -> Readiness:
        """200 once preparing has ended and some dataset is served, else 503."""
        answer = Readiness.of(catalog)
        response.status_code = 200 if answer.ready else 503
        return answer

    @app.get("/memory")
    def read_memory() -> models.Memory:
        """What the server and its trainers hold. A figure that cannot be read is null."""
        return models.Memory.of(state)

    @app.get("/metrics", response_class=PlainTextResponse)
    def read_metrics() -> Response:
        """Prometheus metrics. A figure that cannot be read is left out."""
        return Response(generate_latest(exporter), media_type=metrics.MEDIA_TYPE)

    @app.get("/datasets")
    def datasets() -> list[models.DatasetInfo]:
        """Every dataset, with those that failed."""
        return [models.DatasetInfo.of(entry) for entry in catalog.entries.values()]

    def read_batch(
        name: str, query: Annotated[batch.Query, Query()], check: CallerCheck
    ) -> Response:
        """The rows that a `Loader` with these arguments gets at a step."""
        return Response(batch.as_json(catalog, name, query, check), media_type="application/json")

    app.router.add_api_route(
        "/datasets/{name:path}/batch",
        read_batch,
        response_model=models.Batch,
        responses=problems.RESPONSES,
        route_class_override=_unless_a_name(catalog),
    )

    @app.get("/datasets/{name:path}", responses={404: problems.RESPONSES[404]})
    def dataset(name: str) -> models.DatasetInfo:
        """One dataset."""
        try:
            return models.DatasetInfo.of(catalog.find(name))
        except OptionError as error:
            raise HTTPException(404, str(error)) from None

    app.include_router(status.make_router(state, history))
    return app


def _unless_a_name(catalog: Catalog) -> type[APIRoute]:
    """A class for the batch route, which leaves alone a dataset whose name ends in `/batch`.

    A request for such a name, with no query, gets that dataset's description.
    """

    class Route(APIRoute):
        def matches(self, scope: Scope) -> tuple[Match, Scope]:
            name = scope["path"].removeprefix("/datasets/")
            if name in catalog.entries and not scope.get("query_string"):
                return Match.NONE, {}
            return super().matches(scope)

    return Route
