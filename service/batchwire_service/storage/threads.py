"""The two thread pools that talk to stores: `requests` for single requests, and `tasks`.

A task may wait for requests, but a request never waits for a task, so neither pool can deadlock.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

# One connection to S3 gives under 100 MB/s, or some thirty small objects a second.
CONNECTIONS = 64
TASKS = 32

requests = ThreadPoolExecutor(CONNECTIONS, "batchwire-request")
tasks = ThreadPoolExecutor(TASKS, "batchwire-fetch")


def awaited(future: Future[T], tick: Callable[[], None]) -> T:
    """Waits for a result, and meanwhile calls `tick`, which raises if the server is stopping."""
    while not wait([future], 0.2).done:
        tick()
    return future.result()


def abandonable(work: Callable[[], T], tick: Callable[[], None]) -> T:
    """Runs `work` that cannot be interrupted on a thread, which is left behind if `tick` raises."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="batchwire-wait", daemon=True).start()
    return awaited(result, tick)
