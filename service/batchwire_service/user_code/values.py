"""The values that users' rows are made of, whichever library they come from."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from batchwire_proto.casts import DType, bfloat16, is_bfloat16
from batchwire_proto.nesting import Array

_SCALARS = bool, int, float, complex, np.number, np.bool_, np.datetime64
_SENT: set[DType] = set(map(np.dtype, "?bhilqBHILQefdFD"))
_EXACT_IN_FLOAT = 2**53


class MisfitError(Exception):
    """A value cannot be sent. `problem` completes a sentence that begins "The source gave"."""

    def __init__(self, problem: str, key: str = "", declare: str = "") -> None:
        super().__init__(problem)
        self.problem, self.key, self.declare = problem, key, declare

    def __str__(self) -> str:
        subject = f"{self.key!r} as " if self.key else ""
        entry = declaration(self.key, self.declare)
        remedy = f" Change the code, or declare it with {entry}." * bool(self.declare and self.key)
        return f"gave {subject}{self.problem}.{remedy}"


def declaration(key: str, what: str) -> str:
    return f'`row_schema = {{ "{key}" = {{ {what} }} }}`'


def kind_of(value: object) -> str:
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"


class Pixels(np.ndarray[Any, Any]):
    """An image as [C, H, W], whose channels are never padded."""


def is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS) or (
        isinstance(value, np.generic) and is_bfloat16(value.dtype)
    )


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def as_array(value: Any) -> Array:
    """Converts a number, array, tensor, image or list of them. The result may share memory."""
    if type(value) is np.ndarray:
        array = value
    elif is_scalar(value):
        array = np.array(value)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        array = _of_tensor(value, torch)
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        array = np.atleast_3d(np.asarray(value)).transpose(2, 0, 1).view(Pixels)
    elif is_sequence(value):
        array = _of_list(value)
    elif hasattr(value, "__array__") and not isinstance(value, str | bytes | np.ma.MaskedArray):
        array = value if isinstance(value, Pixels) else np.asarray(value)
    else:
        raise MisfitError(
            f"{kind_of(value)}. Rows hold tensors, arrays, numbers, text, bytes, images "
            "and None, in dicts, tuples and lists, and each key keeps to one of these"
        )
    return array if array.dtype in _SENT else _converted(array)


def stacked(values: Sequence[Any]) -> Array | None:
    """Numbers, arrays or tensors of one shape as a new array, or None unless all have one type."""
    kinds, torch = set(map(type, values)), sys.modules.get("torch")
    if kinds in ({int}, {float}, {bool}):
        return np.array(values, *kinds)
    is_tensor = torch and kinds == {torch.Tensor}
    is_numpy = len(kinds) == 1 and (kinds == {np.ndarray} or isinstance(values[0], np.number))
    if not (is_tensor or is_numpy) or len({value.dtype for value in values}) > 1:
        return None
    return as_array(torch.stack(values) if torch and is_tensor else np.array(values))


def _converted(array: Array) -> Array:
    native = array.dtype.newbyteorder("=")
    if native in _SENT or native.kind in "mM" or is_bfloat16(native):
        return np.asarray(array, native)
    raise MisfitError(
        f"values of type {array.dtype}, which no tensor holds. Give numbers, or a list for text"
    )


def _of_tensor(tensor: Any, torch: Any) -> Array:
    try:
        if tensor.dtype is torch.bfloat16:
            array = tensor.detach().view(torch.int16).numpy(force=True).view(bfloat16())
        else:
            array = tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        raise MisfitError(
            f"a tensor that NumPy cannot hold ({tensor.dtype}, {tensor.layout}). Give a dense one "
            "of a common type"
        ) from None
    return np.asarray(array)


def _of_list(items: Any) -> Array:
    try:
        array = np.array(items)
    except (ValueError, TypeError, RuntimeError):
        raise MisfitError("a list whose items differ in shape or kind") from None
    is_large = array.dtype == np.float64 and (np.abs(array) >= _EXACT_IN_FLOAT).any()
    if is_large and (np.array(items, object) != array.astype(object))[array == array].any():
        raise MisfitError("a list with an integer that would change as float64")
    return array


def hollow(value: Any) -> Any:
    """A value of the same kind, types and shapes that takes next to no memory."""

    def zeros(array: Array) -> Array:
        return np.broadcast_to(np.zeros((), array.dtype), array.shape).view(type(array))

    return _rebuilt(value, zeros, lambda data: bytes(len(data)))


def copied(value: Any) -> Any:
    """A copy of a row, which stays as it is if the user's code reuses its buffers."""
    return _rebuilt(value, lambda array: array.copy(), bytes)


def _rebuilt(value: Any, of_array: Callable[[Array], Array], of_bytes: Callable[[Any], Any]) -> Any:
    """Copies a nested value, passing its arrays to `of_array` and its bytes to `of_bytes`."""
    if isinstance(value, Mapping):
        return {key: _rebuilt(member, of_array, of_bytes) for key, member in value.items()}
    if is_sequence(value):
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(
            _rebuilt(item, of_array, of_bytes) for item in value
        )
    if isinstance(value, bytes | bytearray):
        return of_bytes(value)
    if value is None or isinstance(value, str) or is_scalar(value):
        return value
    try:
        return of_array(as_array(value))
    except MisfitError:
        return value


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in a row, with its dotted key. A list of plain numbers counts as one."""
    is_numbers = is_sequence(value) and set(map(type, value)) in ({int}, {float})
    if isinstance(value, Mapping) or (is_sequence(value) and not is_numbers):
        for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(member, dotted(key, name))
    else:
        yield key, value


def digests(row: Any, prefix: str = "") -> list[tuple[str, int]]:
    """The dotted key and an exact hash of each value in a row."""
    found = []
    for key, value in leaves(row, prefix):
        if is_sequence(value):
            content = repr(list(value)).encode()
        elif value is None or isinstance(value, str | bytes | bytearray):
            content = ascii(value).encode()
        else:
            try:
                array = as_array(value)
                content = f"{array.dtype}{array.shape}".encode() + array.tobytes()
            except MisfitError:
                content = b""
        found.append((key, xxhash.xxh3_64_intdigest(content)))
    return found


def dotted(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)
