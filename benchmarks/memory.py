"""The memory of trainers and servers: over epochs, and with many rows, loaders and shards."""

import dataclasses
import gc
import http.client
import itertools
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from batchwire import Arrays, Dataset, Loader, Mixture
from conditions import sleeping_epoch
from harness import (
    MIB,
    SPAWN,
    TRANSPORTS,
    anonymous_mib,
    epoch_rate,
    heading,
    in_fresh_process,
    peaks,
    row,
    serve_workload,
    shuffled,
    whole,
    window_rate,
)
from workloads import WORKLOADS

TOKENS = WORKLOADS["tokens"]
DATASETS, SOURCES, RANKS, PREFETCH_MIB = 1000, 500, 8, 64
PROCESSES, LOADERS, LOAD_SECONDS, LIMIT_MIB = 4, 16, 10, 512
SHARD_BATCH, LARGE_ROWS, SMALL_ROWS = 8, 1600, 8000
# Grouping brings the large rows of all shards at once, where the mean promised small ones.
SHARD_ROWS = {"even": {}, "skewed": {"group_by_length": "x", "group_rows": 2**20}}


def peak_of_each_epoch(address):
    loader, found = shuffled(Dataset(address, transport="grpc"), 512), []
    for _ in range(200):
        with peaks(anonymous_mib) as most:
            sleeping_epoch(loader, 0.004)
        found += most
    return found


def epochs():
    """A trainer's peak memory over 200 epochs."""
    heading("Peak MiB", "Epoch 1", "10", "50", "100", "200")
    for label, variables in (("Default", {}), ("MALLOC_ARENA_MAX=1", {"MALLOC_ARENA_MAX": "1"})):
        os.environ.update(variables)
        with serve_workload(dataclasses.replace(TOKENS, rows=32_768)) as server:
            found = in_fresh_process(peak_of_each_epoch, server.address)
        row(label, *(whole(found[:end][-5:]) for end in (1, 10, 50, 100, 200)))


def resume_ms(loader, position):
    state = loader.state_dict() | {"epoch": 3, "position": position}
    began = time.perf_counter()
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return 1000 * (time.perf_counter() - began)


def scaling_row(workload):
    with tempfile.TemporaryDirectory() as cache, serve_workload(workload, cache_dir=cache) as at:
        loader = partial(shuffled, Dataset(at.address, transport="grpc"), workload.batch_size)
        with peaks(partial(anonymous_mib, at.pid), anonymous_mib) as most:
            epoch_rate(loader())
        resume = np.median([resume_ms(loader(), workload.rows * 9 // 10) for _ in range(9)])
    row(whole(workload.rows), *map(whole, most), f"{resume:.1f}")


def scaling(rows=(1_000_000, 10_000_000)):
    """Anonymous memory and the time to resume, as the small workload grows."""
    heading("Rows", "Server's peak, MiB", "Trainer's peak, MiB", "Resume at 90%, ms")
    for count in rows:
        (workload := dataclasses.replace(WORKLOADS["small"], rows=count)).parquet()
        in_fresh_process(scaling_row, workload)


def churn(server):
    """Makes datasets, and leaves each in the middle of an epoch, so that its call is cancelled."""
    heading("Datasets", "Trainer's descriptors", "Threads", "Server's descriptors", "Threads")
    for made in range(1, DATASETS + 1):
        next(iter(Loader(Dataset(server.address, transport="grpc"), 32, collate_fn=Arrays())))
        if made in (10, DATASETS // 2, DATASETS):
            gc.collect()
            both = psutil.Process(), psutil.Process(server.pid)
            row(made, *(count for each in both for count in (each.num_fds(), each.num_threads())))


def mix(address, rank):
    """A rank's growth in MiB from before its datasets are made, its descriptors, and its rate."""
    idle = anonymous_mib()
    with peaks(anonymous_mib, psutil.Process().num_fds) as most:
        parts = [(index / SOURCES, (index + 1) / SOURCES) for index in range(SOURCES)]
        sources = [Dataset(address, split=part, transport="grpc") for part in parts]
        weighted = [(source, 1 / place) for place, source in enumerate(sources, 1)]
        mixture = Mixture(weighted, rows_per_epoch=RANKS * 2**15)
        options = {"prefetch_bytes": PREFETCH_MIB * MIB, "collate_fn": Arrays()}
        rate = epoch_rate(Loader(mixture, 32, shuffle=True, rank=rank, world_size=RANKS, **options))
    return most[0] - idle, most[1], rate


def limits():
    """What 1,000 datasets leave behind, and what eight ranks hold of 500 sources."""
    with serve_workload(TOKENS) as server:
        in_fresh_process(churn, server)
        with peaks(psutil.Process(server.pid).num_fds) as served, ThreadPoolExecutor(RANKS) as pool:
            ranks = pool.map(partial(in_fresh_process, mix, server.address), range(RANKS))
            growth, descriptors, rates = zip(*ranks, strict=True)
    heading("A rank's growth, MiB", "Its descriptors", "The server's", "Rows/s of all ranks")
    row(whole(max(growth)), max(descriptors), *served, whole(sum(rates)))


def half_stalled(address, start):
    """Stalls half of this process's loaders, and gives the rate of each of the others."""
    dataset = Dataset(address, transport="grpc")
    options = {"shuffle": True, "collate_fn": Arrays(), "prefetch_bytes": 32 * MIB}
    loaders = [Loader(dataset, 32, seed=seed, **options) for seed in range(LOADERS)]
    stalled = [iter(loader) for loader in loaders[::2]]
    for batches in stalled:
        next(batches)
    read = partial(window_rate, start=start, seconds=LOAD_SECONDS)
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


def load():
    """64 loaders, half of them stalled, against a server limited to 512 MiB."""
    with (
        serve_workload(TOKENS, memory_limit=f"{LIMIT_MIB}MiB") as server,
        ProcessPoolExecutor(PROCESSES, SPAWN) as pool,
        peaks(partial(anonymous_mib, server.pid)) as most,
    ):
        idle, start = anonymous_mib(server.pid), time.time() + 7
        jobs = [pool.submit(half_stalled, server.address, start) for _ in range(PROCESSES)]
        time.sleep(start - time.time())
        times = health_ms(server.url, start + LOAD_SECONDS)
        rates = [rate for job in jobs for rate in job.result()]
    heading("Server idle, MiB", "Peak", "/health, ms", "At p99", "Rows/s", "Fastest, of slowest")
    figures = idle, *most, *np.percentile(times, [50, 99]), sum(rates)
    row(*map(whole, figures), f"{max(rates) / min(rates):.2f}x")


def held_from_shards(addresses, name, transport, budget, pause):
    """The peak MiB of a loader's buffers over an epoch, and the growth of its process."""
    from support.held_memory import peak_of_epoch

    dataset = Dataset(addresses, name, transport=transport)
    # pyarrow imports pandas when it first makes an array, which is no buffer of the loader's.
    pa.array([0])
    idle, options = anonymous_mib(), {"shuffle": True, **SHARD_ROWS[name]}
    with peaks(anonymous_mib) as most:
        seen, peak = peak_of_epoch(dataset, SHARD_BATCH, budget * MIB, pause, **options)
    if not np.array_equal(np.sort(seen), np.arange(len(dataset))):
        raise RuntimeError("The epoch did not give every row once.")
    return (peak + pa.default_memory_pool().max_memory()) / MIB, most[0] - idle


def shard_memory(
    rows=tuple(SHARD_ROWS), transports=TRANSPORTS, shards=32, budgets=(32, 256), pauses=(2.0,)
):
    """What a trainer holds while it reads from 32 shards, against `prefetch_bytes`.

    `budgets` are in MiB. The trainer pauses once, for so many seconds, and the buffers fill.

    "Buffers" is the peak that tracemalloc sees, plus Arrow's and the rings of shared memory. It may
    pass `prefetch_bytes` by one batch. "Process" is the growth of all anonymous memory over an idle
    trainer, so it also has gRPC's own buffers, the threads and what the allocators keep.
    """
    from support.held_memory import LARGE, save_skewed
    from support.shards import addresses, configure, serve_shards

    small, over = {"even": 0, "skewed": SMALL_ROWS // shards}, False
    heading("Rows", "Transport", "Budget, MiB", "Pause, s", "Buffers, MiB", "Process, MiB")
    with tempfile.TemporaryDirectory() as temporary:
        folder, large = Path(temporary), LARGE_ROWS // shards
        saved = {name: save_skewed(folder / name, shards, large, small[name]) for name in rows}
        configure(folder, saved)
        with serve_shards(folder, shards, "--socket-port", 0) as servers:
            for case in itertools.product(rows, transports, budgets, pauses):
                peak, growth = in_fresh_process(held_from_shards, addresses(servers), *case)
                over |= peak > case[2] + SHARD_BATCH * LARGE / MIB
                row(*case, f"{peak:.1f}", f"{growth:.1f}")
    if over:
        sys.exit("Some buffers passed the budget.")
