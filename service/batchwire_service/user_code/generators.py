"""Seeding and watching the global random generators of `random`, NumPy and torch."""

import importlib.machinery
import importlib.util
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# A seed that users' code is unlikely to choose itself.
_ANY_SEED = 0x9E3779B97F4A7C15


class _TorchFinder:
    """Seeds torch as soon as users' code has imported it, since its next line may draw from it."""

    def __init__(self) -> None:
        self.seed, self._is_searching = 0, False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module
            loader.exec_module = lambda module: self._import(execute, module)
        return spec

    def _import(self, execute: Callable[[Any], None], module: Any) -> None:
        """Imports torch so that the row under way draws as if an earlier row had imported it."""
        python, numpy = random.getstate(), np.random.get_state()
        execute(module)
        random.setstate(python)
        np.random.set_state(numpy)
        module.default_generator.manual_seed(self.seed)
        use_one_thread()


_finder = _TorchFinder()


def seed(value: int) -> None:
    """Seeds `random`, NumPy and torch. Loader states depend on how, so that may never change."""
    random.seed(value)
    # NumPy and torch would draw the same numbers from the same 32 bits. Torch takes the lower.
    np.random.seed(value >> 32)
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` would seed every accelerator too.
        torch.default_generator.manual_seed(value)
        return
    _finder.seed = value
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def seed_for_setup() -> None:
    """Makes every worker import the same module and make the same dataset, even if that draws."""
    seed(0)
    use_one_thread()


def seed_for_epoch(epoch: int) -> None:
    """Makes a source's `set_epoch` draw alike in every worker. This too may never change."""
    seed(_ANY_SEED * (epoch + 2) % 2**64)


def use_one_thread() -> None:
    """Keeps torch to one thread. Other cores have their own workers, and threads change sums."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def without_draws(make: Callable[[], T]) -> T | None:
    """Gives `make()`, or None if that drew from a generator, as the next numbers show."""
    seed(_ANY_SEED)
    expected = _next_numbers()
    seed(_ANY_SEED)
    made = make()
    return made if _next_numbers() == expected else None


def state() -> object:
    """A value that changes whenever a generator is used. Unlike seeding, any thread may take it."""
    torch: Any = sys.modules.get("torch")
    numpy: Any = np.random.get_state()
    # Another thread may be importing torch.
    theirs = getattr(torch, "default_generator", None)
    return random.getstate(), numpy[1][0], numpy[2:], theirs and bytes(theirs.get_state().numpy())


def _next_numbers() -> object:
    torch = sys.modules.get("torch")
    return (
        random.random(),
        np.random.rand(),
        torch and torch.randint(2**62, (), device="cpu").item(),
    )
