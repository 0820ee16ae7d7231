"""Running a gRPC handler on other threads than those that trainers need."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def on_pool(pool: ThreadPoolExecutor, handler: Callable[..., Any]) -> Callable[..., Any]:
    """`handler`, with the mark by which grpcio's own health service chooses its pool."""
    marked: Any = functools.partial(handler)
    marked.experimental_thread_pool = pool
    return marked  # type: ignore[no-any-return]
