"""The last few minutes of memory and throughput, so that charts are not empty on opening."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

from pydantic import BaseModel

from batchwire_service.core import machine
from batchwire_service.serving.state import ServerState

_EVERY_SECONDS, _MAX_POINTS = 1, 300


class Point(BaseModel):
    """Memory and throughput at one moment."""

    seconds: float
    budget_bytes: int
    anonymous_bytes: int | None
    rows_per_second: float
    bytes_per_second: float


class History:
    """Records a point each second, and keeps the latest."""

    def __init__(self, state: ServerState) -> None:
        self._budget, self._streams = state.catalog.budget, state.streams
        self._points: deque[Point] = deque(maxlen=_MAX_POINTS)

    def snapshot(self) -> list[Point]:
        """The recorded points, oldest first. Their `seconds` count from the server's start."""
        return list(self._points)

    @contextlib.asynccontextmanager
    async def recording(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._record())
        try:
            yield
        finally:
            task.cancel()

    async def _record(self) -> None:
        began = last = time.monotonic()
        last_rows = last_bytes = 0
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            now, totals = time.monotonic(), list(self._streams.totals.values())
            rows, size = sum(t.rows for t in totals), sum(t.bytes for t in totals)
            point = Point(
                seconds=round(now - began, 2),
                budget_bytes=self._budget.used + self._budget.workers,
                anonymous_bytes=machine.process_memory().anonymous_bytes,
                rows_per_second=round((rows - last_rows) / (now - last), 2),
                bytes_per_second=round((size - last_bytes) / (now - last)),
            )
            self._points.append(point)
            last, last_rows, last_bytes = now, rows, size
