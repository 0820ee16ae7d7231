"""The one budget for the server's own buffers."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from batchwire_service.core.errors import LimitError
from batchwire_service.core.sizes import human


class Budget:
    """A stalled trainer may never give its claim back, so no claim queues for long.

    Attributes:
        reclaim: Drops something that is only cached, and says whether there was any.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.reclaim: Callable[[], bool] = lambda: False
        # Reentrant, because reclaiming gives back on the same thread.
        self._freed = threading.Condition(threading.RLock())

    def take(self, size: int, purpose: str, wait: float = 0) -> None:
        def fits() -> bool:
            while self.used + size > self.limit and self.reclaim():
                pass
            return self.used + size <= self.limit

        with self._freed:
            if size > self.limit or not self._freed.wait_for(fits, wait):
                raise LimitError(
                    f"{purpose} needs {human(size)} of the server's memory, but "
                    f"{human(self.limit - self.used)} of {human(self.limit)} is free. "
                    "Raise --memory-limit."
                )
            self.used += size

    def take_spare(self, size: int) -> bool:
        """For work done ahead. It never takes the last quarter, which is left for new streams."""
        with self._freed:
            spare = self.used + size <= self.limit * 3 // 4
            self.used += size * spare
            return spare

    def give(self, size: int) -> None:
        with self._freed:
            self.used -= size
            self._freed.notify_all()

    @contextlib.contextmanager
    def claim(self, size: int, purpose: str, wait: float = 0) -> Iterator[None]:
        self.take(size, purpose, wait)
        try:
            yield
        finally:
            self.give(size)
