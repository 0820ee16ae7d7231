"""Keeping every process of a server to one version of the user's modules.

A worker may start days after the server, when the files have been edited. So each process keeps
the text of the user's modules that it imports or may import later, the server collects those texts,
and later workers import from them in place of the files. Installed packages are left to Python.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from itertools import product
from pathlib import Path
from types import CodeType
from typing import Any

from batchwire_service.core.errors import DataError

_OURS = ("batchwire", "batchwire_proto", "batchwire_service")
_STANDARD = sysconfig.get_path("stdlib"), "<frozen"

# The text of each module by its path, and the paths that this process has imported.
texts: dict[str, bytes] = {}
_imported: set[str] = set()


class Texts:
    """Brings the texts that one process has to another, by being pickled."""

    def __reduce__(self) -> tuple[Callable[[Mapping[str, bytes]], "Texts"], tuple[Any, ...]]:
        return _adopt, (dict(texts),)


def is_users(path: str, module: str) -> bool:
    """Whether a file of Python is the user's own, and no part of Python or an installed package."""
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD)
    return not is_installed and module.partition(".")[0] not in _OURS


def watch() -> None:
    """From now on, this process keeps the text of the user's modules as it imports them."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def keep(name: str, level: int, importer: str) -> Iterator[str]:
    """Keeps the text of the user's modules that an import would run, and gives their paths.

    Args:
        level: The number of dots before `name`, in the file `importer`.
    """
    parts = [part for part in name.split(".") if part]
    if level:
        places = [Path(key(Path(importer, *[".."] * level)))]
    else:
        spec = _Finder.find_spec(top := parts.pop(0))
        found = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
        # The origin of a built-in module is a word.
        own = (each for each in found if Path(each).is_absolute() and is_users(each, top))
        places = [Path(each.removesuffix(".py")) for each in own]
    for place, depth in product(places, range(len(parts) + 1)):
        for path in _paths(place.joinpath(*parts[:depth])):
            if path not in texts and is_users(path, "") and Path(path).is_file():
                texts[path] = Path(path).read_bytes()
            if path in texts:
                yield path


def key(path: str | Path) -> str:
    """A file's key in `texts`. Imports may reach one file by paths with `..` and without."""
    return os.path.normpath(Path(path).absolute())


def _paths(place: Path) -> list[str]:
    """The keys under which a package or module at `place` would have its text."""
    return [key(place / "__init__.py"), key(f"{place}.py")]


def _adopt(theirs: Mapping[str, bytes]) -> Texts:
    for path, text in theirs.items():
        if texts.setdefault(path, text) != text and path in _imported:
            raise DataError(
                f"{path} was edited while the server imported it, so its workers have two "
                "versions. Restart the server."
            )
    return Texts()


class _KeptTextLoader(SourceFileLoader):
    """Compiles the kept text. A cached `.pyc` file might be of another version."""

    def get_code(self, fullname: str) -> CodeType:
        if (path := key(self.path)) not in texts:
            texts[path] = self.get_data(self.path)
        _imported.add(path)
        return self.source_to_code(texts[path], self.path)


class _Finder:
    """Finds a module as the other finders do, and gives the user's own to `_KeptTextLoader`."""

    @classmethod
    def find_spec(cls, name: str, folders: Any = None, target: Any = None) -> ModuleSpec | None:
        start = sys.meta_path.index(cls) + 1
        later = [finder for finder in sys.meta_path[start:] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, folders, target) for each in later)), None)
        if spec and type(spec.loader) is SourceFileLoader and is_users(str(spec.origin), name):
            spec.loader = _KeptTextLoader(name, str(spec.origin))
        if spec and spec.origin:
            return spec
        # Its file may have been deleted.
        for folder in sys.path if folders is None else folders:
            for path in _paths(Path(folder, name.rpartition(".")[2])):
                if path in texts:
                    return spec_from_file_location(name, path, loader=_KeptTextLoader(name, path))
        return spec
