"""Choosing each column's type and notation, from the patterns seen in all files.

The decision depends only on the set of patterns, so neither the order of rows nor the size of
blocks can change it.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from batchwire_service.readers.base import Context
from batchwire_service.readers.csv.values import Notation, Pattern, Patterns
from batchwire_service.readers.evidence import Evidence
from batchwire_service.storage.base import SourceFile

_POINT = {Pattern.POINT_DECIMAL, Pattern.COMMA_THOUSANDS}
_COMMA = {Pattern.COMMA_DECIMAL, Pattern.POINT_THOUSANDS, Pattern.ADDRESS}
_EITHER = {Pattern.POINT_EITHER, Pattern.COMMA_EITHER}
_NUMBERS = {Pattern.INTEGER, Pattern.LONG, Pattern.REAL, Pattern.GROUPS} | _POINT | _COMMA | _EITHER
_DATES = {Pattern.DATE, Pattern.DAY_FIRST, Pattern.MONTH_FIRST, Pattern.EITHER_FIRST}
_DATES |= {Pattern.TIME, Pattern.ZONED_TIME, Pattern.NANOSECONDS}


class _Question(NamedTuple):
    """A choice of notation that one file's values may leave open, and another's settle.

    Attributes:
        yes, no: The patterns that prove each answer.
        family: The patterns of the columns that the question is about.
        answers: The words for no and for yes.
        remedy: The setting that answers it.
    """

    subject: str
    yes: Set[Pattern]
    no: Set[Pattern]
    family: Set[Pattern]
    answers: tuple[str, str]
    remedy: str

    def shown(self, columns: Iterable[Patterns]) -> list[bool]:
        """The answers that some columns prove: none, one or both."""
        alike = (each for each in columns if each.keys() <= self.family | {Pattern.MISSING})
        found = set[Pattern]().union(*alike)
        return [answer for answer in (False, True) if found & (self.yes if answer else self.no)]


_MARK = _Question(
    "the decimal mark", _COMMA, _POINT, _NUMBERS, ("a point", "a comma"), '`decimal` to "." or ","'
)
_ORDER = _Question(
    "what comes first in the dates",
    {Pattern.DAY_FIRST},
    {Pattern.MONTH_FIRST},
    _DATES,
    ("the month", "the day"),
    "`day_first` to true or false",
)


@dataclass
class FilePatterns:
    """The patterns of one file's columns."""

    file: SourceFile
    delimiter: str
    columns: dict[str, Patterns]


@dataclass
class InferredTypes:
    """The notation of each column in each file, as far as the rows seen so far show it.

    Attributes:
        doubts: What is ambiguous. Each is an error once all rows have been seen.
        firm: Whether a sample is enough. If not, rows that fit the types may still change them.
        left_open: By column and question, a file that could not answer it by itself.
    """

    notations: dict[SourceFile, dict[str, Notation]]
    doubts: list[str] = field(default_factory=list)
    firm: bool = True
    left_open: dict[tuple[str, str], SourceFile] = field(default_factory=dict)


def infer(files: Iterable[FilePatterns], context: Context) -> InferredTypes:
    holders: dict[str, list[FilePatterns]] = {}
    result = InferredTypes({})
    for seen in files:
        result.notations[seen.file] = {}
        for name in seen.columns:
            holders.setdefault(name, []).append(seen)
    for name, group in holders.items():
        own = [_notation(name, seen, group, context, result) for seen in group]
        patterns = [seen.columns[name].keys() - {Pattern.MISSING} for seen in group]
        kinds = {notation.type for notation in own}
        if context.declared_type(name) is None:
            if {Pattern.WORD} in patterns and kinds & {pa.int64(), pa.float64()}:
                # Each file keeps its own type, so that the error can name them.
                result.firm = False
            else:
                kind = _shared(kinds, set[Pattern]().union(*(s.columns[name] for s in group)))
                own = [notation._replace(type=kind) for notation in own]
        for seen, notation in zip(group, own, strict=True):
            result.notations[seen.file][name] = notation
            if pa.types.is_floating(notation.type) and seen.delimiter == ";":
                result.firm &= bool(seen.columns[name].keys() & (_POINT | _COMMA))
    return result


def note(
    files: Iterable[FilePatterns], result: InferredTypes, evidence: Evidence, *, is_sample: bool
) -> None:
    """Records the decimal marks and date orders seen or assumed, for other shards to check."""
    for seen in files:
        for name, patterns in seen.columns.items():
            notation = result.notations[seen.file][name]
            for question in (_MARK, _ORDER):
                subject, shown = (
                    f"{question.subject} of column {name!r}",
                    question.shown([patterns]),
                )
                answer = notation.decimal == "," if question is _MARK else notation.day_first
                # Past the sample, Arrow reads floats by itself, and their patterns go unseen.
                if is_sample and question is _MARK and pa.types.is_floating(notation.type):
                    shown.append(answer)
                for each in shown:
                    evidence.show(subject, question.answers[each])
                is_open = result.left_open.get((name, question.subject)) == seen.file
                if is_open and notation.type != pa.string():
                    file = seen.file.relative
                    remedy = f"{file} leaves it open. Set the dataset setting {question.remedy}"
                    evidence.assumed[subject] = question.answers[answer], remedy


def _shared(kinds: set[pa.DataType], patterns: Set[Pattern]) -> pa.DataType:
    """The one type for a column that has these `kinds` in different files."""
    kinds = kinds - {pa.null()}
    if not kinds:
        return pa.string() if patterns else pa.null()
    if kinds == {pa.int64(), pa.float64()} and Pattern.LONG not in patterns:
        return pa.float64()
    if all(map(pa.types.is_temporal, kinds)):
        return _temporal(patterns)
    return kinds.pop() if len(kinds) == 1 else pa.string()


def _notation(
    name: str,
    seen: FilePatterns,
    group: list[FilePatterns],
    context: Context,
    result: InferredTypes,
) -> Notation:
    """How one file's column is read. The other files in `group` only settle what is ambiguous."""
    settings, declared = context.settings, context.declared_type(name)
    examples = seen.columns[name]
    patterns = examples.keys() - {Pattern.MISSING}
    if declared is not None:
        numeric = pa.types.is_integer(declared) or pa.types.is_floating(declared)
        patterns &= _NUMBERS if numeric else _DATES if pa.types.is_temporal(declared) else set()
    text = Notation(pa.string() if declared is None else declared)

    def side(question: _Question) -> bool | None:
        """The answer from this file's columns, or else from this column in other files."""
        if len(shown := question.shown(seen.columns.values())) != 1:
            result.left_open[name, question.subject] = seen.file
            shown = question.shown(other.columns[name] for other in group)
        return shown[0] if len(shown) == 1 else None

    def doubt(either: Set[Pattern], question: str, remedy: str) -> None:
        result.firm = False
        # A column that is text in another file is not converted, so nothing is in doubt.
        if declared is not None or not any(is_text(s.columns[name]) for s in group):
            example = next(value for pattern, value in examples.items() if pattern in either)
            result.doubts.append(
                f"Column {name!r} in {seen.file} has values such as {example!r}, and nothing "
                f"shows {question}. Set the dataset setting {remedy}."
            )

    if not patterns:
        return Notation(pa.null() if declared is None else declared, settings.decimal or ".")
    if patterns == {Pattern.BOOL}:
        return Notation(pa.bool_())
    if patterns <= _DATES:
        day_first = settings.day_first
        if day_first is None and patterns & {Pattern.DAY_FIRST, Pattern.MONTH_FIRST}:
            day_first = Pattern.DAY_FIRST in patterns
            if patterns >= {Pattern.DAY_FIRST, Pattern.MONTH_FIRST}:
                question = f"how that agrees with {examples[Pattern.MONTH_FIRST]!r}"
                remedy = "`types` to keep the text, or `day_first` to find the rows that differ"
                doubt({Pattern.DAY_FIRST}, question, remedy)
        elif day_first is None and Pattern.EITHER_FIRST in patterns:
            day_first, result.firm = side(_ORDER), False
            if day_first is None:
                question = "whether the day or the month comes first"
                doubt({Pattern.EITHER_FIRST}, question, _ORDER.remedy)
        return Notation(_temporal(patterns) if declared is None else declared, ".", bool(day_first))
    if not patterns <= _NUMBERS or (
        declared is None and patterns <= {Pattern.GROUPS, Pattern.ADDRESS}
    ):
        return text
    comma = None if settings.decimal is None else settings.decimal == ","
    if comma is None and patterns & (_POINT | _COMMA):
        comma = not patterns & _POINT
    elif comma is None and patterns & _EITHER:
        comma = side(_MARK)
        if not comma and Pattern.COMMA_EITHER not in patterns and seen.delimiter != ";":
            comma = False
        elif comma is None or (
            comma and seen.delimiter == "," and Pattern.POINT_EITHER in patterns
        ):
            question = "whether that mark sets off decimals or thousands"
            doubt(_EITHER, question, _MARK.remedy)
        else:
            result.firm = False
    decimal = "," if comma else "."
    if declared is not None:
        return Notation(declared, decimal)
    fractions = {Pattern.REAL, Pattern.POINT_DECIMAL, Pattern.COMMA_DECIMAL}
    is_float = patterns & {*fractions, Pattern.COMMA_EITHER if comma else Pattern.POINT_EITHER}
    if patterns & (_POINT if comma else _COMMA) or (is_float and Pattern.LONG in patterns):
        return text
    return Notation(pa.float64() if is_float else pa.int64(), decimal)


def is_text(patterns: Mapping[Pattern, str]) -> bool:
    """Whether a column with these patterns is text, whatever values follow."""
    return Pattern.WORD in patterns or Pattern.CODE in patterns


def _temporal(patterns: Set[Pattern]) -> pa.DataType:
    zoned = Pattern.ZONED_TIME in patterns
    if Pattern.TIME not in patterns and not zoned:
        return pa.date32()
    if Pattern.TIME in patterns and zoned:
        return pa.string()
    return pa.timestamp("ns" if Pattern.NANOSECONDS in patterns else "us", "UTC" if zoned else None)
