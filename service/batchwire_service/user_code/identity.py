"""Working out the identity of users' code, which `batchwire_proto.code_identity` compares.

The text is that of the user's own functions that the source or function can reach. It is hashed as
bytecode, since a notebook's functions have no file, and so comments and layout do not count. Values
that are worked out when the code runs may differ between machines, so only the rows show those.
"""

import ast
import contextlib
import dis
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np
import xxhash

from batchwire_proto.code_identity import SIGNATURE_LENGTH, CodeIdentity
from batchwire_service.user_code import modules, values
from batchwire_service.user_code.values import MisfitError

_SCHEME = f"py{sys.version_info.major}{sys.version_info.minor}"
_SIGNED_ROWS, _SIGNED_NUMBERS = 32, 4096
# Functions are sought so deep in objects and containers, and in so many members of each.
_MAX_DEPTH, _MAX_MEMBERS = 6, 64
_LITERALS = (bool, int, float, str, bytes, type(None))
# These follow the layout of the text, or the number of its constants.
_FILLERS = ("NOP", "EXTENDED_ARG")


def of(setting: str, name: str, roots: Sequence[object], signatures: Sequence[str]) -> CodeIdentity:
    """The identity of the code that `roots` reach, which made rows with these `signatures`."""
    pieces = _Reach(name.partition(":")[0].partition(".")[0]).pieces(roots)
    text = xxhash.xxh3_64_hexdigest("\n".join(sorted(pieces)).encode(errors="replace"))
    rows = signatures[:: math.ceil(len(signatures) / _SIGNED_ROWS) or 1]
    return CodeIdentity(setting, _SCHEME, text, "".join(rows))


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


class _Reach:
    """Collects the user's functions that some objects lead to.

    Args:
        package: It counts as the user's even if it is installed, since the settings name it.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def pieces(self, roots: Sequence[object]) -> set[str]:
        found, seen = set[str](), dict[int, object]()
        pending = [(root, 0) for root in roots]
        for value, depth in pending:
            if id(value) in seen or isinstance(value, _LITERALS):
                continue
            seen[id(value)] = value
            if isinstance(value, FunctionType) and self._is_users(value.__module__, value):
                found.update(_text_of(value))
                pending += [(each, 0) for each in self._used_by(value)]
            elif isinstance(value, type):
                own = (base for base in value.__mro__ if self._is_users(base.__module__))
                members = [item for base in own for item in vars(base).items()]
                literals = (item for item in members if isinstance(item[1], _LITERALS))
                found.update(repr(item) for item in literals if not item[0].startswith("_"))
                pending += [(member, 0) for _, member in members]
            elif depth < _MAX_DEPTH:
                pending += [(each, depth + 1) for each in islice(_members(value), _MAX_MEMBERS)]
        return found

    def _is_users(self, module: str | None, function: FunctionType | None = None) -> bool:
        """A class that was pickled from a script has a module that this process knows otherwise."""
        module = str(module)
        if module.partition(".")[0] in (self._package, "__main__"):
            return True
        path = getattr(sys.modules.get(module), "__file__", None)
        path = function.__code__.co_filename if function else path
        return path is not None and modules.is_users(path, module)

    def _used_by(self, function: FunctionType) -> Iterator[object]:
        """The values that a function names, also as attributes of the user's modules."""
        names = _names(function.__code__)
        used = [*(function.__globals__.get(name) for name in names), *_members(function)]
        # It may import a module for itself.
        used += [sys.modules.get(name) for name in names]
        for value in used:
            yield value
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                inner = (vars(value).get(name) for name in names)
                used += [each for each in inner if not any(each is other for other in used)]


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
    elif type(value) in (list, tuple, dict):
        yield from value.values() if isinstance(value, dict) else cast(Sequence[object], value)
    else:
        yield type(value)
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())


def _text_of(function: FunctionType) -> Iterator[str]:
    """A function's instructions and defaults, and what its module assigns to the names in it."""
    code = function.__code__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    literals = [each for each in defaults if isinstance(each, _LITERALS)]
    yield repr([code.co_name, _instructions(code), literals])
    assigned = _assignments(modules.texts.get(code.co_filename, b""))
    yield from (text for name in _names(code) for text in assigned.get(name, ()))


def _instructions(code: CodeType) -> list[object]:
    def argument(each: dis.Instruction) -> object:
        if isinstance(each.argval, CodeType):
            return _instructions(each.argval)
        if each.opname == "KW_NAMES":
            return code.co_consts[each.arg or 0]
        if each.opcode in dis.hasjrel:
            return sum(other.offset < each.argval for other in instructions)
        # The order of a set of text follows the process.
        return sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval

    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    return [(each.opname, argument(each)) for each in instructions]


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {part for name in code.co_names for part in (name, *name.split("."))}.union(*inner)


@functools.cache
def _assignments(text: bytes) -> dict[str, list[str]]:
    """The text of what a module assigns to each of its names."""
    found: dict[str, list[str]] = {}
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    found.setdefault(node.id, []).append(ast.unparse(statement))
    return found
