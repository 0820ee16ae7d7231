"""Keeping every process of a server to one version of the user's modules.

A worker may start days after the server, when the files have been edited. So each process keeps
the text of the user's modules that it imports or may import later, the server collects those texts,
and later workers import from them in place of the files. Installed packages are left to Python.
"""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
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
        package = Path(key(Path(importer, *[".."] * level)))
        folders, parts = [package.parent], [package.name, *parts]
    else:
        spec = _Finder.find_spec(parts[0])
        places = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
        # The origin of a built-in module is a word.
        folders = [place.parent for place in map(Path, places) if place.is_absolute()]
    folders = [folder for folder in folders if is_users(str(folder), parts[0])]
    for part in parts:
        for path in _paths(part, folders):
            if key(path) not in texts and path.is_file():
                texts[key(path)] = path.read_bytes()
            if key(path) in texts:
                yield key(path)
        folders = [folder / part for folder in folders]


def key(path: str | Path) -> str:
    """A file's key in `texts`. Imports may reach one file by paths with `..` and without."""
    return os.path.normpath(Path(path).absolute())


def _paths(name: str, folders: Iterable[str | Path]) -> list[Path]:
    """Where a module or package of this name would have its text."""
    files = f"{name}/__init__.py", f"{name}.py"
    return [Path(folder, file) for folder in folders for file in files]


def _adopt(theirs: Mapping[str, bytes]) -> Texts:
    for path, text in theirs.items():
        if texts.setdefault(path, text) != text and path in _imported:
            raise DataError(
                f"{path} was edited while the server imported it, so its workers have two "
                "versions. Restart the server."
            )
    return Texts()


class _Loader(SourceFileLoader):
    """Compiles the kept text. A cached `.pyc` file might be of another version."""

    def get_code(self, fullname: str) -> CodeType:
        if (path := key(self.path)) not in texts:
            texts[path] = self.get_data(self.path)
        _imported.add(path)
        return self.source_to_code(texts[path], self.path)


class _Finder:
    """Finds a module as the other finders do, and gives the user's own to `_Loader`."""

    @classmethod
    def find_spec(cls, name: str, folders: Any = None, target: Any = None) -> ModuleSpec | None:
        start = sys.meta_path.index(cls) + 1
        later = [finder for finder in sys.meta_path[start:] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, folders, target) for each in later)), None)
        if spec and type(spec.loader) is SourceFileLoader and is_users(str(spec.origin), name):
            spec.loader = _Loader(name, str(spec.origin))
        if spec and spec.origin:
            return spec
        # Its file may have been deleted.
        for path in _paths(name.rpartition(".")[2], sys.path if folders is None else folders):
            if key(path) in texts:
                loader = _Loader(name, str(path))
                return importlib.util.spec_from_file_location(name, path, loader=loader)
        return spec
