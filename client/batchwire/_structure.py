"""Applying a function to the tensors in a nested structure, keeping its types."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

_ATOMS = frozenset([str, bytes, int, float, bool, type(None)])


def map_leaves(function: Callable[[Any], Any], data: Any, skip_keys: Collection[str] = ()) -> Any:
    """A copy of `data` with `function` applied to whatever is not a container.

    An object with a `to` method is a leaf unless it is a mapping, since it may know better: a
    `PackedSequence` is a named tuple, but keeps its batch sizes on the host.
    """

    def member(key: Any, value: Any) -> Any:
        return value if key in skip_keys else walk(value)

    def walk(node: Any) -> Any:
        if type(node) in _ATOMS:
            return node
        if type(node) is dict:
            return {key: member(key, value) for key, value in node.items()}
        if isinstance(node, Mapping):
            return _like(node, {key: member(key, value) for key, value in node.items()})
        if isinstance(node, type) or callable(getattr(node, "to", None)):
            return function(node)
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return type(node)(*map(member, node._fields, node))
        if isinstance(node, list | tuple):
            return type(node)([walk(item) for item in node])
        if dataclasses.is_dataclass(node):
            # Not `replace`, which would run `__post_init__` again and refuses `init=False` fields.
            clone = copy.copy(node)
            for field in dataclasses.fields(node):
                if hasattr(node, field.name):
                    object.__setattr__(
                        clone, field.name, member(field.name, getattr(node, field.name))
                    )
            return clone
        return function(node)

    return walk(data)


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if not isinstance(original, MutableMapping):
        return type(original)(items)  # type: ignore[call-arg]
    # A copy keeps what a constructor would lose, such as a defaultdict's factory. Only a dict or a
    # class that says how to copy itself is known not to share its items with the copy.
    if not isinstance(original, dict) and not hasattr(original, "__copy__"):
        return type(original)(items)  # type: ignore[call-arg]
    clone = copy.copy(original)
    for key, value in items.items():
        clone[key] = value
    return clone
