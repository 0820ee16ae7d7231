"""Prints what the client makes of awkward values: `conversions.py ADDRESS`.

NumPy 2 promotes and compares types by other rules than NumPy 1, and pyarrow keeps gaining types.
Every line must be the same on every version. The server has the dataset `types`.
"""

import itertools
import sys

import numpy as np
import pyarrow as pa

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture, memory_stats

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
STORED = ["bool", *INTEGERS, "float16", "float32", "float64"]
WHOLE = [0, 1, -1, -100, 127, 255, 257, 2049, 65535, 2**24 + 1, 2**53 + 1, -(2**63), 2**64 - 1]
NUMBERS = [*WHOLE, 0.1, -0.0, 7e4, 1e39, float("inf"), float("nan")]


def described(value):
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes().hex()
    return value


def show(label, make, *arguments, **options):
    try:
        print(label, options, described(make(*arguments, **options)))
    except BatchwireError as error:
        print(label, options, error)


def convert(columns, **options):
    return Arrays(**options)(pa.record_batch(columns))


def values_of(name):
    if name == "bool":
        return [True]
    if name in INTEGERS:
        return [n for n in WHOLE if np.iinfo(name).min <= n <= np.iinfo(name).max]
    return [n for n in NUMBERS if not float(np.finfo(name).max) < abs(n) < float("inf")]


def casts():
    for stored, wanted in itertools.product(STORED, [*STORED, "bfloat16"]):
        for value in values_of(stored):
            column = {"x": np.array([value], stored)}
            show(f"cast {stored} {value}", convert, column, dtypes={"x": wanted})
    for wanted, fill in itertools.product([*STORED, "bfloat16"], NUMBERS):
        show("fill", convert, {"x": [[1, None], [1]]}, dtypes={"x": wanted}, fill={"x": fill})
    for first, second in itertools.combinations(STORED, 2):
        columns = {name: np.array(values_of(name)[-1:], name) for name in (first, second)}
        show("stack", convert, columns, stack={"x": [first, second]})


def padding():
    for name, length in itertools.product(["uint8", "uint16", "int64"], [3, 127, 200]):
        tokens = [np.arange(size).astype(name) for size in (length, 0, 2)]
        for options in ({"flatten": True}, {"pad_side": "left", "pad_to_multiple": 8}):
            show(name, convert, {"input_ids": tokens, "position_ids": tokens}, **options)


def with_seeds(batch, seeds):
    return Arrays()(batch) | {"seeds": seeds}


def served(address):
    dataset = Dataset(address, "types", row_ids=True)
    print(repr(dataset).partition("\n")[2])
    mixture = Mixture([(dataset, weight) for weight in (1e-3, 2, 7.5)], rows_per_epoch=2**40)
    for data, step in (dataset, 0), (mixture, 0), (mixture, 2**33):
        for collate_fn in (Arrays(), with_seeds):
            loader = Loader(data, 9, shuffle=True, seed=2**63 - 1, collate_fn=collate_fn)
            print("served", described(loader.batch_at(step, epoch=3)))


if __name__ == "__main__":
    print([key for key, figure in memory_stats().items() if figure])
    casts()
    padding()
    served(sys.argv[1])
