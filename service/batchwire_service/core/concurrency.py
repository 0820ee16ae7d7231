"""Doing work ahead on a pool, within a bound."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import repeat
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")


def ordered_map(
    pool: Executor, work: Callable[[A], T], items: Iterable[A], ahead: int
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


def on_threads(work: Callable[[A], T], items: Iterable[A], threads: int) -> list[T]:
    """The results of `work` for all items, from so many threads. One means this thread."""
    if threads == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes each item on another thread while the one before is used. None of them may be None."""
    with ThreadPoolExecutor(1, "batchwire-read") as pool:
        for item in ordered_map(pool, lambda each: next(each, None), repeat(items), 1):
            if item is None:
                return
            yield item
