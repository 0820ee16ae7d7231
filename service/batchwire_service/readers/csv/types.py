"""Choosing each column's type and notation, from the patterns seen in all files.

The decision depends only on the set of patterns, so neither the order of rows, nor the size of
blocks, nor which files are prepared together can change it.
"""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa

from batchwire_service.readers import evidence
from batchwire_service.readers.base import Context
from batchwire_service.readers.csv.values import Notation, Pattern, Patterns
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
    """

    yes: Set[Pattern]
    no: Set[Pattern]
    family: Set[Pattern]

    def answer(self, columns: Iterable[Set[Pattern]]) -> bool | None:
        """The answer that some columns prove, or None if they prove neither or both."""
        found = set[Pattern]().union(*(c for c in columns if c <= self.family | {Pattern.MISSING}))
        return bool(found & self.yes) if bool(found & self.yes) != bool(found & self.no) else None


_IS_COMMA = _Question(_COMMA, _POINT, _NUMBERS)
_IS_DAY_FIRST = _Question({Pattern.DAY_FIRST}, {Pattern.MONTH_FIRST}, _DATES)


class _Sighting(NamedTuple):
    """One column in one file. `comma` and `day_first` are what all of the file's columns prove."""

    patterns: frozenset[Pattern]
    delimiter: str
    comma: bool | None
    day_first: bool | None

    def text(self) -> str:
        return json.dumps([sorted(pattern.name for pattern in self.patterns), *self[1:]])

    @classmethod
    def of(cls, text: str) -> Self:
        names, *others = json.loads(text)
        return cls(frozenset(Pattern[name] for name in names), *others)


@dataclass
class FilePatterns:
    """The patterns of one file's columns.

    Attributes:
        unlike_floats: Columns with an integer that a float would not read the same, such as -0.
    """

    file: SourceFile
    delimiter: str
    columns: dict[str, Patterns]
    unlike_floats: set[str] = field(default_factory=set)

    def sightings(self) -> dict[str, _Sighting]:
        patterns = {name: frozenset(found) for name, found in self.columns.items()}
        answers = _IS_COMMA.answer(patterns.values()), _IS_DAY_FIRST.answer(patterns.values())
        return {name: _Sighting(own, self.delimiter, *answers) for name, own in patterns.items()}


class _Said(NamedTuple):
    """What the settings say of a column."""

    type: str | None
    decimal: str | None
    day_first: bool | None

    @classmethod
    def of(cls, name: str, context: Context) -> Self:
        declared, settings = context.declared_type(name), context.settings
        return cls(declared and str(declared), settings.decimal, settings.day_first)


class _Doubt(NamedTuple):
    """What is ambiguous about the values that have these patterns, and the setting that says."""

    patterns: Set[Pattern]
    question: str
    remedy: str


@dataclass
class _ColumnType:
    """How one column is read in each kind of file. `firm` is as in `InferredTypes`."""

    notations: dict[_Sighting, Notation] = field(default_factory=dict)
    doubts: dict[_Sighting, _Doubt] = field(default_factory=dict)
    firm: bool = True


@dataclass
class InferredTypes:
    """The notation of each column in each file, as far as the rows seen so far show it.

    Attributes:
        doubts: What is ambiguous. Each is an error once all rows have been seen.
        firm: Whether a sample is enough. If not, rows that fit the types may still change them.
    """

    notations: dict[SourceFile, dict[str, Notation]]
    doubts: list[str] = field(default_factory=list)
    firm: bool = True


def infer(files: Iterable[FilePatterns], context: Context) -> InferredTypes:
    """The types in these files, given also what the files of other parts have shown."""
    holders: dict[str, list[tuple[FilePatterns, _Sighting]]] = {}
    result = InferredTypes({})
    for seen in files:
        result.notations[seen.file] = {}
        for name, sighting in seen.sightings().items():
            holders.setdefault(name, []).append((seen, sighting))
    for name, own in holders.items():
        others = map(_Sighting.of, context.elsewhere.get(_subject(name), ()))
        group = frozenset([*others, *(sighting for _, sighting in own)])
        column = _settled(group, _Said.of(name, context))
        result.firm &= column.firm
        for seen, sighting in own:
            result.notations[seen.file][name] = column.notations[sighting]
            if doubt := column.doubts.get(sighting):
                examples = {pattern.name: value for pattern, value in seen.columns[name].items()}
                example = next(v for p, v in seen.columns[name].items() if p in doubt.patterns)
                result.doubts.append(
                    f"Column {name!r} in {seen.file} has values such as {example!r}, and nothing "
                    f"shows {doubt.question.format(**examples)}. Set the dataset setting "
                    f"{doubt.remedy}."
                )
    return result


def note(
    files: Iterable[FilePatterns], result: InferredTypes, context: Context, *, is_sample: bool
) -> None:
    """Records the patterns that were seen and the notations that were used, for other parts."""
    kinds = {
        (name, sighting, result.notations[seen.file][name], name not in seen.unlike_floats): None
        for seen in files
        for name, sighting in seen.sightings().items()
    }
    for name, sighting, notation, may_be_cast in kinds:
        arguments = (
            sighting.text(),
            _Said.of(name, context),
            _plain(notation),
            is_sample,
            may_be_cast,
        )
        context.evidence.show(_subject(name), [sighting.text()])
        context.evidence.note(_is_read_alike, _subject(name), arguments, True)


@evidence.rule
def _is_read_alike(
    values: Sequence[str], own: str, said: Any, used: list[Any], is_sample: bool, may_be_cast: bool
) -> bool:
    """Whether values that were read with the notation `used` are, once cast, those of all files."""
    sighting = _Sighting.of(own)
    column = _settled(frozenset(map(_Sighting.of, [*values, own])), _Said(*said))
    if sighting in column.doubts or (is_sample and not column.firm):
        return False
    kind, *marks = needed = _plain(column.notations[sighting])
    is_widened = used[0] == "int64" and kind == "double" and may_be_cast and used[1:] == marks
    return used == needed or is_widened or (used[0] == "null" and kind != "string")


def _subject(name: str) -> str:
    return f"the patterns of column {name!r}"


def _plain(notation: Notation) -> list[Any]:
    return [str(notation.type), *notation[1:]]


@functools.lru_cache(4096)
def _settled(group: frozenset[_Sighting], said: _Said) -> _ColumnType:
    """How a column is read, if these are all the ways in which it has been seen."""
    result = _ColumnType()
    notations = {seen: _notation(seen, group, said, result) for seen in group}
    kinds = {notation.type for notation in notations.values()}
    if said.type is None:
        has_words = any(seen.patterns - {Pattern.MISSING} == {Pattern.WORD} for seen in group)
        if has_words and kinds & {pa.int64(), pa.float64()}:
            # Each file keeps its own type, so that the error can name them.
            result.firm = False
        else:
            kind = _shared(kinds, set[Pattern]().union(*(seen.patterns for seen in group)))
            notations = {seen: own._replace(type=kind) for seen, own in notations.items()}
    for seen, notation in notations.items():
        if pa.types.is_floating(notation.type) and seen.delimiter == ";":
            result.firm &= bool(seen.patterns & (_POINT | _COMMA))
    result.notations = notations
    return result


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


def _notation(seen: _Sighting, group: Set[_Sighting], said: _Said, result: _ColumnType) -> Notation:
    """How one file's column is read. The other files in `group` only settle what is ambiguous."""
    declared = None if said.type is None else pa.type_for_alias(said.type)
    patterns = seen.patterns - {Pattern.MISSING}
    if declared is not None:
        numeric = pa.types.is_integer(declared) or pa.types.is_floating(declared)
        patterns &= _NUMBERS if numeric else _DATES if pa.types.is_temporal(declared) else set()
    text = Notation(pa.string() if declared is None else declared)

    def side(own: bool | None, question: _Question) -> bool | None:
        """The answer from this file's columns, or else from this column in other files."""
        return question.answer(other.patterns for other in group) if own is None else own

    def doubt(either: Set[Pattern], question: str, remedy: str) -> None:
        result.firm = False
        # A column that is text in another file is not converted, so nothing is in doubt.
        if declared is not None or not any(is_text(other.patterns) for other in group):
            result.doubts[seen] = _Doubt(either, question, remedy)

    if not patterns:
        return Notation(pa.null() if declared is None else declared, said.decimal or ".")
    if patterns == {Pattern.BOOL}:
        return Notation(pa.bool_())
    if patterns <= _DATES:
        day_first = said.day_first
        if day_first is None and patterns & {Pattern.DAY_FIRST, Pattern.MONTH_FIRST}:
            day_first = Pattern.DAY_FIRST in patterns
            if patterns >= {Pattern.DAY_FIRST, Pattern.MONTH_FIRST}:
                remedy = "`types` to keep the text, or `day_first` to find the rows that differ"
                doubt({Pattern.DAY_FIRST}, "how that agrees with {MONTH_FIRST!r}", remedy)
        elif day_first is None and Pattern.EITHER_FIRST in patterns:
            day_first, result.firm = side(seen.day_first, _IS_DAY_FIRST), False
            if day_first is None:
                question = "whether the day or the month comes first"
                doubt({Pattern.EITHER_FIRST}, question, "`day_first` to true or false")
        return Notation(_temporal(patterns) if declared is None else declared, ".", bool(day_first))
    if not patterns <= _NUMBERS or (
        declared is None and patterns <= {Pattern.GROUPS, Pattern.ADDRESS}
    ):
        return text
    comma = None if said.decimal is None else said.decimal == ","
    if comma is None and patterns & (_POINT | _COMMA):
        comma = not patterns & _POINT
    elif comma is None and patterns & _EITHER:
        comma = side(seen.comma, _IS_COMMA)
        if not comma and Pattern.COMMA_EITHER not in patterns and seen.delimiter != ";":
            comma = False
        elif comma is None or (
            comma and seen.delimiter == "," and Pattern.POINT_EITHER in patterns
        ):
            question = "whether that mark sets off decimals or thousands"
            doubt(_EITHER, question, '`decimal` to "." or ","')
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


def is_text(patterns: Mapping[Pattern, str] | Set[Pattern]) -> bool:
    """Whether a column with these patterns is text, whatever values follow."""
    return Pattern.WORD in patterns or Pattern.CODE in patterns


def _temporal(patterns: Set[Pattern]) -> pa.DataType:
    zoned = Pattern.ZONED_TIME in patterns
    if Pattern.TIME not in patterns and not zoned:
        return pa.date32()
    if Pattern.TIME in patterns and zoned:
        return pa.string()
    return pa.timestamp("ns" if Pattern.NANOSECONDS in patterns else "us", "UTC" if zoned else None)
