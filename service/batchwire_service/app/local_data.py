"""Turning the tables and objects that `local` is given into files and settings for its server."""

import functools
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from batchwire_proto.errors import OptionError

# The name under which `local_objects` is copied into the folder.
_MODULE = "__local__"
_UNNAMED = "data"
_CACHED = type(functools.cache(len))

# The settings of one dataset.
Table = dict[str, Any]


class LocalData:
    """Saves tables and objects in a folder, which must be on the server's import path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        shutil.copy(Path(__file__).with_name("local_objects.py"), folder / f"{_MODULE}.py")

    def datasets(self, given: Any) -> str | dict[str, Table]:
        """The settings of each dataset by its name, or just the path if that is all there is."""
        if _is_path(given):
            return os.fsdecode(given)
        named = (
            given if isinstance(given, Mapping) and not _is_columns(given) else {_UNNAMED: given}
        )
        return {name: self._dataset(data) for name, data in named.items()}

    def function(self, value: Any) -> Any:
        """A setting's value, with a `module:function` name in place of a function."""
        return self._pickled(value) if callable(value) else value

    def _dataset(self, data: Any) -> Table:
        if _is_path(data):
            return {"path": os.fspath(data)}
        if isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__"):
            return {"path": self._saved(data)}
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise OptionError(
                "local() takes a path, a table, a dict of arrays, or a dataset with __len__ and "
                f"__getitem__, which a {type(data).__name__} is not."
            )
        return {"source": self._pickled(data)}

    def _saved(self, data: Any) -> str:
        import pyarrow as pa

        from batchwire_service.user_code import columns
        from batchwire_service.user_code.values import MisfitError

        try:
            table = pa.table(columns.record_batch(data) if isinstance(data, Mapping) else data)
        except MisfitError as error:
            raise OptionError(f"The dict for local() {error}") from None
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise OptionError(f"This {type(data).__name__} makes no table: {error}") from None
        # Of a dict's columns, only those whose type Arrow lacks have metadata.
        for field in (f for f in table.schema if f.metadata and isinstance(data, Mapping)):
            raise OptionError(
                f"{field.name!r} is bfloat16 or complex, which no Arrow table holds. Convert it, "
                "or give local() a dataset such as torch's TensorDataset."
            )
        path = self._fresh("table", ".arrow")
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max(1, len(table) * 2**24 // max(1, table.nbytes)))
        return str(path)

    def _pickled(self, value: Any) -> str:
        """Pickles an object, and gives its name, which fingerprints hold and so may never vary."""
        name = getattr(value, "__name__", type(value).__name__)
        path = self._fresh(re.sub(r"\W", "", str(name)), ".pickle")
        try:
            with path.open("wb") as file:
                _dump(value, file)
        except Exception as error:
            raise OptionError(
                f"local() sends {name} to its workers as a pickle, which failed: {error}. Open "
                "files and connections when a row is first read, and not in __init__, or name a "
                "function that makes it, as in local('python:module:function')."
            ) from error
        return f"{_MODULE}:{path.stem}"

    def _fresh(self, stem: str, suffix: str) -> Path:
        path, number = self._folder / f"{stem}{suffix}", 1
        while path.exists():
            number += 1
            path = self._folder / f"{stem}_{number}{suffix}"
        return path


def _dump(value: object, file: BinaryIO) -> None:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = cloudpickle.Pickler.dispatch_table.new_child({_CACHED: _reduce_cached})

    Pickler(file).dump(value)


def _reduce_cached(function: Any) -> Any:
    """Pickles a function under `lru_cache`. Pickle would name it, which fails for a script's."""
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return function.__qualname__
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_columns(given: Mapping[Any, Any]) -> bool:
    """Whether a dict is one dataset's columns, and not several datasets by name."""

    def is_column(value: Any) -> bool:
        is_table = hasattr(value, "columns")
        return isinstance(value, list | tuple) or (hasattr(value, "__array__") and not is_table)

    return bool(given) and all(map(is_column, given.values()))
