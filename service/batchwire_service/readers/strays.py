"""The warning about a column of numbers that a few other values have made text."""

from collections import Counter
from collections.abc import Callable
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc

from batchwire_service.readers.base import Context

NULLS = ["NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "\\N"]
NULLS += ["null", "NULL", "Null", "None", "#DIV/0!", "#NUM!", "#REF!", "#VALUE!"]

# A number, by its decimal mark. 007 is a code.
_NUMBERS = [
    rf"^[-+\x{{2212}}]?(?:(?:(?:0|[1-9]\d{{0,18}}(?:[{other}' \x{{a0}}\x{{202f}}]\d{{3}})*)"
    rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))$"
    for mark, other in (".,", ",.")
]
# Once words or numbers lead by this many, the rest of the column is not looked at.
_DECISIVE = 50


class Strays:
    """Counts the numbers and the other values in the text columns of one file."""

    def __init__(self, file: object, context: Context) -> None:
        self._file, self._context = file, context
        self._lead = Counter[tuple[str, str]]()
        self._first: dict[tuple[str, str], str] = {}

    def add(self, name: str, text: pa.Array, line: Callable[[int], int]) -> None:
        """Counts a block of a column's values. `line` gives the line of a row in the block."""
        spans = (0, 4 * _DECISIVE), (4 * _DECISIVE, len(text))
        for (start, end), number in product(spans, _NUMBERS):
            key, some = (name, number), text[start:end]
            if self._lead[key] < -_DECISIVE or (self._lead[key] > _DECISIVE and key in self._first):
                continue
            numbers = pc.match_substring_regex(some, number)
            strays = pc.and_not(pc.invert(numbers), pc.is_in(some, pa.array(["", *NULLS])))
            self._lead[key] += numbers.true_count - strays.true_count
            if strays.true_count and key not in self._first and self._lead[key] >= -_DECISIVE:
                row = start + pc.index(strays, True).as_py()
                self._first[key] = f"{text[row].as_py()[:80]!r} in {self._file}, line {line(row)}"

    def warn(self) -> None:
        """Warns of each column that is mostly numbers, by the decimal mark that fits it best."""
        passed = set[str]()
        for (name, number), lead in self._lead.most_common():
            first = self._first.get((name, number))
            if lead >= 0 and first and name not in passed:
                self._context.warn(
                    f"strays in {name}",
                    f"Column {name!r} is text, though it holds mostly numbers. The first other "
                    f"value is {first}. Correct such values, or make their rows malformed: give "
                    'the column "float64" or "int64" in the dataset setting `types`. If it is '
                    'text, give it "string".',
                )
            passed.add(name)
