"""Many trainers, distance, a busy trainer, TLS, slow links, a cold cache and a slow trainer."""

import contextlib
import os
import socket
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import trustme

from harness import (
    MIB,
    TRANSPORTS,
    connect,
    cpu_seconds,
    heading,
    in_fresh_process,
    in_turns,
    loader_for,
    median_ratio,
    row,
    rows_in,
    serve_workload,
    share,
    shuffled,
    steady_rate,
    trainer_processes,
    whole,
    window_rate,
)
from link import link
from workloads import CACHE, WORKLOADS, Workload, sparse

USUAL = "small", "tokens", "pixels"


def beside_plain(measure, contenders, rounds):
    """Cells with the first contender's rate, and each other's share of it."""
    plain, *others = in_turns(measure, contenders, rounds)
    return whole(plain), *(share(rates, plain) for rates in others)


def trainers(workloads=USUAL, transports=TRANSPORTS, rounds=5):
    """Eight trainers on one server, beside one trainer."""

    def turn(workload, server, transport, count):
        before = cpu_seconds(server.pid)
        rate, cpu = together(count, workload, server.address, transport)
        return rate, (cpu_seconds(server.pid) - before) / rate, cpu / rate

    costs = "CPU a row: server", "Trainers"
    heading("Workload", "Transport", "One trainer, rows/s", "Eight together", *costs)
    with trainer_processes(8, seconds=3) as together:
        for workload in map(WORKLOADS.get, workloads):
            with serve_workload(workload) as server:
                for transport in transports:
                    measure = partial(turn, workload, server, transport)
                    one, eight = np.array(in_turns(measure, (1, 8), rounds))
                    rates = whole(one[:, 0]), share(eight[:, 0], one[:, 0])
                    cpu = (f"{ratio:.2f}x" for ratio in median_ratio(eight, one)[1:])
                    row(workload.name, transport, *rates, *cpu)


def distance(workloads=USUAL, transports=("grpc", "socket"), rounds=5):
    """A round trip of 20 ms, beside none. Both go through a proxy."""
    if "shared_memory" in transports:
        sys.exit("Shared memory cannot reach a distant server. Choose grpc or socket.")
    heading("Workload", "Transport", "No delay, rows/s", "20 ms round trip")
    for workload in map(WORKLOADS.get, workloads):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        with (
            serve_workload(workload, socket_port=port) as server,
            link(server.address, "127.0.0.2", socket_port=port) as near,
            link(server.address, "127.0.0.3", socket_port=port, round_trip=0.02) as far,
        ):
            for transport in transports:
                loaders = [loader_for(workload, address, transport) for address in (near, far)]
                row(workload.name, transport, *beside_plain(window_rate, loaders, rounds))


def spin(count):
    """Runs pure Python, which gives the GIL up only when it is made to."""
    for _ in range(count):
        pass


def spinning_steps(batches, count):
    """Steps a second, from the first batch on."""
    times = []
    for _ in batches:
        times.append(time.perf_counter())
        if times[-1] - times[0] > 1.5:
            break
        spin(count)
    return (len(times) - 1) / (times[-1] - times[0])


def busy(workloads=USUAL, rounds=5):
    """A trainer that holds the GIL, with and without loading."""
    heading("Workload", "Step, ms", "Python alone, steps/s", "With loading")
    began = time.perf_counter()
    spin(10**7)
    per_second = 10**7 / (time.perf_counter() - began)
    for workload in map(WORKLOADS.get, workloads):
        with serve_workload(workload) as server:
            loader = loader_for(workload, server.address)
            # The trainer asks for a quarter of what the loader can deliver.
            step = 4 * workload.batch_size / max(window_rate(loader), window_rate(loader))
            turn = partial(spinning_steps, count=int(step * per_second))
            cells = beside_plain(turn, (range(10**9), loader), rounds)
            row(workload.name, f"{1000 * step:.2f}", *cells)


def tls(workloads=USUAL, rounds=5):
    """gRPC with TLS, beside gRPC without."""
    heading("Workload", "Plain, rows/s", "TLS")
    with tempfile.TemporaryDirectory() as folder:
        authority, (ca, pair) = trustme.CA(), (Path(folder, name) for name in ("ca", "pair"))
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
        for workload in map(WORKLOADS.get, workloads):
            with (
                serve_workload(workload) as plain,
                serve_workload(workload, tls_cert=pair, tls_key=pair, socket_port=None) as secure,
            ):
                loader = partial(loader_for, workload)
                loaders = loader(plain.address), loader(secure.address, tls=ca)
                row(workload.name, *beside_plain(window_rate, loaders, rounds))


def compression(workloads=("tabular", "ragged", "sparse"), rounds=5):
    """lz4 and zstd beside no compression, on links of three speeds."""

    def turn(batch_size, dataset):
        rate = steady_rate(dataset, batch_size, seconds=1, lead=0)
        time.sleep(0.3)  # A slow link must drain before the next turn.
        return rate

    known = WORKLOADS | {"sparse": Workload(sparse, 262_144, 256, 32_768)}
    heading("Workload", "Link", "Uncompressed, rows/s", "lz4", "zstd")
    for workload in map(known.get, workloads):
        for label, bits in (("100 Mbit/s", 1e8), ("1 Gbit/s", 1e9), ("loopback", 0)):
            with contextlib.ExitStack() as stack:
                address = stack.enter_context(serve_workload(workload)).address
                if bits:
                    address = stack.enter_context(link(address, "127.0.0.2", bits_per_second=bits))
                codecs = None, "lz4", "zstd"
                datasets = [connect(workload, address, compression=codec) for codec in codecs]
                cells = beside_plain(partial(turn, workload.batch_size), datasets, rounds)
                row(workload.name, label, *cells)


def drop_pages():
    """Drops the cache from memory. It works only for pages that no process has mapped in."""
    for path in CACHE.glob("*.entry/*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bounded_epoch(loader):
    """Rows a second over an epoch or 5 s, and the seconds to the first batch."""
    rows, first, began = 0, None, time.perf_counter()
    for batch in loader:
        first = first or time.perf_counter() - began
        rows += rows_in(batch)
        if time.perf_counter() - began > 5:
            break
    return rows / (time.perf_counter() - began), first


def cold(workloads=("small", "tabular", "tokens", "ragged", "pixels"), rounds=3):
    """A shuffled epoch when none of the server's cache is in memory."""

    def measure(workload):
        with serve_workload(workload) as server:
            loader, process = loader_for(workload, server.address), psutil.Process(server.pid)
            drop_pages()
            before = process.io_counters().read_bytes
            rate, first = bounded_epoch(loader)
            read = process.io_counters().read_bytes - before
            return rate, bounded_epoch(loader)[0], 1000 * first, read / MIB

    heading("Workload", "Cold, rows/s", "Next epoch", "First batch, ms", "Read from disk, MiB")
    for name in workloads:
        row(name, *map(whole, np.transpose([measure(WORKLOADS[name]) for _ in range(rounds)])))


def sleeping_epoch(loader, step_seconds):
    """An epoch's seconds when each step sleeps, and the seconds of each call to `next`."""
    waits, batches, began = [], iter(loader), time.perf_counter()
    for _ in range(len(loader)):
        before = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - before)
        if step_seconds:
            time.sleep(step_seconds)
        del batch
    return time.perf_counter() - began, waits


def waiting_row(workload, batch_size):
    with serve_workload(workload) as server:
        dataset = connect(workload, server.address)
        with shuffled(dataset, batch_size) as loader:
            step = 2 * np.median([sleeping_epoch(loader, 0)[0] for _ in range(3)]) / len(loader)
        with shuffled(dataset, batch_size) as loader:
            epochs = [sleeping_epoch(loader, step) for _ in range(10)]
    total = sum(seconds for seconds, _ in epochs)
    shares = [sum(sum(waits[skip:]) for _, waits in epochs) / total for skip in (0, 1)]
    row(workload.name, batch_size, f"{1000 * step:.1f}", *(f"{each:.1%}" for each in shares))


def waiting():
    """How long a trainer waits when it asks for half of the loader's top rate."""
    heading("Workload", "Batch", "Step, ms", "Waiting", "After each epoch's first batch")
    # A sleep stands for a step on a GPU, and cannot be much shorter than a millisecond.
    for name, batch_size in (("tabular", 16_384), ("tokens", 512), ("pixels", 256)):
        in_fresh_process(waiting_row, WORKLOADS[name], batch_size)
