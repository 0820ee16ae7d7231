"""What `pack.whole` leaves empty, what it costs to serve, and how its time grows."""

import statistics
import time
import tracemalloc

import numpy as np
import pyarrow as pa

import batchwire_service
from batchwire import Dataset, Loader
from batchwire_proto import nesting
from batchwire_service.core.budget import Budget
from batchwire_service.tables.packed.best_fit import BestFit
from features import compare
from rates import heading
from workloads import CACHE, WORKLOADS, ragged

LENGTH, BATCH_SIZE = 2048, 16
# All that a packed dataset has without labels.
UNLABELLED = ["input_ids", "position_ids"]


def serving():
    path, pack = WORKLOADS["ragged"].parquet(), {"length": LENGTH, "end_token": 0}
    options = {"cache_dir": CACHE, "socket_port": 0}
    with (
        batchwire_service.local(path, pack=pack, **options) as joined,
        batchwire_service.local(path, pack=pack | {"whole": True}, **options) as whole,
    ):
        rows = Loader(Dataset(whole.address), 1024, collate_fn=lambda batch: batch)
        tokens = WORKLOADS["ragged"].table()["input_ids"].combine_chunks()
        slots = LENGTH * pa.Table.from_batches(rows).num_rows
        print(f"Padding: {1 - (len(tokens.values) + len(tokens)) / slots:.4%}")
        heading("Whole documents", "Rows a second", "Split", "Kept")
        for transport in ("grpc", "socket", "shared_memory"):
            for label, columns in (("the same columns", UNLABELLED), ("with labels", None)):
                ours = Dataset(whole.address, columns=columns, transport=transport)
                theirs = Dataset(joined.address, transport=transport)
                loaders = (Loader(each, BATCH_SIZE, shuffle=True) for each in (ours, theirs))
                compare(f"{transport}, {label}", *loaders, repeats=15)


def growth():
    """The lengths of the ragged workload's documents, drawn again and again."""
    random = np.random.default_rng(0)
    sample = nesting.unnest(ragged(random, 100_000)["input_ids"])[0].astype(np.int16) + 1
    heading("Documents", "Seconds", "Against a tenth as many", "Peak MiB")
    before = None
    for count in (10**6, 10**7, 10**8):
        offsets = nesting.offsets_of(random.choice(sample, count))

        def seconds(offsets=offsets):
            began = time.perf_counter()
            BestFit(offsets, None, LENGTH, Budget(2**40), lambda: None)
            return time.perf_counter() - began

        took = statistics.median(seconds() for _ in range(5))
        tracemalloc.start()
        seconds()
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        ratio = f"{took / before:.1f}x" if before else ""
        print(f"| {count:,} | {took:.2f} | {ratio} | {peak:.0f} |", flush=True)
        before = took


if __name__ == "__main__":
    serving()
    growth()
