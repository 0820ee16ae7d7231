"""Stream mode on an S3 server, beside pyarrow reading the same objects in order."""

import contextlib
import itertools
import math
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import call

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from batchwire import Dataset
from harness import (
    MIB,
    anonymous_mib,
    cpu_seconds,
    heading,
    in_turns,
    loader_for,
    peaks,
    row,
    rows_in,
    serve,
    shuffled,
    whole,
)
from support import object_store
from support.store_proxy import StoreProxy
from workloads import DATA, WORKLOADS

WINDOWS = DATA / "windows"
FILES, WINDOW, CACHE_LIMIT, MEMORY_LIMIT = 1000, 100 * MIB, 390 * MIB, 512 * MIB
# Each file is one row group that decodes to about 4 MiB.
FILE_ROWS = {"tokens": 1024, "tabular": 26_000}


@contextlib.contextmanager
def running_store():
    with object_store.running(DATA / "s3") as store:
        os.environ.update(store.env)
        yield store


def upload(store, name):
    folder = f"{store.bucket}/{name}"
    listed = store.filesystem.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))

    def write(number):
        table = pa.table(WORKLOADS[name].make(np.random.default_rng(number), FILE_ROWS[name]))
        pq.write_table(table, f"{folder}/part-{number}.parquet", filesystem=store.filesystem)

    if len(listed) != FILES:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(FILES)))
        os.sync()
    files = store.filesystem.get_file_info(pyarrow.fs.FileSelector(folder))
    return sum(file.size for file in files)


def streamed(store, proxy, name, **settings):
    limits = {"window": WINDOW, "cache_limit": CACHE_LIMIT, "memory_limit": MEMORY_LIMIT}
    place = {"endpoint": proxy.endpoint, "cache_dir": WINDOWS}
    return serve(store.url(name), mode="stream", **place, **(settings or limits))


def timed(sizes, *pids):
    """Rows a second over an iterator of batch sizes, and then the CPU seconds of each process."""
    before, began = [cpu_seconds(pid) for pid in pids], time.perf_counter()
    rate = sum(sizes) / (time.perf_counter() - began)
    return rate, *np.subtract([cpu_seconds(pid) for pid in pids], before)


def with_batchwire(store, proxy, name):
    """The footers are read first, but the wait for the first window counts."""
    with streamed(store, proxy, name) as server:
        loader = loader_for(WORKLOADS[name], server.address)
        return timed(map(rows_in, loader), store.pid, server.pid, os.getpid())


def with_pyarrow(store, proxy, name, threads, files):
    pa.set_io_thread_count(threads)
    dataset = ds.dataset(f"{store.bucket}/{name}", filesystem=store.connect(proxy.endpoint))
    batches = dataset.to_batches(fragment_readahead=files)
    return timed(map(len, batches), store.pid, os.getpid())


def stream_rates(rounds=3):
    """Stream mode's rate and CPU, beside pyarrow's scanner.

    The scanner runs tuned, with as many requests under way as batchwire, and with its defaults.
    """
    rates = "batchwire, rows/s", "Of pyarrow, tuned", "Of pyarrow, default"
    costs = "CPU s/GB: store, server, trainer", "CPU s/GB: store, pyarrow"
    heading("Data", "Delay, ms", *rates, *costs)
    with running_store() as store:
        for (name, rows), delay in itertools.product(FILE_ROWS.items(), (0, 30)):
            upload(store, name)
            one_file = pa.table(WORKLOADS[name].make(np.random.default_rng(), rows))
            size = FILES * one_file.nbytes / 1e9
            with StoreProxy(store.endpoint, delay / 1000) as proxy:
                same = store, proxy, name
                peers = [partial(with_pyarrow, *same, *tuning) for tuning in ((16, 16), (8, 4))]
                runs = in_turns(call, [partial(with_batchwire, *same), *peers], rounds, warm_up=0)
            ours, tuned, default = (np.median(each, axis=0) for each in runs)
            shares = (f"{ours[0] / peer[0]:.0%}" for peer in (tuned, default))
            cpu = (", ".join(f"{used / size:.1f}" for used in run[1:]) for run in (ours, tuned))
            row(name, delay, whole(ours[0]), *shares, *cpu)


def windows_mib():
    """The size of the cache folder, or 0 if a file went while it was counted."""
    try:
        return sum(file.stat().st_size for file in WINDOWS.rglob("*") if file.is_file()) / MIB
    except OSError:
        return 0


def stream_ranks():
    """What an epoch of eight ranks fetches and holds in stream mode."""
    with running_store() as store:
        size = upload(store, "tokens")
        with StoreProxy(store.endpoint) as proxy, streamed(store, proxy, "tokens") as server:
            dataset = Dataset(server.address, transport="grpc")
            ranks = [shuffled(dataset, 32, rank=rank, world_size=8) for rank in range(8)]
            with peaks(windows_mib, partial(anonymous_mib, server.pid)) as most:
                rows = sum(rows_in(batch) for step in zip(*ranks, strict=True) for batch in step)
            if rows != len(dataset):
                raise RuntimeError(f"The ranks read {rows} of {len(dataset)} rows.")
    disk, memory = f"Disk, of {CACHE_LIMIT // MIB} MiB", f"Memory, of {MEMORY_LIMIT // MIB} MiB"
    heading("Fetched, of the objects' size", disk, memory)
    row(f"{proxy.body_bytes / size:.3f}x", *map(whole, most))


def stream_start(rounds=3):
    """The time from a server's start to the first batch in stream mode."""

    def seconds(proxy, window, share):
        began = time.perf_counter()
        with streamed(store, proxy, "tokens", window=window) as server:
            loader = loader_for(WORKLOADS["tokens"], server.address)
            loader.set_epoch(0, step=int(share * len(loader)))
            next(iter(loader))
            return time.perf_counter() - began

    heading("Window", "Delay, ms", "From the start, s", "Resumed at 90%, s")
    with running_store() as store:
        upload(store, "tokens")
        for window, delay in itertools.product(("100MiB", "1GiB"), (0, 30)):
            with StoreProxy(store.endpoint, delay / 1000) as proxy:
                times = [[seconds(proxy, window, at) for _ in range(rounds)] for at in (0, 0.9)]
            row(window, delay, *(f"{np.median(each):.1f}" for each in times))


def shuffle_buffer(labels, size):
    random, held = np.random.default_rng(0), list(labels[:size])
    for label, at in zip(labels[size:], random.integers(size, size=len(labels)), strict=False):
        yield held[at]
        held[at] = label
    yield from random.permutation(held)


def entropy(labels, batch_size=256):
    batches = np.reshape(labels[: len(labels) // batch_size * batch_size], (-1, batch_size))
    shares = (np.unique(batch, return_counts=True)[1] / batch_size for batch in batches)
    return statistics.mean(-(share * np.log2(share)).sum() for share in shares)


def stream_mixing():
    """How well stream mode mixes sorted rows, beside a global shuffle and a buffer."""
    DATA.mkdir(parents=True, exist_ok=True)
    classes, group_rows, labels = 100, 1000, np.arange(1_000_000) // 10_000
    pq.write_table(pa.table({"label": labels}), path := DATA / "sorted.parquet", group_rows)

    def served(**settings):
        with tempfile.TemporaryDirectory() as cache, serve(path, cache_dir=cache, **settings) as at:
            loader = shuffled(Dataset(at.address, transport="grpc"), 65_536)
            return np.concatenate([batch["label"].numpy() for batch in loader])

    orders = {"Global shuffle (default mode)": served()}
    for groups in (250, 100, 25):
        window = 8 * group_rows * groups
        orders[f"Stream mode, {groups} row groups a window"] = served(mode="stream", window=window)
    orders["Shuffle buffer of 10,000 rows"] = list(shuffle_buffer(labels.tolist(), 10_000))
    heading("Order", f"Label entropy, of {math.log2(classes):.2f} bits")
    for name, order in orders.items():
        row(name, f"{entropy(order):.2f}")
