"""Splitting records into columns: quickly if they are clean, and row by row if not."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchwire_service.readers.csv.records import Fault, Positions, Records
from batchwire_service.readers.csv.values import EXACT, NULLS, trimmed

Columns = dict[int, pa.Array]


def split_clean(
    block: Records, width: int, types: Mapping[int, pa.DataType], decimal: str
) -> Columns | None:
    """Lets Arrow convert the columns that are not text. None if any row needs a closer look.

    A column comes as text instead if Arrow might read one of its values as a number wrongly.
    """
    if block.faults:
        return None
    if any(kind != pa.string() for kind in types.values()) and len(odd := _odd_numbers(block)):
        doubted = set(np.unique(block.columns_at(odd)).tolist())
        types = {i: pa.string() if i in doubted else kind for i, kind in types.items()}
    try:
        columns = _parse(block.data, block.delimiter, width, types, decimal)
    except pa.ArrowInvalid:
        return None
    floats = (array for array in columns.values() if array.type == pa.float64())
    if not all(map(_is_exact, floats)) or _may_have_blank_row(columns):
        return None
    return columns


def split_any(
    block: Records, width: int, wanted: Sequence[int]
) -> tuple[Columns, Positions, list[Fault]]:
    """The good rows as text, their lines, and the rows with a wrong number of fields."""
    buffers = [None, pa.py_buffer(block.bounds.astype(np.int64)), pa.py_buffer(block.data)]
    rows = pa.Array.from_buffers(pa.large_binary(), len(block.bounds) - 1, buffers)
    # Where there is one column, "" is how a null is written.
    empty = r'[ \t]*(""|" +")?' if width > 1 else r"[ \t]*"
    blank = rf"^{empty}(\x{ord(block.delimiter):02x}{empty})*[\r\n]*$"
    keep = ~pc.match_substring_regex(rows, blank).to_numpy(zero_copy_only=False)
    counts = np.diff(block.delimiters.searchsorted(block.bounds)) + 1
    lines, faults = block.lines(), list(block.faults)
    texts = rows.to_pylist()
    for index in np.flatnonzero(keep & (counts != width)).tolist():
        cells = block.cells(index)
        if len(cells) > width and not b"".join(cells[width:]).strip(b' \t"'):
            texts[index] = (block.delimiter.encode().join(cells[:width]) or b'""') + b"\n"
        else:
            keep[index] = False
            faults.append((int(lines[index]), f"expected {width} fields but found {len(cells)}"))
    kept = np.flatnonzero(keep)
    if not len(kept):
        return {i: pa.array([], pa.string()) for i in wanted}, kept, faults
    data = b"".join([texts[index] for index in kept.tolist()])
    columns = _parse(data, block.delimiter, width, dict.fromkeys(wanted, pa.string()), ".")
    return columns, lines[kept], faults


def _parse(
    data: bytes, delimiter: str, width: int, types: Mapping[int, pa.DataType], decimal: str
) -> Columns:
    # Arrow's threads may free the input after Python has begun to exit, so Arrow must own it.
    # The line break in front keeps it from taking a first value's U+FEFF for a byte-order mark.
    owned = pa.allocate_buffer(len(data) + 1)
    view = memoryview(owned).cast("B")
    view[:1], view[1:] = b"\n", data
    table = pyarrow.csv.read_csv(
        pa.BufferReader(owned),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), use_threads=False, block_size=len(data) + 2
        ),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types={str(i): kind for i, kind in types.items()},
            include_columns=list(map(str, types)),
            null_values=["", *NULLS],
            decimal_point=decimal,
        ),
    )
    arrays = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
    return dict(zip(types, arrays, strict=True))


def _odd_numbers(block: Records) -> Positions:
    """Where a field may start like 007, 0x1F or +49, all of which Arrow would take as numbers."""
    codes, delimiter = block.codes, ord(block.delimiter)
    before, after = codes[:-2], codes[2:]
    # Spaces, quotes, signs, commas and line breaks all sort below the point.
    starts = before < ord(".")
    if delimiter >= ord("."):
        starts |= before == delimiter
    starts &= codes[1:-1] == ord("0")
    starts &= after >= ord("0")
    found = np.append(np.flatnonzero(starts) + 1, [0] if codes[0] == ord("0") else [])
    zeros = found.astype(np.intp)
    zeros = zeros[codes[zeros + 1] != delimiter]
    zeros = zeros[codes[zeros + 1] >= ord("0")]
    zeros -= codes[zeros - 1] == ord("-")
    if b"+" in block.data:
        zeros = np.concatenate([zeros, np.flatnonzero(codes == ord("+"))])
    odd: Positions = zeros[np.isin(codes[zeros - 1], [delimiter, *b' \t\r\n"'])]
    return odd


def _is_exact(floats: pa.Array) -> bool:
    """False if a value may have been a long integer, an overflow or a rare spelling of NaN."""
    values = (floats.drop_null() if floats.null_count else floats).to_numpy()
    return not len(values) or bool(values.min() > -EXACT and values.max() < EXACT)


def _may_have_blank_row(columns: Columns) -> bool:
    if any(array.type != pa.string() and not array.null_count for array in columns.values()):
        return False
    blank = pa.scalar(True)
    for array in columns.values():
        blank = pc.and_(blank, (trimmed(array) if array.type == pa.string() else array).is_null())
        if not blank.true_count:
            return False
    return True
