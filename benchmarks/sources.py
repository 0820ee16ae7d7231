"""One Python `Dataset` as a `source`, beside a `DataLoader` with a worker for each core."""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import pyarrow.parquet as pq
from torch.utils.data import DataLoader

import batchwire_service
import user_datasets
from batchwire import Dataset, Loader
from rates import heading
from workloads import DATA, WORKLOADS

TRANSPORTS = "shared_memory", "socket", "grpc"
ROUNDS, SECONDS, SETTLE_SECONDS = 5, 2, 0.5


def photographs():
    """The files of the jpeg workload, in a folder."""
    folder, partial = DATA / "photographs", DATA / "photographs.partial"
    if not folder.exists():
        partial.mkdir(parents=True, exist_ok=True)
        for index, file in enumerate(pq.read_table(WORKLOADS["jpeg"].parquet())["image"]):
            (partial / f"{index}.jpg").write_bytes(file.as_py())
        partial.rename(folder)
    return folder


def cases():
    """Each is a class, its arguments and the batch size."""
    path = str(photographs())
    return {
        "jpeg": ("Photographs", [path], 64),
        "jpeg, as float32": ("Photographs", [path, True], 64),
        "64 floats": ("Floats", [], 32),
        "64 floats, batches of 1,024": ("Floats", [], 1024),
        "64 floats with random noise": ("Floats", [0.1], 32),
    }


def rate(loader):
    """Over whole epochs, so that what either makes ahead is paid for."""
    rows, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        rows += sum(len(labels) for _, labels in loader)
    time.sleep(SETTLE_SECONDS)
    return rows / seconds


def measure(label, name, arguments, batch_size):
    workers = {"num_workers": len(os.sched_getaffinity(0)), "multiprocessing_context": "fork"}
    dataset = getattr(user_datasets, name)(*arguments)
    peer = DataLoader(dataset, batch_size, shuffle=True, persistent_workers=True, **workers)
    rate(peer)  # It forks before gRPC starts.
    alone = rate(DataLoader(dataset, batch_size, shuffle=True))
    settings = {"source_args": arguments, "socket_port": 0}
    with batchwire_service.local(f"python:user_datasets:{name}", **settings) as server:
        datasets = (Dataset(server.address, transport=each) for each in TRANSPORTS)
        loaders = [Loader(each, batch_size, shuffle=True, device="cpu") for each in datasets]
        rate(loaders[0])
        rounds = [[rate(each) for each in (peer, *loaders)] for _ in range(ROUNDS)]
    theirs, *ours = zip(*rounds, strict=True)
    cells = [f"{alone:,.0f}", f"{statistics.median(theirs):,.0f}"]
    for rates in ours:
        low, *_, high = ratios = sorted(a / b for a, b in zip(rates, theirs, strict=True))
        cells.append(f"{statistics.median(ratios):.2f}x ({low:.2f} to {high:.2f})")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run the cases that hold any")
    words = parser.parse_args().words
    heading(
        "Dataset", "No workers, rows/s", "With workers, rows/s", "Shared memory", "Socket", "gRPC"
    )
    for label, case in cases().items():
        if any(word in label for word in words):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                fresh.submit(measure, label, *case).result()


if __name__ == "__main__":
    main()
