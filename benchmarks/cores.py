"""How far one server scales: its main process's GIL, and its rate with more cores and trainers."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from harness import (
    TRANSPORTS,
    cpu_seconds,
    heading,
    in_fresh_process,
    in_turns,
    loader_for,
    row,
    rows_in,
    serve,
    serve_workload,
    trainer_processes,
    whole,
    window_rate,
)
from tensors import augmented
from workloads import WORKLOADS

JPEG = WORKLOADS["jpeg"]
SAMPLES_A_SECOND, LEAD_SECONDS = 250, 0.5


def pin(process, cores):
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def gil_microseconds(transport, seconds, profile):
    """For each image: the main process's time with the GIL, its CPU, and the workers' CPU."""
    first, *others = cores = os.sched_getaffinity(0)
    with serve_workload(JPEG) as server:
        loader = loader_for(JPEG, server.address, transport)
        sum(map(rows_in, loader))
        workers = (main := psutil.Process(server.pid)).children()
        pin(main, [first])
        for process in (psutil.Process(), *workers):
            pin(process, others)
        for worker in workers:
            worker.nice(10)

        def clocks():
            used = [cpu_seconds(process.pid) for process in (main, *workers)]
            return np.array([time.perf_counter(), used[0], sum(used[1:])])

        options = f"record --gil --nonblocking -f raw -d {seconds} -r {SAMPLES_A_SECOND}".split()
        command = [Path(sys.executable).with_name("py-spy"), *options, "-o", profile]
        before, rows = clocks(), 0
        with subprocess.Popen([*command, "-p", str(main.pid)], stdout=subprocess.DEVNULL) as spy:
            while spy.poll() is None:
                rows += sum(map(rows_in, loader))
        spent, *cpu = clocks() - before
        pin(psutil.Process(), cores)
    samples = sum(int(line.rpartition(" ")[2]) for line in profile.read_text().splitlines())
    held = spent * samples / (seconds * SAMPLES_A_SECOND)
    return [1e6 * each / rows for each in (held, *cpu)]


def gil(transports=TRANSPORTS, seconds=20):
    """How long a server's main process holds the GIL for each JPEG.

    py-spy needs leave to trace. The main process has a core to itself, as on a large machine. If it
    shared one, the time in which it holds the GIL and waits for the core would count too.
    """
    heading("Transport", "GIL, µs", "Main process's CPU, µs", "Workers' CPU, µs", "Could feed")
    with tempfile.TemporaryDirectory() as folder:
        for transport in transports:
            held, own, workers = gil_microseconds(transport, seconds, Path(folder, transport))
            row(transport, *map(whole, (held, own, workers, workers / held)))


def per_core(transport="socket", seconds=5.0):
    """What one core of a server delivers in a second, and what each costs the trainer."""
    decoded = {"image": JPEG.settings["image"] | {"cache": "decoded"}}
    cases = {
        "JPEG images": (JPEG, {}, 1),
        "Images from cached pixels": (JPEG, decoded, 1),
        "Tokens, in rows of 1,024": (WORKLOADS["tokens"], {}, 1024),
    }
    heading("Data", "For each second of a server's core", "Trainer's CPU for each, ns")
    for name, (workload, settings, items) in cases.items():
        with serve_workload(workload, **settings) as server:
            loader, main = (
                loader_for(workload, server.address, transport),
                psutil.Process(server.pid),
            )
            sum(map(rows_in, loader))
            pids = [os.getpid(), main.pid, *(child.pid for child in main.children())]
            before, rows, began = np.array([*map(cpu_seconds, pids)]), 0, time.perf_counter()
            while time.perf_counter() - began < seconds:
                rows += sum(map(rows_in, loader))
            trainer, *own = (np.array([*map(cpu_seconds, pids)]) - before) / (rows * items)
        row(name, whole(1 / sum(own)), f"{1e9 * trainer:,.1f}")


def powers_of_two(most):
    return [2**power for power in range(most.bit_length())]


def decode(rows):
    files, labels = zip(*rows, strict=True)
    return {"image": augmented(files), "label": torch.tensor(labels)}


def settled_rate(loader):
    found = window_rate(loader, time.time() + LEAD_SECONDS)
    time.sleep(LEAD_SECONDS)  # Prefetching goes on, and must not slow the next contender.
    return found


def jpeg_row(path, cores, transports, rounds):
    pin(psutil.Process(), cores)
    rows = list(zip(*pq.read_table(path).to_pydict().values(), strict=True))
    workers = {"num_workers": len(cores), "multiprocessing_context": "fork"}
    peer = DataLoader(
        rows, JPEG.batch_size, shuffle=True, collate_fn=decode, persistent_workers=True, **workers
    )
    next(iter(peer))  # It forks before gRPC starts.
    with serve(path, **JPEG.settings) as server:
        loaders = [loader_for(JPEG, server.address, transport) for transport in transports]
        theirs, *ours = np.median(in_turns(settled_rate, (peer, *loaders), rounds), axis=1)
    row(len(cores), whole(theirs), *(f"{rate:,.0f} ({rate / theirs:.2f}x)" for rate in ours))


def cores_jpeg(transports=TRANSPORTS, rounds=3):
    """How the rate of jpeg grows with the cores, beside `DataLoader`. For a large machine."""
    # Many cores would be through one copy of the photographs in a third of a second.
    path = JPEG.parquet().with_suffix(".repeated.parquet")
    if not path.exists():
        pq.write_table(pa.concat_tables([pq.read_table(JPEG.parquet())] * 8), path, 256)
    heading("Cores", "`DataLoader`, rows/s", *transports)
    cores = sorted(os.sched_getaffinity(0))
    for count in powers_of_two(len(cores))[1:]:
        in_fresh_process(jpeg_row, path, cores[:count], transports, rounds)


def cores_trainers(workloads=("tokens", "pixels"), transports=TRANSPORTS, rounds=3):
    """How one server's rate grows with its trainers. For a large machine."""
    counts = powers_of_two(len(os.sched_getaffinity(0)) // 2)
    heading("Workload", "Transport", *(f"{count} at once, GB/s" for count in counts))
    with trainer_processes(counts[-1], seconds=1.5) as together:
        for workload in map(WORKLOADS.get, workloads):
            row_gigabytes = next(workload.tables()).nbytes / workload.group_rows / 1e9
            with serve_workload(workload) as server:
                for transport in transports:
                    same = {"workload": workload, "address": server.address, "transport": transport}
                    rates = np.median(in_turns(partial(together, **same), counts, rounds), 1)[:, 0]
                    row(workload.name, transport, *(f"{r * row_gigabytes:.1f}" for r in rates))
