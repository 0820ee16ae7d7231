"""Finding the stored rows that a filter and a split keep."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchwire_proto import filters, nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.filters import Condition
from batchwire_proto.nesting import Array
from batchwire_proto.order import permutation
from batchwire_service.cache.origins import described
from batchwire_service.core.errors import LimitError
from batchwire_service.core.sizes import human
from batchwire_service.datasets.split_keys import SplitKeys
from batchwire_service.tables.base import Projection, StoredRows

MAX_FILTER_BYTES = 2 * 2**20
MAX_CONDITIONS = 256
CHUNK_BYTES, _MAX_CHUNK_ROWS = 4 * 2**20, 2**17

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def masks(
    stored: StoredRows,
    groups: list[list[Condition]],
    split: tuple[float, float] | None,
    split_by: SplitKeys | None = None,
) -> Iterator[tuple[int, Array]]:
    """Yields, for each chunk of rows, the first row's number and a mask of the kept rows."""
    names = _columns(groups)
    if split_by and split_by.name not in names:
        names.append(split_by.name)
    columns = stored.project(names)
    step = chunk_rows(columns)
    for first, end, gather in stored.scan(names):
        for start in range(first, end, step):
            rows = np.arange(start, min(start + step, end))
            arrays = gather.take(rows) if names else []
            kept = np.ones(len(rows), np.bool_)
            if groups:
                kept = _matching(columns.fields, arrays, groups)
            if split and split_by:
                values = nesting.plain(arrays[names.index(split_by.name)])
                origin = partial(_origin, stored, start, kept)
                keys = split_by(values.filter(kept) if groups else values, origin)
                kept[kept] = permutation.in_split(keys, *split)
            elif split:
                kept &= permutation.in_split(rows + stored.first_row, *split)
            yield start, kept


def _origin(stored: StoredRows, start: int, kept: Array, index: int) -> str:
    """Names the row that is at `index` among the kept rows of the chunk from `start`."""
    return described(stored.origins, start + int(np.flatnonzero(kept)[index]), stored.first_row)


def chunk_rows(columns: Projection) -> int:
    """How many rows can be worked on within `CHUNK_BYTES`."""
    return int(np.clip(CHUNK_BYTES / 4 / max(1, columns.row_bytes), 1, _MAX_CHUNK_ROWS))


def _columns(groups: list[list[Condition]]) -> list[str]:
    return list(dict.fromkeys(column for group in groups for column, _, _ in group))


def _matching(
    fields: list[pa.Field], arrays: list[pa.Array], groups: list[list[Condition]]
) -> Array:
    """A mask of the rows that pass. Columns go by number, as a name might be taken for a path."""
    numbers = {name: str(number) for number, name in enumerate(_columns(groups))}
    fields, rows = fields[: len(numbers)], len(arrays[0])
    columns = map(comparable, fields, arrays)
    chunk = pa.table([*columns, np.arange(rows)], names=[*numbers.values(), "index"])
    renamed = [[(numbers[column], op, value) for column, op, value in group] for group in groups]
    kept = np.zeros(rows, np.bool_)
    try:
        kept[chunk.filter(pq.filters_to_expression(renamed))["index"].to_numpy()] = True
    except (pa.ArrowException, TypeError, OverflowError) as error:
        kinds = ", ".join(f"{field.name!r} is {field.type}" for field in fields)
        reason = str(error).splitlines()[0]
        raise OptionError(
            f"A filter's value does not fit its column ({kinds}): {reason}."
        ) from error
    return kept


def comparable(column: pa.Field, array: pa.Array) -> pa.Array:
    """Converts a column to a type that Arrow computes on. The class code -1 becomes null."""
    array = nesting.plain(array)
    if stats_of(column).classes is not None:
        return pc.if_else(pc.equal(array, -1), pa.scalar(None, array.type), array)
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def parse(text: str, schema: pa.Schema) -> list[list[Condition]]:
    if len(text) > MAX_FILTER_BYTES:
        raise LimitError(
            f"The filters take over {human(MAX_FILTER_BYTES)}. Filter on a flag column."
        )
    groups = filters.decode(text)
    if sum(map(len, groups)) > MAX_CONDITIONS:
        raise LimitError(f"The filters have over {MAX_CONDITIONS} conditions. Join some with 'in'.")
    for column in _columns(groups):
        if column not in schema.names:
            raise OptionError(
                f"filters names no column {column!r}. {choices(column, schema.names)}"
            )
        stats = stats_of(schema.field(column))
        if stats.children or stats.bfloat16:
            raise OptionError(f"filters takes columns of single values, which {column!r} is not.")
    return [[_with_codes(condition, schema) for condition in group] for group in groups]


def _with_codes(condition: Condition, schema: pa.Schema) -> Condition:
    """Replaces the class names in a condition on an encoded column with their codes."""
    column, op, value = condition
    stats = stats_of(schema.field(column))
    values = value if isinstance(value, list) else [value]
    names = [name for name in values if name is not None]
    if not values:
        return column, op, pa.array([], nesting.plain_type(schema.field(column).type))
    if not stats.classes or {type(name) for name in names} not in ({str}, {bool}):
        return condition
    if op in _ORDERINGS:
        kept = [i for i, name in enumerate(stats.classes) if _ORDERINGS[op](str(name), str(value))]
        return column, "in", pa.array(kept, pa.int64())
    codes: dict[Any, int | None] = {name: code for code, name in enumerate(stats.classes)}
    for missing in set(names) - codes.keys():
        known = choices(str(missing), map(str, stats.classes))
        raise OptionError(f"Column {column!r} has no class {missing!r}. {known}")
    found = [codes.get(name) for name in values]
    return column, op, found if isinstance(value, list) else found[0]
