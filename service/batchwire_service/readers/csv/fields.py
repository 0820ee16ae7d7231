"""Splitting records into columns: by Arrow alone if they are clean, and after tidying if not."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchwire_proto.nesting import Array
from batchwire_service.readers.csv.records import Records
from batchwire_service.readers.csv.values import EXACT, SPACES, Notation, only, trimmed
from batchwire_service.readers.strays import NULLS

Columns = dict[int, pa.Array]

_FLOATS = (pa.float32(), pa.float64())


@dataclass
class Fields:
    """A block of records, split into `columns`. `data` is the text of the rows that those hold."""

    block: Records
    data: bytes
    columns: Columns

    def text(self, index: int, *, is_declared: bool) -> pa.Array:
        """A text column's values. Quoted ones are exact, and the others may be padded or null.

        In a column that `types` declares, only an empty field is null, and no space is padding.
        """
        syntax, written = self.block.syntax, self.columns[index]
        is_padded = syntax.is_padded and not is_declared
        bare = pc.utf8_trim(written, SPACES) if is_padded else written
        # `is_in` would hash every value, however long.
        is_null = reduce(
            pc.or_, (pc.equal(bare, n) for n in ([""] if is_declared else syntax.nulls))
        )
        if not is_null.true_count and not is_padded:
            return written
        bare = only(bare, pc.invert(is_null))
        if b'"' not in self.data:
            return bare
        quoted = trimmed(written, "") if syntax.quotes_nulls else written
        return pc.if_else(self._is_quoted[:, index], quoted, bare)

    @cached_property
    def _is_quoted(self) -> Array:
        """Whether each field is in quotes, by row and column."""
        last = np.frombuffer(self.data, np.uint8)[_field_ends(self.data, self.block) - 1]
        return np.asarray(last == ord('"')).reshape(-1, self.block.width)


def split(block: Records, wanted: Mapping[int, Notation]) -> Fields:
    """Splits out the `wanted` columns, leaving out blank rows and those of the wrong width."""
    with suppress(pa.ArrowInvalid):
        columns = _columns(block.data, block, wanted)
        if not block.faults and not _has_blank(columns):
            return Fields(block, block.data, columns)
    data = block.good_rows[0]
    return Fields(block, data, _columns(data, block, wanted))


def _columns(data: bytes, block: Records, wanted: Mapping[int, Notation]) -> Columns:
    """The wanted columns: as text, unless Arrow converts all values as `values.convert` would."""
    decimal = max((n.decimal for n in wanted.values() if n.type in _FLOATS), default=".")
    types = {i: _direct_type(notation, decimal) for i, notation in wanted.items()}
    if types != (texts := dict.fromkeys(wanted, pa.string())):
        types |= dict.fromkeys(_odd_columns(data, block) & types.keys(), pa.string())
        with suppress(pa.ArrowInvalid):
            columns = _parse(data, block, types, decimal)
            if all(map(_is_exact, columns.values())):
                return columns
    return _parse(data, block, texts, decimal)


def _direct_type(notation: Notation, decimal: str) -> pa.DataType:
    if notation.type in _FLOATS and notation.decimal == decimal:
        return pa.float64()
    is_whole = pa.types.is_integer(notation.type) or notation.type == pa.date32()
    return notation.type if is_whole else pa.string()


def _parse(data: bytes, block: Records, types: Mapping[int, pa.DataType], decimal: str) -> Columns:
    # Arrow's threads may free the input after Python has begun to exit, so Arrow must own it.
    # The line break in front keeps it from taking a first value's U+FEFF for a byte-order mark.
    owned = pa.allocate_buffer(len(data) + 1)
    view = memoryview(owned).cast("B")
    view[:1], view[1:] = b"\n", data
    names = list(map(str, range(block.width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(owned),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=owned.size + 1),
        pyarrow.csv.ParseOptions(delimiter=block.syntax.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types={names[i]: kind for i, kind in types.items()},
            include_columns=[names[i] for i in types],
            null_values=["", *NULLS],
            decimal_point=decimal,
        ),
    )
    arrays = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
    return dict(zip(types, arrays, strict=True))


def _odd_columns(data: bytes, block: Records) -> set[int]:
    """The columns with a field that starts like 007, 0x1F or +49, which Arrow takes for numbers."""
    codes, mark = np.frombuffer(data, np.uint8), ord(block.syntax.delimiter)
    zeros = (codes[:-1] == ord("0")) & (codes[1:] >= ord("0"))
    # Spaces, quotes, signs and line breaks all sort below the point.
    starts = codes[:-2] < ord(".")
    zeros[1:] &= starts if mark < ord(".") else starts | (codes[:-2] == mark)
    at = np.flatnonzero(zeros)
    at = at[codes[at + 1] != mark]
    at -= codes[at - 1] == ord("-")
    at = np.append(at, np.flatnonzero(codes == ord("+"))) if b"+" in data else at
    at = at[np.isin(codes[at - 1], [mark, *b' \t\r\n"'], kind="table")]
    if not len(at):
        return set()
    return set(np.unique(_field_ends(data, block).searchsorted(at) % block.width).tolist())


def _field_ends(data: bytes, block: Records) -> Array:
    """The position of the delimiter or line break after each field."""
    codes = np.frombuffer(data, np.uint8)
    breaks = (codes == ord("\n")) | (codes == ord("\r"))
    ends = np.flatnonzero((codes == ord(block.syntax.delimiter)) | (breaks & ~np.roll(breaks, 1)))
    if b'"' in data:
        ends = ends[np.flatnonzero(codes == ord('"')).searchsorted(ends) % 2 == 0]
    return ends


def _is_exact(values: pa.Array) -> bool:
    """False if a float may have been a long integer, an overflow or a rare spelling of NaN."""
    if values.type != pa.float64():
        return True
    return bool(np.abs(values.drop_null().to_numpy()).max(initial=0) < EXACT)


def _has_blank(columns: Columns) -> bool:
    """Whether some row has no value in any of the columns."""
    blank = pa.scalar(True)
    for array in sorted(columns.values(), key=lambda array: array.type == pa.string()):
        blank = pc.and_(blank, (trimmed(array) if array.type == pa.string() else array).is_null())
        if not blank.true_count:
            return False
    return True
