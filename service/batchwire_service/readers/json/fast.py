"""Many rows at once through Arrow, where that gives what `syntax` and `shape` would.

Arrow is always given the whole schema and told to refuse anything else. It then infers no
timestamps, and neither deep nesting nor endless keys can make it build anything.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from batchwire_service.readers.json.inference import EXACT, InferredSchema, KeyType

_THREAD_BYTES = 2**18
# Long integers, which Arrow rounds in a float column, and words that only Arrow takes for floats.
_SUSPECT = re.compile(rb"[:,\[]\s*(-?\d{16,}\s*[,\]}]|-?Inf(?!inity)|-NaN)")


def parse(texts: pa.LargeStringArray, shape: InferredSchema) -> pa.Table | None:
    """None if the rows must be looked at one by one."""
    if pc.starts_with(texts, "{").false_count or pc.ends_with(texts, "}").false_count:
        return None
    data = _one_a_line(texts)
    longest = pc.max(pc.binary_length(texts)).as_py()
    block = max(_THREAD_BYTES, data.size // pa.cpu_count() + 1, longest + 2)
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=min(block, 2**31 - 1)),
            pyarrow.json.ParseOptions(shape.parsed_schema(), unexpected_field_behavior="error"),
        )
        table.validate()
    except pa.ArrowException:
        return None
    if len(table) != len(texts):
        return None
    numbers = [
        found
        for key, node in shape.columns.items()
        for chunk in table.column(key).chunks
        for found in _numbers(node, chunk)
    ]
    floats = (values for _, values in numbers if pa.types.is_floating(values.type))
    if any(pc.less(pc.abs(values), float(EXACT)).false_count for values in floats) and (
        _SUSPECT.search(data.to_pybytes())
    ):
        return None
    for node, values in numbers:
        if pa.types.is_integer(values.type):
            bounds = pc.min_max(values).as_py()
            node.low = min(node.low, bounds["min"] or 0)
            node.high = max(node.high, bounds["max"] or 0)
    return table


def _one_a_line(texts: pa.LargeStringArray) -> pa.Buffer:
    """Arrow shares out its work at line breaks, so those within a row become tabs."""
    empty, newline = (pa.scalar(text, pa.large_string()) for text in ("", "\n"))
    joined = pc.binary_join_element_wise(texts, empty, newline)
    _, offsets, data = joined.buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1)[1:]
    data = data.slice(0, ends[-1])
    raw = np.frombuffer(data, np.uint8)
    breaks = (raw == ord("\n")) | (raw == ord("\r"))
    if np.count_nonzero(breaks) == len(texts):
        return data
    # The buffer is Arrow's own, so that its threads never need Python to free it.
    flat = pa.allocate_buffer(len(raw))
    breaks[ends - 1] = False
    np.frombuffer(flat, np.uint8)[:] = np.where(breaks, ord("\t"), raw)
    return flat


def _numbers(node: KeyType, values: pa.Array) -> list[tuple[KeyType, pa.Array]]:
    if pa.types.is_struct(values.type):
        pairs = zip(node.members.values(), values.flatten(), strict=True)
        return [found for member, child in pairs for found in _numbers(member, child)]
    if pa.types.is_list(values.type):
        return _numbers(node.members[""], values.values)
    return [(node, values)]
