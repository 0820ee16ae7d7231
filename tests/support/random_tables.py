"""Seeded random tables, with nulls and nesting at any depth."""

import datetime
import decimal

import numpy as np
import pyarrow as pa

INTEGERS = [pa.type_for_alias(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [pa.float32(), pa.float64()]
LEAVES = [*INTEGERS, *FLOATS, pa.bool_(), pa.string(), pa.large_string(), pa.binary(), pa.binary(3)]
TOP_LEVEL = [
    pa.timestamp("us", "UTC"),
    pa.date32(),
    pa.decimal128(9, 2),
    pa.decimal128(30, 4),
    pa.null(),
]


def random_type(random, leaves, depth, nests):
    nest = random.choice([*nests, "leaf", "leaf"]) if depth else "leaf"
    if nest == "leaf":
        return random.choice(leaves)
    inner = [random_type(random, leaves, depth - 1, nests) for _ in range(2)]
    return {
        "list": pa.list_(inner[0]),
        "large": pa.large_list(inner[0]),
        "fixed": pa.list_(inner[0], random.randint(1, 3)),
        "struct": pa.struct({"a": inner[0], "b": inner[1]}),
        "map": pa.map_(pa.int32(), inner[0]),
    }[nest]


def random_value(random, kind, nulls, length):
    def item(kind):
        return random_value(random, kind, nulls, length)

    if pa.types.is_null(kind) or random.random() < nulls:
        return None
    count = getattr(kind, "list_size", random.randint(0, 4) if length is None else length)
    if pa.types.is_map(kind):
        return [(key, item(kind.item_type)) for key in range(count)]
    if pa.types.is_struct(kind):
        return {field.name: item(field.type) for field in kind}
    if hasattr(kind, "value_type"):
        return [item(kind.value_type) for _ in range(count)]
    if pa.types.is_integer(kind):
        bounds = np.iinfo(str(kind))
        return random.choice([bounds.min, bounds.max, random.randint(bounds.min, bounds.max)])
    if pa.types.is_floating(kind):
        return random.choice([random.uniform(-1e6, 1e6), random.random(), -0.0, 1.5])
    if pa.types.is_decimal(kind):
        digits = random.randrange(1 - 10**kind.precision, 10**kind.precision)
        return decimal.Decimal(f"{digits}e-{kind.scale}")
    if pa.types.is_temporal(kind):
        moment = datetime.datetime(1960, 1, 1) + datetime.timedelta(seconds=random.randrange(2**32))
        return moment.date() if pa.types.is_date(kind) else moment
    if pa.types.is_boolean(kind):
        return random.random() < 0.5
    if kind in (pa.string(), pa.large_string()):
        return "x" + "".join(random.choices('ab é漢,;"\n', k=random.randint(0, 6))) + "y"
    return random.randbytes(3 if kind == pa.binary(3) else random.randint(0, 6))


def random_table(
    random,
    leaves=LEAVES,
    top_level=TOP_LEVEL,
    nests=("list", "large", "fixed", "struct", "map"),
    nulls=(0, 0, 0.25),
):
    rows, columns = random.randint(1, 60), {}
    for index in range(random.randint(1, 6)):
        kind = random_type(random, leaves, 3 if nests else 0, nests)
        kind = random.choice(top_level) if top_level and random.random() < 0.15 else kind
        style = random.choice(nulls), random.choice([None, None, 2])
        values = [random_value(random, kind, *style) for _ in range(rows + 3)]
        columns[f"c{index}"] = pa.array(values, kind).slice(3)
    return pa.table(columns)
