"""What the server and a worker say to each other, as pickles. Both ends are the server's own."""

import logging
from typing import Any, NamedTuple


class Call(NamedTuple):
    """Asks for `function(*arguments)`.

    Attributes:
        key: Names the function, which the worker keeps.
        function: Its pickle, unless the worker has it already.
        dropped: The keys of functions that will not be called again.
        slot: Where in the arena the result's buffers go, if anywhere.
    """

    key: int
    function: bytes | None
    dropped: list[int]
    arguments: tuple[Any, ...]
    slot: int | None


class Claim(NamedTuple):
    """Asks for some of the server's budget, or gives it back if `size` is negative.

    The answer is None, or the error to raise.
    """

    size: int
    purpose: str = ""
    wait: float = 0


class Result(NamedTuple):
    """Ends a call.

    Attributes:
        value: The pickle of what was returned, or of the error if it `failed`.
        buffers: Where in the slot the pickle's out-of-band buffers begin and end.
        loaded: Whether the worker now has the function.
        memory: The bytes that the worker holds, if it has just looked.
    """

    value: bytes
    buffers: list[tuple[int, int]]
    failed: bool
    loaded: bool
    memory: int | None


Reply = Claim | logging.LogRecord | Result

# Stands for the server's `Budget` in the pickle of a function.
BUDGET = "budget"
