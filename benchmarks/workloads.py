"""The benchmarks' datasets. Each is generated from a fixed seed and saved once as Parquet."""

import functools
import io
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA = Path(os.environ.get("BENCH_DATA") or Path(tempfile.gettempdir(), "batchwire-bench"))
CACHE = DATA / "cache"
WIDTH, HEIGHT, SIDE = 500, 375, 224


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


@functools.cache
def _originals():
    """scikit-learn's china.jpg by danielbuechele and flower.jpg by vultilion, under CC BY 2.0."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photograph(generator):
    """A 500x375 JPEG with the size and entropy of those in ImageNet, different at each call."""
    from PIL import Image

    original = _originals()[generator.integers(2)]
    height = generator.uniform(0.8, 1.0) * original.height
    width = height * WIDTH / HEIGHT
    left = generator.uniform(0, original.width - width)
    top = generator.uniform(0, original.height - height)
    box = (left, top, left + width, top + height)
    pixels = np.asarray(original.resize((WIDTH, HEIGHT), Image.Resampling.LANCZOS, box))
    # The originals have been compressed once already, which took their sensor noise away.
    grain = generator.normal(0, generator.uniform(4, 6), (HEIGHT, WIDTH, 1))
    file = io.BytesIO()
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def jpeg(random, rows):
    """Each contender decodes, crops at random to 224x224 and flips. No two labels are equal."""
    images = [photograph(random) for _ in range(rows)]
    return {"image": images, "label": random.integers(2**62, size=rows)}


def sparse(random, rows):
    values = random.random((rows, 256), np.float32)
    return {"x": dense(values * (values > 0.95))}


def ids(random, rows):
    return {"id": random.integers(2**62, size=rows)}


def sleepy(batch, seeds):
    """A transform that takes time and no CPU."""
    time.sleep(0.0002 * len(batch))
    return batch


@dataclass(frozen=True)
class Workload:
    make: Callable
    rows: int
    batch_size: int
    group_rows: int

    @property
    def name(self):
        return self.make.__name__

    @property
    def augment(self):
        return self.make is jpeg

    @property
    def settings(self):
        """The dataset settings that it is served with."""
        return {"image": {"random_resized_crop": SIDE, "flip": True}} if self.augment else {}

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

    def files(self, count=None):
        """A folder with the rows in `count` equal files. By default each row group is one."""
        count = count or self.rows // self.group_rows
        folder = DATA / f"{self.name}-{self.rows}-in-{count}"
        if not folder.exists():
            table, partial = pq.read_table(self.parquet()), folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            for index in range(count):
                start, stop = (self.rows * end // count for end in (index, index + 1))
                path, dictionary = partial / f"{index}.parquet", self.make is pixels
                pq.write_table(table[start:stop], path, self.group_rows, use_dictionary=dictionary)
            partial.rename(folder)
        return folder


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
