"""Working out the identity of users' code, which `batchwire_proto.code_identity` compares.

The text is that of the user's own functions and classes that the source or function holds, with the
`definitions` that they lead to. It is hashed as bytecode, since a notebook's functions have no
file, and so comments and layout do not count. Values that are worked out when the code runs may
differ between machines, so only the rows show those.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from batchwire_proto.code_identity import SIGNATURE_LENGTH, CodeIdentity
from batchwire_service.user_code import bytecode, modules, values
from batchwire_service.user_code.definitions import Definitions
from batchwire_service.user_code.values import MisfitError

_SCHEME = f"py{sys.version_info.major}{sys.version_info.minor}"
_SIGNED_ROWS, _SIGNED_NUMBERS = 32, 4096
# How deep functions are sought in objects and containers, and in how many members of each.
_MAX_DEPTH, _MAX_MEMBERS = 6, 64
_LITERALS = (bool, int, float, str, bytes, type(None))
# How the methods are named that `dataclass` writes. They list every field, whether used or not.
_GENERATED = "__create_fn__"


def of(setting: str, name: str, roots: Sequence[object], signatures: Sequence[str]) -> CodeIdentity:
    """The identity of the code that `roots` reach, which made rows with these `signatures`."""
    rows = signatures[:: math.ceil(len(signatures) / _SIGNED_ROWS) or 1]
    return CodeIdentity(setting, _SCHEME, text_of(name, roots), "".join(rows))


def text_of(name: str, roots: Sequence[object]) -> str:
    """A hash of the text of what `module:function` names, and of the code that `roots` reach."""
    pieces = sorted(_pieces(name, roots))
    return xxhash.xxh3_64_hexdigest("\n".join(pieces).encode(errors="replace"))


def signature(row: object, number: int) -> str:
    """A short hash of a row, which a small error in its floats or pixels seldom changes.

    Each row rounds at other places, by its `number`, so that no value is on an edge in all rows.
    """
    offset = number * math.e % 1
    coarse = [(key, _coarse(value, offset)) for key, value in values.leaves(row)]
    return xxhash.xxh3_64_hexdigest(ascii(sorted(coarse, key=str)).encode())[:SIGNATURE_LENGTH]


def _coarse(value: Any, offset: float) -> object:
    if value is None or isinstance(value, str | bytes | bytearray):
        return value
    try:
        array = values.as_array(value)
    except MisfitError:
        return None
    some = array.ravel()[:: array.size // _SIGNED_NUMBERS + 1]
    # Narrow integers may be pixels or sound, which decoders and resizers round.
    if array.dtype.kind in "mM" or (array.dtype.kind in "iu" and array.dtype.itemsize > 2):
        return array.shape, some.astype(np.int64).tobytes()
    numbers = np.abs(some) if array.dtype.kind == "c" else some
    numbers = np.nan_to_num(numbers.astype(np.float64)).clip(-1e100, 1e100)
    size = float(np.linalg.norm(numbers)) + 1e-3
    direction = float(numbers @ np.cos(np.arange(len(numbers)) ** 2)) / size
    return array.shape, math.floor(8 * math.log(size) + offset), math.floor(4 * direction + offset)


def _pieces(name: str, roots: Sequence[object]) -> set[str]:
    """Collects the texts that `text_of` hashes, by walking the objects that `roots` hold."""
    module, _, attribute = name.partition(":")
    found, seen = Definitions(), dict[int, tuple[object, int]]()

    def is_users(module_name: str, path: str | None) -> bool:
        # The package that the settings name counts even if it is installed.
        is_named = module_name.partition(".")[0] in (module.partition(".")[0], "__main__")
        return is_named or (path is not None and modules.is_users(path, module_name))

    found.add_name(str(_file_of(module)), attribute.partition(".")[0], attribute.split("."))
    pending = [(root, 0) for root in roots]
    for value, depth in pending:
        if isinstance(value, _LITERALS) or seen.get(id(value), (None, math.inf))[1] <= depth:
            continue
        seen[id(value)] = value, depth
        if isinstance(value, type):
            for base in value.__mro__:
                if is_users(str(base.__module__), path := _file_of(base.__module__)):
                    found.add_name(str(path), base.__qualname__)
                    pending += [(member, 0) for member in vars(base).values()]
            continue
        if isinstance(value, FunctionType):
            code = value.__code__
            # A decorator's wrapper takes the `__module__` of the function that it wraps.
            home = str(value.__globals__.get("__name__"))
            if is_users(home, code.co_filename) and not code.co_qualname.startswith(_GENERATED):
                found.add(code)
                found.add_name(code.co_filename, code.co_qualname)
                pending += [(each, 0) for each in (*_globals_of(value), *_members(value))]
                continue
        if depth < _MAX_DEPTH:
            pending += [(each, depth + 1) for each in islice(_members(value), _MAX_MEMBERS)]
    return found.texts()


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__file__", None)


def _globals_of(function: FunctionType) -> Iterator[object]:
    """The values that a function reads from its globals, also as attributes of modules."""
    for name, *attributes in bytecode.globals_of(function.__code__):
        value = function.__globals__.get(name)
        for attribute in attributes:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else value
        yield value


def _members(value: object) -> Iterator[object]:
    """What an object holds that may be a function, or lead to one."""
    if isinstance(value, ModuleType):
        return
    if isinstance(value, FunctionType):
        yield from [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                yield cell.cell_contents
    elif isinstance(value, functools.partial):
        yield from [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from [value.__func__, getattr(value, "__self__", None)]
    elif isinstance(value, property):
        yield value.fget
    else:
        yield type(value)
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())
        # A subclass's own way of iterating may make rows.
        if isinstance(value, dict):
            yield from dict.values(value)
        elif isinstance(value, list | tuple):
            yield from list.__iter__(value) if isinstance(value, list) else tuple.__iter__(value)
