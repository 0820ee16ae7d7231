"""What one part's files show that bears on how the files of other parts are read.

Parts are prepared apart, yet must come out as if all files had been read together. So a reader
notes what its files show, and what it has decided from that. Once all parts' notes are together,
each decision is made again. A part that would now decide otherwise is prepared anew.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from batchwire_service.core.errors import DataError

# For each subject, such as "the unit of column 't'", the values that some files show.
Shown = Mapping[str, Sequence[str]]
# Makes a decision that JSON can hold, from the values of one subject and any further arguments.
Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}


class UndecidedError(DataError):
    """A part cannot be read by itself. It is an error only if the other parts do not help."""


class Decision(NamedTuple):
    """What a rule gave for a subject. `arguments` and `result` are JSON."""

    rule: str
    subject: str
    arguments: str
    result: str


class Evidence(BaseModel):
    """The findings of one part, or of several together.

    Attributes:
        sought: The error to raise if no part shows a value for the subject.
        is_blank: The files have no rows, so they have no say in the columns.
    """

    shown: dict[str, list[str]] = {}
    decisions: list[Decision] = []
    sought: dict[str, str] = {}
    is_blank: bool = False

    def show(self, subject: str, values: Iterable[str] = ("",)) -> None:
        self.shown[subject] = list(dict.fromkeys([*self.shown.get(subject, ()), *values]))

    def note(
        self, rule: Callable[..., Any], subject: str, arguments: object, result: object
    ) -> None:
        decision = Decision(rule.__name__, subject, json.dumps(arguments), json.dumps(result))
        self.decisions.append(decision)

    def holds(self, shown: Shown) -> bool:
        """Whether every decision stands, given what all parts show."""
        return self.is_blank or all(
            json.dumps(_RULES[rule](shown.get(subject, ()), *json.loads(arguments))) == result
            for rule, subject, arguments, result in self.decisions
        )

    def check(self) -> None:
        """Raises if something was sought that no part shows."""
        for subject, error in self.sought.items():
            if subject not in self.shown:
                raise DataError(error)


def joined(parts: Sequence[Evidence]) -> Evidence:
    whole = Evidence(is_blank=all(part.is_blank for part in parts))
    for part in parts:
        for subject, values in part.shown.items():
            whole.show(subject, values)
        whole.sought = part.sought | whole.sought
    whole.decisions = list(dict.fromkeys(each for part in parts for each in part.decisions))
    return whole


def rule(function: Rule) -> Rule:
    """Registers a function under its name, so that a stored decision can be made again."""
    _RULES[function.__name__] = function
    return function


@rule
def are_several(values: Sequence[str]) -> bool:
    return len(set(values)) > 1
