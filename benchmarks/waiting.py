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
        loader = batchwire.Loader(batchwire.Dataset(server.address), batch_size, shuffle=True)
        step = 2 * statistics.median(epoch(loader, 0)[0] for _ in range(3)) / len(loader)
        epochs = [epoch(loader, step) for _ in range(3)]
    shares = [statistics.median(sum(w[skip:]) / total for total, w in epochs) for skip in (0, 1)]
    return len(loader), step, *shares


def memory(path):
    with batchwire_service.local(path, cache_dir=CACHE) as server:
        loader = batchwire.Loader(batchwire.Dataset(server.address), 512, shuffle=True)
        step, peaks = 0.004, []
        for _ in range(50):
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
    print(
        "\n| Tokens, rows | Arenas | Epoch 1, MiB | Epochs 46 to 50 | Growth |\n" + "|---" * 5 + "|"
    )
    for rows, arenas in ((262_144, None), (32_768, None), (32_768, "1")):
        os.environ.update({"MALLOC_ARENA_MAX": arenas} if arenas else {})
        path = dataclasses.replace(WORKLOADS["tokens"], rows=rows).parquet()
        peaks = in_fresh_process(memory, path)
        first, last = peaks[0], statistics.median(peaks[-5:])
        print(
            f"| {rows:,} | {arenas or 'default'} | {first:.0f} | {last:.0f} "
            f"| {last / first - 1:+.1%} |"
        )


if __name__ == "__main__":
    main()
