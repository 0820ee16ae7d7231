"""One loader's rate from one replica and from four, when a transform that sleeps is the limit."""

import contextlib
import statistics
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwire
import batchwire_service
from workloads import CACHE, DATA

ROWS = 32_768


def sleepy(batch, seeds):
    time.sleep(0.0002 * len(batch))
    return batch


def rate(addresses):
    loader = batchwire.Loader(batchwire.Dataset(addresses, transport="grpc"), 64, shuffle=True)
    began = time.perf_counter()
    return sum(len(batch["id"]) for batch in loader) / (time.perf_counter() - began)


def main():
    DATA.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": np.arange(ROWS)}), path := DATA / "sleepy.parquet")
    settings = {"cache_dir": CACHE, "transform": "replicas:sleepy", "transform_workers": 2}
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(batchwire_service.local(path, **settings)) for _ in range(4)]
        addresses = [server.address for server in servers]
        rounds = [(rate(addresses[:1]), rate(addresses)) for _ in range(3)]
    one, four = map(statistics.median, zip(*rounds, strict=True))
    print(f"One replica: {one:,.0f} rows/s. Four: {four:,.0f} rows/s, {four / one:.2f}x.")


if __name__ == "__main__":
    main()
