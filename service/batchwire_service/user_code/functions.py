"""Finding the user's code by its name, and calling a `map` or `transform`."""

import functools
import importlib
import inspect
import logging
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchwire_service.core.errors import DataError
from batchwire_service.user_code import generators, modules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UserFunction:
    """Names the function of a `map` or `transform`, which each process imports for itself."""

    name: str
    setting: str
    _texts: modules.Texts = field(default_factory=modules.Texts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Imports the function while a worker loads a call, which gets more time than a row."""
        vars(self).update(state)
        generators.seed_for_setup()
        _load(self.name, self.setting)

    def roots(self) -> list[object]:
        """The objects that the code's identity is worked out from."""
        return [_load(self.name, self.setting)[0]]

    @property
    def takes_augment(self) -> bool:
        return _load(self.name, self.setting)[1]

    def told(self, augment: bool) -> Callable[..., object]:
        """The function, given `augment` if it has a parameter of that name."""
        function, takes_augment = _load(self.name, self.setting)
        return functools.partial(function, augment=augment) if takes_augment else function


def find(name: str, setting: str) -> Any:
    """Imports what `module:function` names. `setting` is the one that gave the name."""
    module, _, path = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    modules.watch()
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        if module not in sys.modules and not isinstance(error, ModuleNotFoundError):
            log.exception("Importing %s failed.", module)
        remedy = (
            "Its module must be installed, or lie in the working folder or beside batchwire.toml"
        )
        if file := getattr(sys.modules.get(module), "__file__", None):
            remedy = f"The module is {file}. If that hides yours, give yours another name"
        problem = f"{type(error).__name__}: {error}"
        raise DataError(f"Cannot load the {setting} {name}: {problem}. {remedy}.") from error


@functools.cache
def _load(name: str, setting: str) -> tuple[Callable[..., object], bool]:
    """A function, and whether it has a parameter `augment`."""
    function = find(name, setting)
    try:
        return function, "augment" in inspect.signature(function).parameters
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot load the {setting} {name}: {error}. Name a function.") from error


def raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}"
