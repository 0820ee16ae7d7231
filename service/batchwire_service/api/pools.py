"""Running a gRPC handler on a pool of its own, so that it takes no thread from trainers."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def on_pool(pool: ThreadPoolExecutor, handler: Callable[..., Any]) -> Callable[..., Any]:
    """Makes grpcio run `handler` on `pool`, as it does for its own health service."""
    marked: Any = functools.partial(handler)
    marked.experimental_thread_pool = pool
    return marked  # type: ignore[no-any-return]
