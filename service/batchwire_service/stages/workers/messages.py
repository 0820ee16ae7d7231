"""What the server and a worker say to each other, as pickles. Both ends are the server's own."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class WorkerCall(NamedTuple):
    """Asks for `function(*each)`, for each of `arguments` in turn.

    Attributes:
        key: Names the function, which the worker keeps.
        function: Its pickle, unless the worker has it already.
        dropped: The keys of functions that will not be called again.
        slots: Where in the arena each value's buffers go, if anywhere.
        traced: Asks for a `Began` before each tuple, and for no values or errors. It serves to find
            which tuple crashes the worker.
    """

    key: int
    function: bytes | None
    dropped: list[int]
    arguments: Sequence[tuple[Any, ...]]
    slots: Sequence[int | None]
    traced: bool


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


class Began(NamedTuple):
    """Says which of a traced call's `arguments` the worker is about to use."""

    at: int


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


Reply = Began | Claim | Loaded | logging.LogRecord | Result | Told

# Stands for the server's `Budget` in the pickle of a function.
BUDGET = "budget"


def ask(_: Claim | Told, /) -> None:
    """Sends a message and raises any error that answers it. A worker puts its own in this place."""


def tell(*values: Any) -> None:
    """In a worker, calls the server's `hear` with these values. That also shows progress."""
    ask(Told(values))


@dataclass(frozen=True, eq=False)
class Telling:
    """A function for a worker, which is given `tell` after its other arguments."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, tell)
