"""The options of `Tensors` and `Arrays`, checked as far as they can be without a schema."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from batchwire._convert import dtypes as dtype_table
from batchwire._core import checks
from batchwire_proto.errors import OptionError


class Options:
    """The checked options of one converter. With `numpy`, the converter gives arrays."""

    def __init__(
        self,
        dtypes: Any,
        stack: Any,
        fill: Any,
        masks: Any,
        max_length: Any,
        pad_side: Any,
        pad_to_multiple: Any,
        flatten: Any,
        *,
        numpy: bool,
    ) -> None:
        self.numpy = numpy
        self.dtypes = {k: dtype_table.parse(k, v) for k, v in _by_key("dtypes", dtypes).items()}
        self.stack = {
            k: checks.names(f"stack[{k!r}]", v) for k, v in _by_key("stack", stack).items()
        }
        for key, members in self.stack.items():
            if not members:
                raise OptionError(f"stack[{key!r}] is empty. List the columns to stack.")
        self.fill = _by_key("fill", fill)
        for key, value in self.fill.items():
            if not isinstance(value, numbers.Real):
                raise OptionError(f"fill[{key!r}] must be a number, not {value!r}.")
        self.all_masks = masks is True
        self.masks = {} if isinstance(masks, bool) else _by_key("masks", masks)
        for key, name in self.masks.items():
            if not isinstance(name, str):
                raise OptionError(f"masks[{key!r}] must be the mask's name, not {name!r}.")
        self.max_length, self.max_lengths = None, {}
        if isinstance(max_length, Mapping):
            self.max_lengths = {
                k: checks.integer(f"max_length[{k!r}]", v, 1) for k, v in max_length.items()
            }
        elif max_length is not None:
            self.max_length = checks.integer("max_length", max_length, 1)
        if pad_side not in ("left", "right"):
            raise OptionError(f"pad_side must be 'left' or 'right', not {pad_side!r}.")
        self.pad_left = pad_side == "left"
        multiple = 1 if pad_to_multiple is None else pad_to_multiple
        self.multiple = checks.integer("pad_to_multiple", multiple, 1)
        if not isinstance(flatten, bool | str | Sequence):
            raise OptionError(f"flatten must be True, False or a list of keys, not {flatten!r}.")
        self.one_sequence = flatten is True
        self.jagged = [] if isinstance(flatten, bool) else checks.names("flatten", flatten)
        if self.one_sequence and (self.pad_left or self.multiple > 1):
            option = "pad_side" if self.pad_left else "pad_to_multiple"
            raise OptionError(f"flatten=True pads nothing, so leave {option} out.")

    def by_key(self) -> dict[str, Collection[str]]:
        """The options whose keys must name tensors."""
        return {
            "dtypes": self.dtypes,
            "fill": self.fill,
            "masks": self.masks,
            "max_length": self.max_lengths,
            "flatten": self.jagged,
        }


def _by_key(name: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise OptionError(f"{name} must be a dict by key, such as {{'x': ...}}, not {value!r}.")
    return dict(value)
