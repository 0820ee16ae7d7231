"""Keeping every process of a server to one version of the user's modules.

A worker may start days after the server, when the files have been edited. So each process keeps
the text of the user's modules that it imports, the server collects those texts, and later workers
import from them in place of the files. Installed packages are left to Python.
"""

import sys
import sysconfig
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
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
        if self.path not in texts:
            texts[self.path] = self.get_data(self.path)
        _imported.add(self.path)
        return self.source_to_code(texts[self.path], self.path)


class _Finder:
    """Finds a module as the other finders do, and gives the user's own to `_Loader`."""

    @classmethod
    def find_spec(cls, name: str, *arguments: Any) -> ModuleSpec | None:
        start = sys.meta_path.index(cls) + 1
        later = [finder for finder in sys.meta_path[start:] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in later)), None)
        if spec and type(spec.loader) is SourceFileLoader and is_users(str(spec.origin), name):
            spec.loader = _Loader(name, str(spec.origin))
        return spec
