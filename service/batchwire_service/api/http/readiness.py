"""Whether the server should be sent trainers. Anyone may ask, so no name or path is told."""

from batchwire_service.api.http.models import Readiness
from batchwire_service.datasets.catalog import Catalog


def of(catalog: Catalog) -> Readiness:
    entries = list(catalog.entries.values())
    states = {entry.state for entry in entries}
    progress = sum(entry.progress if entry.state == "preparing" else 1 for entry in entries) / len(
        entries
    )
    if catalog.stopping.is_set():
        return Readiness(ready=False, status="stopping", progress=progress)
    if "preparing" in states:
        return Readiness(ready=False, status="preparing", progress=progress)
    if "ready" not in states:
        cause = "No dataset can be served. The server's log says why."
        return Readiness(ready=False, status="failed", progress=progress, cause=cause)
    return Readiness(ready=True, status="ready", progress=progress)
