"""The one budget for the server's own buffers."""

import contextlib
import threading
from collections.abc import Iterator

from batchwire_service.errors import LimitError
from batchwire_service.sizes import human


class Budget:
    """A claim that does not fit is refused, not queued: a stalled trainer may never give back."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def claim(self, size: int, purpose: str) -> Iterator[None]:
        with self._lock:
            if self.used + size > self.limit:
                raise LimitError(
                    f"{purpose} needs {human(size)} of the server's memory, but "
                    f"{human(self.limit - self.used)} of {human(self.limit)} is free. "
                    "Raise --memory-limit."
                )
            self.used += size
        try:
            yield
        finally:
            with self._lock:
                self.used -= size
