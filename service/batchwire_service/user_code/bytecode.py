"""Reading compiled code: what it does, which globals it uses and which modules it imports."""

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise, takewhile
from types import CodeType

# Instructions that depend on the layout of the text, or on the number of its constants.
_FILLERS = ("NOP", "EXTENDED_ARG")
# Names that the body of a class stores, and that say nothing of what the class does.
_REMARKS = ("__doc__", "__firstlineno__")


def text(code: CodeType) -> str:
    """The code's instructions as text, which comments, docstrings and layout do not change."""
    steps = _steps(code)

    def argument(step: dis.Instruction) -> object:
        if isinstance(step.argval, CodeType):
            return text(step.argval)
        if step.opname == "KW_NAMES":
            return code.co_consts[step.arg or 0]
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        # The order of a set of strings differs between processes.
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval

    return " ".join(f"{step.opname}({argument(step)!a})" for step in steps)


def names(code: CodeType) -> set[str]:
    """The names of all globals and attributes that the code uses."""
    return {name for each in _nested(code) for name in each.co_names}


def globals_of(code: CodeType) -> Iterator[tuple[str, ...]]:
    """Each global that the code reads, followed by the attributes that it takes, as in `a.b.c`."""
    for steps in map(_steps, _nested(code)):
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                taken = takewhile(_takes_attribute, steps[at + 1 :])
                yield step.argval, *(each.argval for each in taken)


def imports(code: CodeType) -> Iterator[tuple[int, str]]:
    """The number of leading dots and the dotted name of everything that the code imports."""
    for steps in map(_steps, _nested(code)):
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield from ((level.argval, f"{step.argval}.{m}") for m in members.argval or [""])


def _takes_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


@functools.lru_cache(64)
def _steps(code: CodeType) -> list[dis.Instruction]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    remarks = {
        step.offset
        for load, store in pairwise(steps)
        if store.opname == "STORE_NAME" and store.argval in _REMARKS
        for step in (load, store)
    }
    return [step for step in steps if step.offset not in remarks]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
