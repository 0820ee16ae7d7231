"""How long a trainer waits at half of the loader's top rate, and its memory over 50 epochs."""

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
    """The epoch's seconds, and those spent outside the step: in `next`, or in freeing a batch."""
    stepping, began = 0, time.perf_counter()
    for _ in loader:
        if step_seconds:
            before = time.perf_counter()
            time.sleep(step_seconds)
            stepping += time.perf_counter() - before
    seconds = time.perf_counter() - began
    return seconds, seconds - stepping


def waiting(name, batch_size):
    with batchwire_service.local(WORKLOADS[name].parquet(), cache_dir=CACHE) as server:
        loader = batchwire.Loader(batchwire.Dataset(server.address), batch_size, shuffle=True)
        step = 2 * min(epoch(loader, 0)[0] for _ in range(4)) / len(loader)
        shares = [waited / seconds for seconds, waited in (epoch(loader, step) for _ in range(5))]
    return step, statistics.median(shares), loader.stats()["verdict"]


def memory():
    workload = dataclasses.replace(WORKLOADS["tokens"], rows=32_768)
    with batchwire_service.local(workload.parquet(), cache_dir=CACHE) as server:
        loader = batchwire.Loader(batchwire.Dataset(server.address), 512, shuffle=True)
        step, peaks = 0.004, []
        for _ in range(50):
            with Peaks(os.getpid()) as sampled:
                epoch(loader, step)
            peaks.append(sampled.mib[os.getpid()])
    return peaks


def main():
    print("| Workload | Batch | Step, ms | Waiting | Verdict |\n" + "|---" * 5 + "|")
    for name, batch_size in CASES.items():
        step, share, verdict = in_fresh_process(waiting, name, batch_size)
        print(
            f"| {name} | {batch_size} | {1000 * step:.1f} | {share:.1%} | {verdict} |", flush=True
        )
    peaks = in_fresh_process(memory)
    first, last = peaks[0], statistics.median(peaks[-5:])
    print(
        f"\nThe trainer's peak: {first:.1f} MiB in epoch 1, {last:.1f} MiB in epochs 46 to 50 "
        f"({last / first - 1:+.1%}), {max(peaks):.1f} MiB at most ({max(peaks) / first - 1:+.1%})."
    )


if __name__ == "__main__":
    main()
