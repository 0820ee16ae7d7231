"""The server's errors as HTTP answers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse

from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_service.api.http.models import Problem
from batchwire_service.core.errors import DataError, LimitError, NotFoundError, NotReadyError
from batchwire_service.datasets.view import View

# The first that fits counts.
_STATUSES = {
    OptionError: (400, "An argument does not fit the dataset."),
    NotFoundError: (404, "There is no such dataset."),
    LimitError: (429, "A limit would be passed, such as that on memory."),
    NotReadyError: (503, "The dataset or selection is being prepared, or the server is stopping."),
    BatchwireError: (409, "The dataset cannot be served."),
}

RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": meaning} for status, meaning in _STATUSES.values()
}


@contextlib.contextmanager
def recorded(view: View) -> Iterator[None]:
    """Counts a failure to read the view's rows as a serving error, since trainers would meet it."""
    try:
        yield
    except DataError as error:
        view.dataset.errors.add(view.name, error)
        raise


async def answer(_: Request, error: Exception) -> JSONResponse:
    """Turns one of the server's errors into an HTTP answer with a fitting status."""
    status = next(status for kind, (status, _) in _STATUSES.items() if isinstance(error, kind))
    detail = str(error).encode(errors="backslashreplace").decode()
    return JSONResponse({"detail": detail}, status, {"Retry-After": "1"} if status == 503 else None)
