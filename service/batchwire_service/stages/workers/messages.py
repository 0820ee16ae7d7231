"""What the server and a worker say to each other, as pickles. Both ends are the server's own."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class WorkerCall(NamedTuple):
    """Asks for `function(*each)`, for each of `arguments` in turn.

    Attributes:
        key: Names the function, which the worker keeps.
        function: Its pickle, unless the worker has it already.
        dropped: The keys of functions that will not be called again.
        slots: Where in the arena each value's buffers go, if anywhere.
    """

    key: int
    function: bytes | None
    dropped: list[int]
    arguments: Sequence[tuple[Any, ...]]
    slots: Sequence[int | None]


class Claim(NamedTuple):
    """Asks for some of the server's budget, or gives it back if `size` is negative.

    The answer is None, or the error to raise.
    """

    size: int
    purpose: str = ""
    wait: float = 0


class Told(NamedTuple):
    """Values for the `hear` of the call under way. The answer is None, or an error to raise."""

    values: tuple[Any, ...]


class Loaded:
    """Says that the worker has the call's function, and has imported what that needs."""


# A pickle, and where in its slot each of its out-of-band buffers begins and ends.
Pickled = tuple[bytes, list[tuple[int, int]]]


class Result(NamedTuple):
    """Ends a call.

    Attributes:
        values: What was returned, unless there was an `error`.
        memory: The worker's private bytes, if it measured them after this call.
    """

    values: list[Pickled]
    error: Exception | None
    memory: int | None


Reply = Claim | Loaded | logging.LogRecord | Result | Told


def ask(_: Claim | Told, /) -> None:
    """Sends a message and raises any error that answers it. A worker puts its own in this place."""


def tell(*values: Any) -> None:
    """In a worker, calls the server's `hear` with these values. That also shows progress."""
    ask(Told(values))


def trace(function: Callable[[int], object], count: int) -> None:
    """Calls `function` with each number below `count`, and first tells the server that number."""
    for at in range(count):
        tell(at)
        with contextlib.suppress(Exception):
            function(at)
