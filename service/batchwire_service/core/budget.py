"""The one budget for the server's own buffers."""

import contextlib
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import FullError, LimitError
from batchwire_service.core.sizes import human

# How long a decoder waits for memory. Other decodes end by themselves, and free theirs.
DECODE_WAIT_SECONDS = 30
# Nothing announces that a worker has rested long enough to be evicted.
_LOOK_SECONDS = 0.25


class Budget:
    """The memory that the server's buffers may take, from which each claims its share.

    A stalled trainer may never give its claim back, so no claim queues for long.

    Args:
        evict: Drops something that is only cached, and says whether there was any.

    Attributes:
        used: What the buffers have claimed.
        workers: What the worker processes hold besides. Their pool keeps it up to date.
        workers_share: The most that the workers are charged. One worker runs whatever its size,
            and must leave room for the streams that it serves.
    """

    def __init__(self, limit: int, evict: Callable[[], bool] = lambda: False) -> None:
        self.limit, self.workers_share = limit, limit // 2
        self.used = self.workers = 0
        self._evict = evict
        # What each thread has in `claim` blocks. Waiting for others cannot free that.
        self._claimed = Counter[int]()
        # Reentrant, because evicting gives back on the same thread.
        self._freed = threading.Condition(threading.RLock())

    @property
    def workers_charge(self) -> int:
        return min(self.workers, self.workers_share)

    @property
    def free(self) -> int:
        return self.limit - self.used - self.workers_charge

    def take(self, size: int, purpose: str, wait: float = 0, held: int = 0) -> None:
        """Claims `size` bytes until they are given back, waiting up to `wait` seconds for room.

        Raises `FullError` if others hold the room, and `LimitError` if there never is any.
        `held` is what the caller keeps while it waits, besides its claims.
        """

        def fits() -> bool:
            while size > self.free and self._evict():
                pass
            return size <= self.free

        with self._freed:
            can_fit = size + held + self._claimed[threading.get_ident()] <= self.limit
            deadline = time.monotonic() + wait
            while not (can_fit and fits()):
                if not can_fit or (left := deadline - time.monotonic()) <= 0:
                    raise (FullError if can_fit else LimitError)(
                        f"{purpose} needs {human(size)} of the server's memory, but "
                        f"{human(max(0, self.free))} of {human(self.limit)} is free. "
                        "Raise --memory-limit."
                    )
                self._freed.wait(min(left, _LOOK_SECONDS))
            self.used += size

    def take_spare(self, size: int) -> bool:
        """Claims bytes for work done ahead, if a quarter of the budget stays free for streams."""
        with self._freed:
            spare = self.used + self.workers_charge + size <= self.limit * 3 // 4
            self.used += size * spare
            return spare

    def give(self, size: int) -> None:
        with self._freed:
            self.used -= size
            self._freed.notify_all()

    def giver(self, size: int) -> Callable[[object], None]:
        """The callback by which a future gives a claim back once it is done."""
        return lambda _: self.give(size)

    def array(self, length: int, dtype: DTypeLike, purpose: str) -> Array:
        """Makes an array of zeros, whose bytes are claimed for as long as it lives."""
        self.take(length * np.dtype(dtype).itemsize, purpose)
        array = np.zeros(length, dtype)
        weakref.finalize(array, self.give, array.nbytes)
        return array

    @contextlib.contextmanager
    def claim(self, size: int, purpose: str, wait: float = 0, held: int = 0) -> Iterator[None]:
        thread = threading.get_ident()
        with self._freed:
            self.take(size, purpose, wait, held)
            self._claimed[thread] += size
        try:
            yield
        finally:
            with self._freed:
                self._claimed[thread] -= size
                if not self._claimed[thread]:
                    del self._claimed[thread]
                self.give(size)
