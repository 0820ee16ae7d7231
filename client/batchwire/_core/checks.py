"""Checks of users' arguments. Each error names the argument and its value."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

from batchwire_proto.errors import OptionError


def integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    # A checkpoint may hold anything, and a tensor's `__index__` can raise any error.
    with contextlib.suppress(Exception):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    unbounded = most == 2**63 - 1 and not (isinstance(value, int) and value > most)
    bounds = f"of at least {least}" if unbounded else f"from {least} to {most}"
    raise OptionError(f"{name} must be an integer {bounds}, not {shown(value)}.")


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise OptionError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def names(name: str, value: Any) -> list[str]:
    """Checks an argument that is one name or several, and gives a list."""
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in listed):
        raise OptionError(f"{name} must be a name or a list of names, not {value!r}.")
    return listed


def shown(value: Any) -> str:
    """A value's repr for an error, cut short. An integer of 5,000 digits has none."""
    with contextlib.suppress(Exception):
        return shortened(repr(value), 600)
    return f"an unprintable {type(value).__name__}"


def shortened(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[:most]}..."
