"""64 loaders in four processes, half of them stalled, against a server limited to 512 MiB."""

import http.client
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

import batchwire
import batchwire_service
from scaling import Peaks, anonymous_mib
from workloads import CACHE, WORKLOADS

PROCESSES, LOADERS, SECONDS, LIMIT_MIB = 4, 16, 10, 512


def trainers(address, start):
    """The rows that each active loader of this process got between `start` and its end."""
    dataset = batchwire.Dataset(address, transport="grpc")
    options = {"shuffle": True, "collate_fn": batchwire.Arrays(), "prefetch_bytes": 2**25}
    loaders = [batchwire.Loader(dataset, 32, seed=seed, **options) for seed in range(LOADERS)]
    stalled = [iter(loader) for loader in loaders[::2]]
    for batches in stalled:
        next(batches)

    def read(loader):
        rows = 0
        while True:
            for batch in loader:
                if time.time() > start + SECONDS:
                    return rows
                rows += len(batch["input_ids"]) * (time.time() > start)

    with ThreadPoolExecutor(LOADERS) as pool:
        return list(pool.map(read, loaders[1::2]))


def health_ms(url, until):
    connection, times = http.client.HTTPConnection(url.removeprefix("http://")), []
    while time.time() < until:
        began = time.perf_counter()
        connection.request("GET", "/health")
        connection.getresponse().read()
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.01)
    return times


def main():
    path, spawn = WORKLOADS["tokens"].parquet(), multiprocessing.get_context("spawn")
    with (
        batchwire_service.local(path, cache_dir=CACHE, memory_limit=f"{LIMIT_MIB}MiB") as server,
        ProcessPoolExecutor(PROCESSES, spawn) as pool,
        Peaks(server.pid) as peaks,
    ):
        idle, start = anonymous_mib(server.pid), time.time() + 7
        jobs = [pool.submit(trainers, server.address, start) for _ in range(PROCESSES)]
        time.sleep(start - time.time())
        times = health_ms(server.url, start + SECONDS)
        rows = [count for job in jobs for count in job.result()]
    print(f"Server's peak: {peaks.mib[server.pid]:.0f} MiB, against {LIMIT_MIB} + {idle:.0f} idle.")
    print(
        f"/health: {np.median(times):.0f} ms at the median, {np.percentile(times, 99):.0f} at p99."
    )
    print(
        f"{len(rows)} active loaders: {sum(rows) / SECONDS:,.0f} rows/s together, the fastest",
        end=" ",
    )
    print(f"{max(rows) / min(rows):.2f}x the slowest.")


if __name__ == "__main__":
    main()
