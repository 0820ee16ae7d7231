"""The threads that wait for a store.

A task may wait for requests, and a request for nothing else, so neither pool can deadlock.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")

# One connection to S3 gives under 100 MB/s, or some thirty small objects a second.
CONNECTIONS = 64
TASKS = 32

requests = ThreadPoolExecutor(CONNECTIONS, "batchwire-request")
tasks = ThreadPoolExecutor(TASKS, "batchwire-fetch")


def in_order(
    pool: ThreadPoolExecutor, work: Callable[[A], T], items: Iterable[A], ahead: int
) -> Iterator[T]:
    """Like `pool.map`, but it begins only `ahead` items beyond the one that is waited for."""
    begun: deque[Future[T]] = deque()
    try:
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) > ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        for future in begun:
            future.cancel()
