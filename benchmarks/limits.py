"""What many datasets, and a mixture of many sources, leave behind and take. Linux only."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import batchwire
import batchwire_service
from scaling import Peaks, in_fresh_process
from workloads import CACHE, WORKLOADS

MIB = 2**20
DATASETS, SOURCES, RANKS, PREFETCH_BYTES = 1000, 500, 8, 64 * MIB


def counts(*pids):
    gc.collect()
    processes = map(psutil.Process, pids)
    return [count for process in processes for count in (process.num_fds(), process.num_threads())]


def churn(address, server_pid):
    """Each dataset is left in the middle of an epoch, so that its call is cancelled."""
    for made in range(1, DATASETS + 1):
        next(
            iter(
                batchwire.Loader(
                    batchwire.Dataset(address, transport="grpc"), 32, collate_fn=batchwire.Arrays()
                )
            )
        )
        if made in (10, DATASETS // 2, DATASETS):
            figures = " | ".join(map(str, counts(os.getpid(), server_pid)))
            print(f"| {made:,} | {figures} |", flush=True)


def mix(address, rank):
    """The growth in MiB from before the datasets are made, the most descriptors, and the rate."""
    me, descriptors = psutil.Process(), 0
    with Peaks(me.pid) as idle:
        time.sleep(0.2)
    with Peaks(me.pid) as busy:
        parts = [(index / SOURCES, (index + 1) / SOURCES) for index in range(SOURCES)]
        sources = [batchwire.Dataset(address, split=part, transport="grpc") for part in parts]
        weighted = [(source, 1 / place) for place, source in enumerate(sources, 1)]
        mixture = batchwire.Mixture(weighted, rows_per_epoch=RANKS * 2**15)
        options = {"prefetch_bytes": PREFETCH_BYTES, "collate_fn": batchwire.Arrays()}
        loader = batchwire.Loader(mixture, 32, shuffle=True, rank=rank, world_size=RANKS, **options)
        began = time.perf_counter()
        for _ in loader:
            descriptors = max(descriptors, me.num_fds())
        rate = len(mixture) / RANKS / (time.perf_counter() - began)
    return busy.mib[me.pid] - idle.mib[me.pid], descriptors, rate


def main():
    with batchwire_service.local(WORKLOADS["tokens"].parquet(), cache_dir=CACHE) as server:
        print("| Datasets | Trainer's descriptors | Threads | Server's descriptors | Threads |")
        print("|---" * 5 + "|", flush=True)
        in_fresh_process(churn, server.address, server.pid)
        served = 0
        with ThreadPoolExecutor(RANKS) as pool:
            ranks = [pool.submit(in_fresh_process, mix, server.address, r) for r in range(RANKS)]
            while not all(rank.done() for rank in ranks):
                served = max(served, psutil.Process(server.pid).num_fds())
                time.sleep(0.1)
    growth, descriptors, rates = zip(*(rank.result() for rank in ranks), strict=True)
    print(
        f"\n{SOURCES} sources, {RANKS} ranks: each grew by at most {max(growth):.0f} MiB with "
        f"prefetch_bytes={PREFETCH_BYTES // MIB} MiB, and had at most {max(descriptors)} "
        f"descriptors. The server had {served}. Together they read {sum(rates):,.0f} rows/s."
    )


if __name__ == "__main__":
    main()
