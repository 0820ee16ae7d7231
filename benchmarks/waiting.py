"""How long a trainer waits at half of the loader's top rate, and its memory over many epochs."""

import dataclasses
import os
import statistics
import time

import batchwire
import batchwire_service
from scaling import Peaks, in_fresh_process
from workloads import CACHE, WORKLOADS

# A sleep stands for a step on a GPU, and cannot be much shorter than a millisecond.
CASES = {"tabular": 16_384, "tokens": 512, "pixels": 256}


def epoch(loader, step_seconds):
    """The epoch's seconds, and those of each call to `next`."""
    waits, batches, began = [], iter(loader), time.perf_counter()
    for _ in range(len(loader)):
        before = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - before)
        if step_seconds:
            time.sleep(step_seconds)
        del batch
    return time.perf_counter() - began, waits


def waiting(name, batch_size):
    with batchwire_service.local(WORKLOADS[name].parquet(), cache_dir=CACHE) as server:
        dataset = batchwire.Dataset(server.address, transport="grpc")
        with batchwire.Loader(dataset, batch_size, shuffle=True) as loader:
            step = 2 * statistics.median(epoch(loader, 0)[0] for _ in range(3)) / len(loader)
        with batchwire.Loader(dataset, batch_size, shuffle=True) as loader:
            epochs = [epoch(loader, step) for _ in range(10)]
    total = sum(seconds for seconds, _ in epochs)
    shares = [sum(sum(waits[skip:]) for _, waits in epochs) / total for skip in (0, 1)]
    return len(loader), step, *shares


def memory(path):
    with batchwire_service.local(path, cache_dir=CACHE) as server:
        loader = batchwire.Loader(
            batchwire.Dataset(server.address, transport="grpc"), 512, shuffle=True
        )
        step, peaks = 0.004, []
        for _ in range(200):
            with Peaks(os.getpid()) as sampled:
                epoch(loader, step)
            peaks.append(sampled.mib[os.getpid()])
    return peaks


def main():
    print("| Workload | Batch | Steps | Step, ms | Waiting | After the first batch |")
    print("|---" * 6 + "|")
    for name, batch_size in CASES.items():
        steps, step, share, later = in_fresh_process(waiting, name, batch_size)
        print(
            f"| {name} | {batch_size} | {steps} | {1000 * step:.1f} | {share:.1%} | {later:.1%} |"
        )
    print("\n| Peak MiB | Epoch 1 | 10 | 50 | 100 | 200 | Growth after 10 |\n" + "|---" * 7 + "|")
    path = dataclasses.replace(WORKLOADS["tokens"], rows=32_768).parquet()
    for label, variables in (("Default", {}), ("MALLOC_ARENA_MAX=1", {"MALLOC_ARENA_MAX": "1"})):
        os.environ.update(variables)
        peaks = in_fresh_process(memory, path)
        later = [statistics.median(peaks[n - 5 : n]) for n in (10, 50, 100, 200)]
        figures = " | ".join(f"{peak:.0f}" for peak in [peaks[0], *later])
        print(f"| {label} | {figures} | {later[-1] / later[0] - 1:+.1%} |")


if __name__ == "__main__":
    main()
