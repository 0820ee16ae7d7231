"""Giving a batch the structure of its rows: dicts, and the tuples and lists of users' own code."""

import functools
from collections import namedtuple
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchwire._convert.leaves import Path
from batchwire._convert.outputs import Key
from batchwire_proto.column_stats import Container

# A member's name, and those of its offsets and mask if it has them.
_Members = dict[str, Sequence[str]]


class Containers:
    """Makes a nested batch from one whose keys are paths.

    A mask lies beside its values in a dict. In a tuple or list it would move the later members, so
    the two take one place there, as a pair. So do offsets.

    Args:
        outputs: For each output, the path of its values and of any offsets and mask.
        containers: What holds the member at a path, unless that is a dict with text keys.
    """

    def __init__(
        self, outputs: Iterable[Sequence[Path]], containers: Mapping[Path, Container]
    ) -> None:
        members: dict[Path, _Members] = {}
        for paths in outputs:
            for depth, name in enumerate(paths[0]):
                names = [path[-1] for path in paths] if depth == len(paths[0]) - 1 else [name]
                members.setdefault(paths[0][:depth], {})[name] = names
        kinds = {path[:-1]: kind for path, kind in containers.items()}
        self._containers = containers
        # The deepest come first, while those above them are still dicts.
        self._rebuilt = [
            (path, kinds[path], members[path])
            for path in sorted(kinds.keys() & members.keys(), key=len, reverse=True)
        ]
        self.is_flat = len(members) <= 1 and not self._rebuilt

    def __call__(self, flat: dict[Key, Any]) -> Any:
        root: dict[Any, Any] = {}
        for key, value in flat.items():
            *parents, name = (key,) if isinstance(key, str) else key
            node = root
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
        whole = {"": root}
        for path, kind, members in self._rebuilt:
            *parents, name = "", *path
            owner = functools.reduce(dict.__getitem__, parents, whole)
            owner[name] = self._container(path, kind, members, owner[name])
        return whole[""]

    def _container(
        self, path: Path, kind: Container, members: _Members, node: dict[str, Any]
    ) -> Any:
        if kind == "int_keys":
            return {int(k) if (*path, k) in self._containers else k: v for k, v in node.items()}
        items = [
            node[names[0]] if len(names) == 1 else tuple(node[name] for name in names)
            for names in members.values()
        ]
        if kind == "namedtuple":
            return _named(tuple(members), items)
        if kind == "bare" and len(items) == 1:
            return items[0]
        return items if kind == "list" else tuple(items)


def _named(fields: tuple[str, ...], items: Iterable[Any]) -> Any:
    return _named_tuple(fields)(*items)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    """A named tuple class that pickles, in place of the user's own, which is on the server."""
    plain = namedtuple("plain", fields, rename=True)  # type: ignore[misc]
    return type("Batch", (plain,), {"__reduce__": lambda batch: (_named, (fields, tuple(batch)))})
