"""The benchmark's datasets. Each is generated from a fixed seed and saved once as Parquet."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA = Path(os.environ.get("BENCH_DATA") or Path(tempfile.gettempdir(), "batchwire-bench"))
CACHE = DATA / "cache"


def dense(values):
    return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])


def small(random, rows):
    x = random.standard_normal((rows, 64), np.float32)
    return {"x": dense(x), "label": random.integers(10, size=rows)}


def tabular(random, rows):
    floats = {f"f{i}": random.standard_normal(rows, np.float32) for i in range(13)}
    return floats | {
        f"c{i}": random.integers(100_000, size=rows, dtype=np.int32) for i in range(27)
    }


def tokens(random, rows):
    return {"input_ids": dense(random.integers(50_000, size=(rows, 1024), dtype=np.int32))}


def ragged(random, rows):
    lengths = np.clip(random.lognormal(np.log(150), 0.7, rows), 1, 1024).astype(np.int32)
    values = random.integers(1, 50_000, size=lengths.sum(), dtype=np.int32)
    return {"input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), values)}


def pixels(random, rows):
    images = random.integers(256, size=(rows, 3, 224, 224), dtype=np.uint8)
    return {
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "label": random.integers(1000, size=rows),
    }


def jpeg(random, rows):
    """Each contender decodes, crops at random to 224x224 and flips. No two labels are equal."""
    from photographs import photograph

    images = [photograph(random) for _ in range(rows)]
    return {"image": images, "label": random.integers(2**62, size=rows)}


@dataclass(frozen=True)
class Workload:
    make: Callable
    rows: int
    batch_size: int
    group_rows: int

    @property
    def name(self):
        return self.make.__name__

    def tables(self):
        random = np.random.default_rng(0)
        for start in range(0, self.rows, self.group_rows):
            yield pa.table(self.make(random, min(self.group_rows, self.rows - start)))

    def table(self):
        return pa.concat_tables(self.tables())

    def parquet(self):
        path = DATA / f"{self.name}-{self.rows}.parquet"
        if not path.exists():
            DATA.mkdir(parents=True, exist_ok=True)
            partial, schema = path.with_suffix(".partial"), next(self.tables()).schema
            with pq.ParquetWriter(partial, schema, use_dictionary=self.make is pixels) as writer:
                for table in self.tables():
                    writer.write_table(table)
            partial.rename(path)
        return path


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(small, 1_000_000, 32, 100_000),
        Workload(tabular, 2_000_000, 4096, 200_000),
        Workload(tokens, 262_144, 32, 8192),
        Workload(ragged, 262_144, 64, 32_768),
        Workload(pixels, 6144, 256, 128),
        Workload(jpeg, 3072, 64, 256),
    )
}
