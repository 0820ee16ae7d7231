"""Finding the user's own function by its name, and calling it."""

import functools
import importlib
import inspect
import operator
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.stages.base import Seeds

# What went wrong, in a line and in full.
Failure = tuple[str, str]


@dataclass(frozen=True)
class UserFunction:
    """A `module:function`, which a process imports when it first calls it."""

    name: str

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch | Failure:
        """Failures are returned as text, since the user's exception may not pickle."""
        function, takes_augment = _load(self.name)
        options = {"augment": seeds.augment} if takes_augment else {}
        try:
            result = function(batch, seeds.values, **options)
        except BaseException as error:
            return f"raised {type(error).__name__}: {error}", traceback.format_exc()
        if not isinstance(result, pa.RecordBatch):
            return f"returned a {type(result).__name__}, not a pyarrow.RecordBatch", ""
        return result


@functools.cache
def _load(name: str) -> tuple[Callable[..., object], bool]:
    module, _, path = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function: Callable[..., object] = operator.attrgetter(path)(importlib.import_module(module))
        return function, "augment" in inspect.signature(function).parameters
    except (Exception, SystemExit) as error:
        raise DataError(
            f"Cannot load the transform {name}: {type(error).__name__}: {error}. Its module must "
            "be installed, or lie in the working folder or beside batchwire.toml."
        ) from error
