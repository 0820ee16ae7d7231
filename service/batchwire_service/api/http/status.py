"""The status page: its files, and the answers that only it reads."""

import uuid
from importlib import resources
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from batchwire_proto import VERSION
from batchwire_service.api.http import panels
from batchwire_service.api.http.caller import CallerCheck
from batchwire_service.api.http.history import History, Point
from batchwire_service.api.http.models import DatasetInfo, Memory, Readiness
from batchwire_service.serving.state import ServerState

_SCRIPTS = ("page", "batch", "chart", "datasets", "grid", "header", "server", "show", "trainers")
_FILES = {"page.css": "text/css"} | {f"{name}.js": "text/javascript" for name in _SCRIPTS}
# Trusted types make the browser refuse any script that would turn text into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Status(BaseModel):
    """All that the page asks for at each poll. `instance` is new at each start of the server."""

    instance: str
    version: str
    shard: str | None
    readiness: Readiness
    memory: Memory
    datasets: list[DatasetInfo]
    history: list[Point]


def make_router(state: ServerState, history: History) -> APIRouter:
    router, catalog, instance = APIRouter(), state.catalog, uuid.uuid4().hex

    @router.get("/", response_class=HTMLResponse)
    def page() -> Response:
        """The status page."""
        return _file("index.html", "text/html")

    @router.get("/status/now", include_in_schema=False)
    def now() -> Response:
        shard, entries = catalog.shard, catalog.entries.values()
        status = Status(
            instance=instance,
            version=VERSION,
            shard=str(shard) if shard else None,
            readiness=Readiness.of(catalog),
            memory=Memory.of(state),
            datasets=[DatasetInfo.of(entry, schema=False) for entry in entries],
            history=history.snapshot(),
        )
        return _json(status.model_dump_json())

    @router.get("/status/sample", include_in_schema=False)
    def sample_rows(query: Annotated[panels.PanelQuery, Query()], check: CallerCheck) -> Response:
        return _json(panels.sample(catalog, query, check))

    @router.get("/status/batch", include_in_schema=False)
    def batch_rows(query: Annotated[panels.GridQuery, Query()], check: CallerCheck) -> Response:
        return _json(panels.batch_at(catalog, query, check))

    @router.get("/status/{name}", include_in_schema=False)
    def asset(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return _file(name, _FILES[name])

    return router


def _file(name: str, media_type: str) -> Response:
    content = (resources.files("batchwire_service.api.http") / "page" / name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=media_type)


def _json(text: str) -> Response:
    return Response(text, headers=_HEADERS, media_type="application/json")
