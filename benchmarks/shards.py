"""One loader's rate from four shards, beside four replicas, and beside one server that sleeps."""

import contextlib
import statistics
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwire
import batchwire_service
from rates import heading, rate
from replicas import ROWS
from workloads import CACHE, DATA, WORKLOADS

COUNT, ROUNDS = 4, 7
TRANSPORTS = "grpc", "socket", "shared_memory"


def files(name, tables):
    folder = DATA / f"{name}-files"
    if not (folder / ".whole").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for index, table in enumerate(tables):
            pq.write_table(table, folder / f"{index}.parquet")
        (folder / ".whole").touch()
    return folder


@contextlib.contextmanager
def servers(folder, shards, **settings):
    """The addresses of a server for each of `shards`. None stands for a whole one."""
    settings |= {"cache_dir": CACHE, "socket_port": 0}
    with contextlib.ExitStack() as stack:
        starting = (batchwire_service.local(folder, shard=shard, **settings) for shard in shards)
        yield [stack.enter_context(server).address for server in starting]


def in_turns(measure, *contenders):
    """The median rate of each, and the quartiles of the last's ratio to the first."""
    rounds = [[measure(each) for each in contenders] for _ in range(ROUNDS + 1)][1:]
    ratios = statistics.quantiles(each[-1] / each[0] for each in rounds)
    return *map(statistics.median, zip(*rounds, strict=True)), ratios


def beside_replicas(workload, parts):
    def measure(dataset):
        with batchwire.Loader(dataset, workload.batch_size, shuffle=True, device="cpu") as loader:
            return rate(loader, time.time() + 0.2, 1)

    folder = files(workload.name, workload.tables())
    with servers(folder, [None] * COUNT + parts) as addresses:
        for transport in TRANSPORTS:
            groups = addresses[:COUNT], addresses[COUNT:]
            datasets = (batchwire.Dataset(group, transport=transport) for group in groups)
            whole, sharded, (low, ratio, high) = in_turns(measure, *datasets)
            cells = f"{whole:,.0f} | {sharded:,.0f} | {ratio:.0%} | {low:.0%} to {high:.0%}"
            print(f"| {workload.name} | {transport} | {cells} |", flush=True)


def beside_one_that_sleeps(parts):
    def measure(addresses):
        loader = batchwire.Loader(batchwire.Dataset(addresses, transport="grpc"), 64, shuffle=True)
        began = time.perf_counter()
        return sum(len(batch["id"]) for batch in loader) / (time.perf_counter() - began)

    folder = files("sleepy", (pa.table({"id": ids}) for ids in np.split(np.arange(ROWS), 8)))
    settings = {"transform": "replicas:sleepy", "transform_workers": 2}
    with servers(folder, [None, *parts], **settings) as addresses:
        one, four, (_, ratio, _) = in_turns(measure, addresses[:1], addresses[1:])
    print(f"\nSleeping: one server {one:,.0f} rows/s, four shards {four:,.0f}, {ratio:.2f}x.")


def main():
    parts = [f"{index}/{COUNT}" for index in range(COUNT)]
    names = sys.argv[1:] or ["tokens", "pixels", "small", "ragged", "sleeping"]
    heading("Workload", "Transport", "Replicas, rows/s", "Shards, rows/s", "Ratio", "Middle half")
    for name in names:
        if name == "sleeping":
            beside_one_that_sleeps(parts)
        else:
            beside_replicas(WORKLOADS[name], parts)


if __name__ == "__main__":
    main()
