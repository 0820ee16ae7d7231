"""How one server's rate grows with its cores and its trainers. For a machine with many cores."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

import batchwire_service
from batchwire import Dataset, Loader
from decoding import augmented
from photographs import SIDE
from rates import heading, rate
from workloads import CACHE, WORKLOADS

TRANSPORTS = "grpc", "socket", "shared_memory"
ROUNDS, LEAD_SECONDS = 3, 0.5


def up_to(most):
    return [2**power for power in range(most.bit_length())]


def decode(rows):
    files, labels = zip(*rows, strict=True)
    return {"image": augmented(files), "label": torch.tensor(labels)}


def settled_rate(batches):
    found = rate(batches, time.time() + LEAD_SECONDS)
    time.sleep(LEAD_SECONDS)  # Prefetching goes on, and must not slow the next contender.
    return found


@contextlib.contextmanager
def on_cores(count):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def repeated(workload):
    """Many cores would be through the photographs in a third of a second."""
    path = workload.parquet().with_suffix(".repeated.parquet")
    if not path.exists():
        pq.write_table(pa.concat_tables([pq.read_table(workload.parquet())] * 8), path, 256)
    return path


def jpeg_row(cores):
    workload, image = WORKLOADS["jpeg"], {"random_resized_crop": SIDE, "flip": True}
    rows = list(zip(*pq.read_table(repeated(workload)).to_pydict().values(), strict=True))
    peer = DataLoader(
        rows,
        workload.batch_size,
        shuffle=True,
        num_workers=cores,
        collate_fn=decode,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    next(iter(peer))  # It forks before gRPC starts.
    settings = {"cache_dir": CACHE, "socket_port": 0, "image": image}
    with batchwire_service.local(repeated(workload), **settings) as server:
        datasets = [Dataset(server.address, augment=True, transport=each) for each in TRANSPORTS]
        loaders = [
            Loader(dataset, workload.batch_size, shuffle=True, device="cpu") for dataset in datasets
        ]
        rounds = [[settled_rate(each) for each in (peer, *loaders)] for _ in range(ROUNDS + 1)]
    theirs, *ours = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    cells = " | ".join(f"{each:,.0f} ({each / theirs:.2f}x)" for each in ours)
    print(f"| {cores} | {theirs:,.0f} | {cells} |", flush=True)


def jpeg():
    heading("Cores", "`DataLoader`, rows/s", "gRPC", "Socket", "Shared memory")
    for cores in up_to(len(os.sched_getaffinity(0)))[1:]:
        with on_cores(cores), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            fresh.submit(jpeg_row, cores).result()


def train(name, address, transport, seed, start):
    dataset = Dataset(address, transport=transport)
    loader = Loader(dataset, WORKLOADS[name].batch_size, shuffle=True, seed=seed, device="cpu")
    return rate(loader, start)


def trainers():
    counts = up_to(len(os.sched_getaffinity(0)) // 2)
    heading("Workload", "Transport", *(f"{count} at once, GB/s" for count in counts))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(counts[-1], spawn, __import__, ["torch"]) as pool:

        def together(count, *source):
            start = time.time() + LEAD_SECONDS
            jobs = [pool.submit(train, *source, seed, start) for seed in range(count)]
            return sum(job.result() for job in jobs)

        list(pool.map(time.sleep, [2] * 3 * counts[-1]))
        for name in ("tokens", "pixels"):
            workload = WORKLOADS[name]
            row_bytes = next(workload.tables()).nbytes / workload.group_rows
            with batchwire_service.local(workload.parquet(), cache_dir=CACHE, socket_port=0) as at:
                for transport in TRANSPORTS:
                    rounds = [
                        [together(count, name, at.address, transport) for count in counts]
                        for _ in range(ROUNDS)
                    ]
                    rates = map(statistics.median, zip(*rounds, strict=True))
                    cells = " | ".join(f"{each * row_bytes / 1e9:.1f}" for each in rates)
                    print(f"| {name} | {transport} | {cells} |", flush=True)


def main():
    parts = {"jpeg": jpeg, "trainers": trainers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
