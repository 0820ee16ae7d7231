"""The `normalize` option. It runs after the transfer, so images cross the bus as uint8."""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._core import lazy_torch
from batchwire_proto.column_stats import BARE_KEY
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Array, is_bytes, plain_type

# Reading a batch's values waits for the device, so only the first few are read.
_CHECKED_BATCHES = 3
# The root mean square of unscaled pixels. Data whose mean and std are at most 1 has at most 1.42.
_PIXELS_FROM, _PIXELS_TO = 4, 255


class Normalize:
    """Subtracts a mean from some keys of each batch, and divides them by a standard deviation."""

    def __init__(self, given: Any, schema: pa.Schema) -> None:
        if not isinstance(given, Mapping):
            raise OptionError(f"normalize must be like {{'image': (mean, std)}}, not {given!r}.")
        self._moments = {key: _moments(key, pair) for key, pair in given.items()}
        # Made once for a device, since each would otherwise be a blocking copy in every step.
        self._constants: dict[object, Any] = {}
        self._checks_left = {
            key: _CHECKED_BATCHES
            for key, moments in self._moments.items()
            if _is_unit_scale(moments) and _may_come_from_bytes(str(key), schema)
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_constants": {}}

    def __call__(self, batch: Any) -> Any:
        for key in self._moments:
            batch = _changed(batch, str(key), partial(self._apply, key))
        return batch

    def _apply(self, key: str, value: Any) -> Any:
        if not hasattr(value, "dtype"):
            raise OptionError(
                f"normalize names {key!r}, which is no tensor. Is `image` set on the server?"
            )
        channels = value.shape[1:2] if self._moments[key].shape[1] > 1 else ()
        kind = key, value.dtype, value.ndim, channels, getattr(value, "device", None)
        if kind not in self._constants:
            self._constants[kind] = self._make_constants(key, value)
        mean, std = self._constants[kind]
        if self._checks_left.get(key):
            self._check_scale(key, value)
        if isinstance(value, np.ndarray):
            return (value.astype(mean.dtype) - mean) / std
        return (value.to(mean.dtype) - mean).div_(std)

    def _check_scale(self, key: str, value: Any) -> None:
        self._checks_left[key] -= 1
        if "float" in str(value.dtype) and _looks_like_pixels(value):
            self._checks_left[key] = 0
            warnings.warn(
                f"normalize[{key!r}] is on the scale of 0 to 1, but {key!r} has floats that seem "
                "to be on that of 0 to 255, and only uint8 is divided by 255. Leave it as uint8, "
                "divide it by 255 in collate_fn, or multiply mean and std by 255.",
                stacklevel=2,
            )

    def _make_constants(self, key: str, value: Any) -> Any:
        moments, name = self._moments[key], str(value.dtype).removeprefix("torch.")
        channels = moments.shape[1]
        if channels > 1 and tuple(value.shape[1:2]) != (channels,):
            raise OptionError(
                f"normalize gives {channels} values for {key!r}, of shape {list(value.shape)}. "
                "Give one, or one for each index of its second dimension."
            )
        if name == "uint8" and _is_unit_scale(moments):
            moments = moments * 255
        moments = moments.reshape(2, channels, *[1] * (value.ndim - 2))
        is_float = "float" in name
        if isinstance(value, np.ndarray):
            return moments.astype(value.dtype if is_float else np.float32)
        torch = lazy_torch.load()
        dtype = value.dtype if is_float else torch.float32
        return torch.tensor(moments, dtype=dtype, device=value.device)


def _moments(key: str, pair: Any) -> Array:
    try:
        mean, std = pair
        arrays = (np.array(values, np.float64, ndmin=1) for values in (mean, std))
        moments = np.stack(np.broadcast_arrays(*arrays))
        if moments.ndim == 2 and np.isfinite(moments).all() and (moments[1] > 0).all():
            return moments
    except (TypeError, ValueError):
        pass
    raise OptionError(f"normalize[{key!r}] must be (mean, std) with std above 0, not {pair!r}.")


def _is_unit_scale(moments: Array) -> bool:
    """Whether a mean and std are on the scale of 0 to 1. Larger ones are in pixel units."""
    return bool(moments.max() <= 1)


def _may_come_from_bytes(key: str, schema: pa.Schema) -> bool:
    """Whether a key's column has pixels or files. A key with no column could come from any."""
    own = [field for field in schema if field.name in (key, key.partition(".")[0])]
    return any(_has_bytes(field.type) for field in own or schema)


def _has_bytes(kind: pa.DataType) -> bool:
    kind = plain_type(kind)
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return kind == pa.uint8() or is_bytes(kind) or any(map(_has_bytes, inner))


def _looks_like_pixels(value: Any) -> bool:
    if 0 in value.shape or getattr(value, "is_meta", False):
        return False
    with np.errstate(all="ignore"):
        wide = value.astype(np.float32) if isinstance(value, np.ndarray) else value.detach().float()
        return bool(_PIXELS_FROM**2 < float((wide * wide).mean()) <= _PIXELS_TO**2)


def _changed(batch: Any, key: str, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to the value at a dotted key. A tuple's keys are its indices or fields."""
    known = list(map(str, batch)) if isinstance(batch, MutableMapping) else []
    if isinstance(batch, tuple | list):
        known = list(getattr(batch, "_fields", map(str, range(len(batch)))))
    elif key == BARE_KEY and hasattr(batch, "dtype"):
        return change(batch)
    name, _, rest = (key, "", "") if key in known else key.partition(".")
    if name not in known:
        raise OptionError(
            f"normalize names {key!r}, which is no key of the batch. {choices(key, known)}"
        )
    items = batch if isinstance(batch, MutableMapping) else dict(enumerate(batch))
    place = list(items)[known.index(name)]
    items[place] = _changed(items[place], rest, change) if rest else change(items[place])
    return batch if items is batch else getattr(batch, "_make", type(batch))(items.values())
