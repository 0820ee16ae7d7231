"""Parsing many rows at once with Arrow, where that gives what `syntax` and `inference` would.

Arrow is always given the whole schema and told to refuse anything else. It then infers no
timestamps, and neither deep nesting nor endless keys can make it build anything.
"""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from batchwire_service.readers.decoding import count_lines
from batchwire_service.readers.json.inference import EXACT, Path, Shape

_THREAD_BYTES = 2**18
# Long integers, which Arrow rounds in a float column, and words that only Arrow takes for floats.
_SUSPECT = re.compile(rb"[:,\[]\s*(-?\d{16,}\s*[,\]}]|-?Inf(?!inity)|-NaN)")


def parse(texts: pa.LargeStringArray, shape: Shape, others: Iterable[pa.Field]) -> pa.Table | None:
    """Parses rows that fit `shape`, or gives None if they must be parsed one by one.

    `others` are the unwanted columns, which Arrow must be told of too.
    """
    if pc.starts_with(texts, "{").false_count or pc.ends_with(texts, "}").false_count:
        return None
    rows = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    data = pc.binary_join(rows, pa.scalar("\n", pa.large_string()))[0].as_buffer()
    longest = pc.max(pc.binary_length(texts)).as_py()
    block = max(_THREAD_BYTES, data.size // pa.cpu_count() + 1, longest + 2)
    wanted, spans_lines = shape.schema(), count_lines(data) >= len(texts)
    schema = pa.schema([*wanted, *others])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=min(block, 2**31 - 1)),
            pyarrow.json.ParseOptions(schema, spans_lines, unexpected_field_behavior="error"),
        )
        table.validate()
    except pa.ArrowException:
        return None
    if len(table) != len(texts):
        return None
    found = [
        each
        for key in wanted.names
        for chunk in table.column(key).chunks
        for each in _values((key,), chunk)
    ]
    floats = (values for _, values in found if pa.types.is_floating(values.type))
    if any(pc.less(pc.abs(values), float(EXACT)).false_count for values in floats) and (
        _SUSPECT.search(data.to_pybytes())
    ):
        return None
    for path, values in found:
        seen = shape.seen[path]
        shape.votes[path, seen.kind or ""] += len(values) - values.null_count
        if pa.types.is_integer(values.type):
            low, high = (bound or 0 for bound in pc.min_max(values).as_py().values())
            shape.seen[path] = seen._replace(low=min(seen.low, low), high=max(seen.high, high))
    return table


def _values(path: Path, values: pa.Array) -> Iterator[tuple[Path, pa.Array]]:
    yield path, values
    if pa.types.is_struct(values.type):
        for field, member in zip(values.type, values.flatten(), strict=True):
            yield from _values((*path, field.name), member)
    elif pa.types.is_list(values.type):
        yield from _values((*path, None), values.values)
