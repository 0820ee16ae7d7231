"""Splitting records into columns: by Arrow alone if they are clean, and after tidying if not."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchwire_service.readers.csv.records import Records
from batchwire_service.readers.csv.values import EXACT, Notation, trimmed
from batchwire_service.readers.strays import NULLS

Columns = dict[int, pa.Array]

_FLOATS = (pa.float32(), pa.float64())


def split(block: Records, wanted: Mapping[int, Notation]) -> tuple[Records, Columns]:
    with suppress(pa.ArrowInvalid):
        columns = _columns(block.data, block, wanted)
        if not block.faults and not _has_blank(columns):
            return block, columns
    return block, _columns(block.good_rows[0], block, wanted)


def _columns(data: bytes, block: Records, wanted: Mapping[int, Notation]) -> Columns:
    """They come as text, unless Arrow converts all their values as `values.convert` would."""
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
        pyarrow.csv.ParseOptions(delimiter=block.delimiter, newlines_in_values=True),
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
    """Where a field may start like 007, 0x1F or +49, all of which Arrow would take as numbers."""
    codes, mark = np.frombuffer(data, np.uint8), ord(block.delimiter)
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
    breaks = (codes == ord("\n")) | (codes == ord("\r"))
    ends = np.flatnonzero((codes == mark) | (breaks & ~np.roll(breaks, 1)))
    if b'"' in data:
        ends = ends[np.flatnonzero(codes == ord('"')).searchsorted(ends) % 2 == 0]
    return set(np.unique(ends.searchsorted(at) % block.width).tolist())


def _is_exact(values: pa.Array) -> bool:
    """False if a float may have been a long integer, an overflow or a rare spelling of NaN."""
    if values.type != pa.float64():
        return True
    return bool(np.abs(values.drop_null().to_numpy()).max(initial=0) < EXACT)


def _has_blank(columns: Columns) -> bool:
    blank = pa.scalar(True)
    for array in sorted(columns.values(), key=lambda array: array.type == pa.string()):
        blank = pc.and_(blank, (trimmed(array) if array.type == pa.string() else array).is_null())
        if not blank.true_count:
            return False
    return True
