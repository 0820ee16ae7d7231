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
    if type(data) in _ATOMS:
        return data

    # No closure here may refer to itself: the cycle would keep device tensors until a collection.
    def member(key: Any, value: Any) -> Any:
        return value if key in skip_keys else map_leaves(function, value, skip_keys)

    if type(data) is dict:
        return {key: member(key, value) for key, value in data.items()}
    if isinstance(data, Mapping):
        return _like(data, {key: member(key, value) for key, value in data.items()})
    if isinstance(data, type) or callable(getattr(data, "to", None)):
        return function(data)
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return type(data)(*map(member, data._fields, data))
    if isinstance(data, list | tuple):
        return type(data)([map_leaves(function, item, skip_keys) for item in data])
    if dataclasses.is_dataclass(data):
        # Not `replace`, which would run `__post_init__` again and refuses `init=False` fields.
        clone = copy.copy(data)
        for name in (field.name for field in dataclasses.fields(data)):
            if hasattr(data, name):
                object.__setattr__(clone, name, member(name, getattr(data, name)))
        return clone
    return function(data)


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
