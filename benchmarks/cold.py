"""Shuffled reads from the default mode's cache when none of it is in memory. Linux only."""

import os
import statistics
import sys
import time

import psutil

import batchwire
import batchwire_service
from workloads import CACHE, WORKLOADS

ROUNDS, MAX_SECONDS = 3, 5


def drop_pages():
    """Works only while no process has touched them through a mapping."""
    for path in CACHE.glob("*.entry/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def epoch(loader):
    """Rows a second, and the seconds to the first batch."""
    rows, first, began = 0, None, time.perf_counter()
    for batch in loader:
        first = first or time.perf_counter() - began
        rows += len(next(iter(batch.values())))
        if time.perf_counter() - began > MAX_SECONDS:
            break
    return rows / (time.perf_counter() - began), first


def measure(workload):
    with batchwire_service.local(workload.parquet(), cache_dir=CACHE) as server:
        dataset, process = (
            batchwire.Dataset(server.address, transport="grpc"),
            psutil.Process(server.pid),
        )
        loader = batchwire.Loader(dataset, workload.batch_size, shuffle=True, device="cpu")
        drop_pages()
        before = process.io_counters().read_bytes
        rate, first = epoch(loader)
        read = process.io_counters().read_bytes - before
        return rate, epoch(loader)[0], 1000 * first, read / 2**20


def main():
    print("| Workload | Cold, rows/s | Warm, rows/s | First batch, ms | Read from disk, MiB |")
    print("|---" * 5 + "|")
    for name in sys.argv[1:] or [name for name in WORKLOADS if name != "jpeg"]:
        rounds = [measure(WORKLOADS[name]) for _ in range(ROUNDS)]
        cells = (f"{statistics.median(values):,.0f}" for values in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
