"""How long a server's main process holds the GIL for each JPEG. py-spy needs leave to trace.

The main process has a core to itself, as on a large machine. Where it shares one, it also counts
while it holds the GIL and waits for the core.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import batchwire
import batchwire_service
from photographs import SIDE
from workloads import CACHE, WORKLOADS

SECONDS, SAMPLES_A_SECOND = 20, 250


def pin(process, cores):
    for thread in process.threads():
        os.sched_setaffinity(thread.id, cores)


def epoch(loader):
    return sum(len(batch["label"]) for batch in loader)


def measure(transport, profile):
    """Microseconds for each image: the main process's GIL and CPU, and the workers' CPU."""
    workload, image = WORKLOADS["jpeg"], {"random_resized_crop": SIDE, "flip": True}
    first, *others = cores = os.sched_getaffinity(0)
    settings = {"cache_dir": CACHE, "socket_port": 0, "image": image}
    with batchwire_service.local(workload.parquet(), **settings) as server:
        dataset = batchwire.Dataset(server.address, augment=True, transport=transport)
        loader = batchwire.Loader(dataset, workload.batch_size, shuffle=True, device="cpu")
        epoch(loader)
        workers = (main := psutil.Process(server.pid)).children()
        pin(main, [first])
        for process in (psutil.Process(), *workers):
            pin(process, others)
        for worker in workers:
            worker.nice(10)

        def clocks():
            used = [sum(process.cpu_times()[:2]) for process in (main, *workers)]
            return time.perf_counter(), used[0], sum(used[1:])

        options = f"record --gil --nonblocking -f raw -d {SECONDS} -r {SAMPLES_A_SECOND}".split()
        command = [Path(sys.executable).with_name("py-spy"), *options, "-o", profile]
        before, rows = clocks(), 0
        with subprocess.Popen([*command, "-p", str(main.pid)], stdout=subprocess.DEVNULL) as spy:
            while spy.poll() is None:
                rows += epoch(loader)
        seconds, *cpu = (end - start for start, end in zip(before, clocks(), strict=True))
        pin(psutil.Process(), cores)
    samples = sum(int(line.rpartition(" ")[2]) for line in profile.read_text().splitlines())
    held = seconds * samples / (SECONDS * SAMPLES_A_SECOND)
    return [1e6 * each / rows for each in (held, *cpu)]


def main():
    print("| Transport | GIL, µs | Main process's CPU, µs | Workers' CPU, µs | Could feed |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for transport in ("grpc", "socket", "shared_memory"):
            gil, own, workers = measure(transport, Path(folder, transport))
            print(f"| {transport} | {gil:.0f} | {own:.0f} | {workers:,.0f} | {workers / gil:.0f} |")


if __name__ == "__main__":
    main()
