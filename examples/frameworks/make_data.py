"""Write the made-up data that the examples in this folder train on.

python examples/frameworks/make_data.py data
batchwire serve train=data/train.parquet test=data/test.parquet
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def save(folder):
    """`label` is the sign of the sum of `x`. `input_ids` counts up from a random token."""
    folder.mkdir(parents=True, exist_ok=True)
    random, paths = np.random.default_rng(0), {}
    for name, rows in {"train": 241, "test": 49}.items():
        x = random.normal(size=(rows, 8)).astype(np.float32)
        tokens = [random.integers(1, 50) + np.arange(random.integers(3, 12)) for _ in range(rows)]
        table = pa.table({"x": list(x), "label": (x.sum(1) > 0).astype(int), "input_ids": tokens})
        paths[name] = folder / f"{name}.parquet"
        pq.write_table(table, paths[name])
    return paths


if __name__ == "__main__":
    save(Path(sys.argv[1]))
