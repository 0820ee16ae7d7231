"""The global random generators of a worker, which runs one row at a time."""

import random
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# Not one that users' code would seed with.
_ANY_SEED = 0x9E3779B97F4A7C15


def seed(value: int) -> None:
    """Loader states resume into the rows that this gives, so it may never change."""
    random.seed(value)
    # NumPy and torch would draw the same numbers from the same 32 bits. Torch takes the lower.
    np.random.seed(value >> 32)
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` would seed every accelerator too.
        torch.default_generator.manual_seed(value)


def seeded(value: int, make: Callable[[], T]) -> T:
    """`make()` after seeding. It is called again if it imported torch, which was then unseeded."""
    had_torch = "torch" in sys.modules
    seed(value)
    made = make()
    if had_torch or "torch" not in sys.modules:
        return made
    use_one_thread()
    return seeded(value, make)


def use_one_thread() -> None:
    """The other cores have workers of their own, and sums depend on the number of threads."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def without_draws(make: Callable[[], T]) -> T | None:
    """`make()`, or None if it used a generator, which changes the numbers that come next."""
    seed(_ANY_SEED)
    expected = _next_numbers()
    seed(_ANY_SEED)
    made = make()
    return made if _next_numbers() == expected else None


def _next_numbers() -> object:
    torch = sys.modules.get("torch")
    return (
        random.random(),
        np.random.rand(),
        torch and torch.randint(2**62, (), device="cpu").item(),
    )
