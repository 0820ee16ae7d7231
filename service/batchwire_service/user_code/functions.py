"""Finding the user's code by its name."""

import functools
import importlib
import inspect
import logging
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchwire_service.core.errors import DataError

log = logging.getLogger(__name__)


def find(name: str, setting: str) -> Any:
    """What `module:function` names. `setting` is the one that gave it."""
    module, _, path = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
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
def with_augment(name: str, setting: str, augment: bool) -> Callable[..., object]:
    """A function, which is told `augment` if it has a parameter of that name."""
    function: Callable[..., object] = find(name, setting)
    try:
        takes_augment = "augment" in inspect.signature(function).parameters
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot load the {setting} {name}: {error}. Name a function.") from error
    return functools.partial(function, augment=augment) if takes_augment else function


def raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}"
