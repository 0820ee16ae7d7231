"""Anonymous memory and the time to resume, at 1 and 10 million rows of the small workload."""

import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import batchwire
import batchwire_service
from workloads import WORKLOADS


def anonymous_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


class Peaks:
    """The highest anonymous memory of some processes, sampled every 20 ms inside a with block."""

    def __init__(self, *pids):
        self.mib = dict.fromkeys(pids, 0)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _sample(self):
        while not self._done.wait(0.02):
            self.mib = {pid: max(peak, anonymous_mib(pid)) for pid, peak in self.mib.items()}


def resume_ms(dataset, batch_size):
    loader = batchwire.Loader(dataset, batch_size, shuffle=True, device="cpu")
    state = loader.state_dict() | {"epoch": 3, "position": len(dataset) * 9 // 10}
    began = time.perf_counter()
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return 1000 * (time.perf_counter() - began)


def measure(rows):
    workload = dataclasses.replace(WORKLOADS["small"], rows=rows)
    with (
        tempfile.TemporaryDirectory() as cache,
        batchwire_service.local(workload.parquet(), cache_dir=cache) as server,
    ):
        dataset = batchwire.Dataset(server.address, transport="grpc")
        loader = batchwire.Loader(dataset, workload.batch_size, shuffle=True, device="cpu")
        with Peaks(server.pid, os.getpid()) as peaks:
            for _ in loader:
                pass
        resume = statistics.median(resume_ms(dataset, workload.batch_size) for _ in range(9))
    return [*peaks.mib.values(), resume]


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    sizes = 1_000_000, 10_000_000
    for rows in sizes:
        dataclasses.replace(WORKLOADS["small"], rows=rows).parquet()
    results = [in_fresh_process(measure, rows) for rows in sizes]
    print("| | 1 M rows | 10 M rows | Growth |\n|---|---|---|---|")
    labels = "Server's peak, MiB", "Trainer's peak, MiB", "First batch of a resume, ms"
    for label, one, ten in zip(labels, *results, strict=True):
        print(f"| {label} | {one:.1f} | {ten:.1f} | {ten / one - 1:+.1%} |")


if __name__ == "__main__":
    main()
