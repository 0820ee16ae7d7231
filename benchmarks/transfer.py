"""Pinned against pageable, and overlapped against blocking copies, by batch size. Needs a GPU."""

import argparse
import dataclasses
import statistics
import time
from itertools import islice

import torch

import batchwire
import batchwire_service
from workloads import CACHE, WORKLOADS

MODES = {
    "pinned, overlapped": {"pin_memory": True, "non_blocking": True},
    "pinned, blocking": {"pin_memory": True, "non_blocking": False},
    "pageable, overlapped": {"pin_memory": False, "non_blocking": True},
    "pageable, blocking": {"pin_memory": False, "non_blocking": False},
}
MAX_STEPS = 500


def rows_per_second(loader, weights):
    """Each step does a fixed amount of work on the device and reads its result, as a loss is."""
    rows, began = 0, time.perf_counter()
    for batch in islice(loader, MAX_STEPS):
        ids = batch["input_ids"]
        (ids.float() @ weights).sum().item()
        rows += len(ids)
    return rows / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if device.startswith("cuda") and not torch.cuda.is_available():
        print("Skipped the transfer benchmark: torch finds no CUDA device.")
        return
    workload = dataclasses.replace(WORKLOADS["tokens"], rows=131_072)
    weights = torch.randn(1024, 4096, device=device)
    print(f"| Batch | KiB | {' | '.join(MODES)} |\n" + "|---" * 6 + "|")
    with batchwire_service.local(workload.parquet(), cache_dir=CACHE) as server:
        dataset = batchwire.Dataset(server.address)
        for size in (8, 32, 128, 1024, 8192):
            loaders = [
                batchwire.Loader(dataset, size, shuffle=True, device=device, **options)
                for options in MODES.values()
            ]
            rounds = [[rows_per_second(loader, weights) for loader in loaders] for _ in range(4)]
            rates = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
            cells = " | ".join(f"{rate:,.0f} ({rate / rates[-1]:.2f}x)" for rate in rates)
            print(f"| {size} | {4 * size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
