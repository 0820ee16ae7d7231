"""Stream mode on an S3 server, beside pyarrow reading the same objects in order."""

import argparse
import contextlib
import math
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

import batchwire
import batchwire_service
from workloads import CACHE, DATA, WORKLOADS

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import object_store
from support.store_proxy import StoreProxy

MIB = 2**20
FILES, WINDOW, CACHE_LIMIT, MEMORY_LIMIT = 1000, 100 * MIB, 390 * MIB, 512 * MIB
# Each file is one row group that decodes to about 4 MiB.
FILE_ROWS = {"tokens": 1024, "tabular": 26_000}
BATCH = {"tokens": 32, "tabular": 4096}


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


def serve(store, proxy, name, **settings):
    limits = {"window": WINDOW, "cache_limit": CACHE_LIMIT, "memory_limit": MEMORY_LIMIT}
    return batchwire_service.local(
        store.url(name),
        endpoint=proxy.endpoint,
        mode="stream",
        cache_dir=CACHE.with_name("windows"),
        **(settings or limits),
    )


def count(batches):
    return sum(len(next(iter(batch.values()))) for batch in batches)


def timed(epoch, *pids):
    """Rows a second, and then the CPU seconds of each process."""

    def cpu():
        return np.array([sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids])

    before, began = cpu(), time.perf_counter()
    rows = epoch()
    return rows / (time.perf_counter() - began), *(cpu() - before)


def with_batchwire(store, proxy, name):
    """The footers are read first, but the wait for the first window counts."""
    with serve(store, proxy, name) as server:
        loader = batchwire.Loader(
            batchwire.Dataset(server.address, transport="grpc"), BATCH[name], shuffle=True
        )
        return timed(lambda: count(loader), store.pid, server.pid, os.getpid())


def with_pyarrow(store, proxy, name, threads, files):
    pa.set_io_thread_count(threads)
    dataset = ds.dataset(f"{store.bucket}/{name}", filesystem=store.connect(proxy.endpoint))
    batches = dataset.to_batches(fragment_readahead=files)
    return timed(lambda: sum(map(len, batches)), store.pid, os.getpid())


def rates(store, rounds):
    """Pyarrow's scanner runs with as many requests under way as batchwire, and as it comes."""
    print(
        "| Data | Delay, ms | batchwire, rows/s | Of pyarrow, tuned | Of pyarrow, default "
        "| CPU s/GB: store, server, trainer | CPU s/GB: store, pyarrow |\n" + "|---" * 7 + "|"
    )
    for name, rows in FILE_ROWS.items():
        upload(store, name)
        size = FILES * pa.table(WORKLOADS[name].make(np.random.default_rng(), rows)).nbytes / 1e9
        for delay in (0, 30):
            with StoreProxy(store.endpoint, delay / 1000) as proxy:
                same = store, proxy, name
                runs = [
                    (with_batchwire(*same), with_pyarrow(*same, 16, 16), with_pyarrow(*same, 8, 4))
                    for _ in range(rounds)
                ]
            ours, tuned, default = (np.median(each, axis=0) for each in zip(*runs, strict=True))
            cells = [f"{ours[0]:,.0f}", *(f"{ours[0] / peer[0]:.0%}" for peer in (tuned, default))]
            cells += [", ".join(f"{cpu / size:.1f}" for cpu in run[1:]) for run in (ours, tuned)]
            print(f"| {name} | {delay} | {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def peaks(pid):
    """Of the cache folder and of the server's anonymous memory."""
    most, done = {"disk": 0, "memory": 0}, threading.Event()

    def watch():
        while not done.wait(0.02):
            memory = psutil.Process(pid).memory_info()
            most["memory"] = max(most["memory"], memory.rss - memory.shared)
            with contextlib.suppress(OSError):
                files = CACHE.with_name("windows").rglob("*")
                most["disk"] = max(
                    most["disk"], sum(f.stat().st_size for f in files if f.is_file())
                )

    (watcher := threading.Thread(target=watch)).start()
    yield most
    done.set()
    watcher.join()


def eight_ranks(store, _):
    size = upload(store, "tokens")
    with StoreProxy(store.endpoint) as proxy, serve(store, proxy, "tokens") as server:
        dataset = batchwire.Dataset(server.address, transport="grpc")
        ranks = [
            batchwire.Loader(dataset, 32, shuffle=True, rank=r, world_size=8) for r in range(8)
        ]
        with peaks(server.pid) as most:
            rows = sum(map(count, zip(*ranks, strict=True)))
        assert rows == len(dataset)
    print(
        f"Eight ranks, {rows * 4096 / MIB:,.0f} MiB decoded: fetched {proxy.body_bytes / size:.3f}x"
        f" the objects; disk {most['disk'] / MIB:.0f} of {CACHE_LIMIT / MIB:.0f} MiB; anonymous "
        f"memory {most['memory'] / MIB:.0f} of {MEMORY_LIMIT / MIB:.0f} MiB."
    )


def first_batch(store, rounds):
    def seconds(proxy, window, share):
        began = time.perf_counter()
        with serve(store, proxy, "tokens", window=window) as server:
            loader = batchwire.Loader(
                batchwire.Dataset(server.address, transport="grpc"), 32, shuffle=True
            )
            loader.set_epoch(0, step=int(share * len(loader)))
            next(iter(loader))
            return time.perf_counter() - began

    upload(store, "tokens")
    print("| Window | Delay, ms | From the start, s | Resumed at 90%, s |\n|---|---|---|---|")
    for window in ("100MiB", "1GiB"):
        for delay in (0, 30):
            with StoreProxy(store.endpoint, delay / 1000) as proxy:
                times = [[seconds(proxy, window, at) for _ in range(rounds)] for at in (0, 0.9)]
            cells = " | ".join(f"{statistics.median(each):.1f}" for each in times)
            print(f"| {window} | {delay} | {cells} |", flush=True)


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


def mixing(*_):
    classes, group_rows, labels = 100, 1000, np.arange(1_000_000) // 10_000
    pq.write_table(pa.table({"label": labels}), path := DATA / "sorted.parquet", group_rows)

    def served(**settings):
        with batchwire_service.local(path, **settings) as server:
            loader = batchwire.Loader(
                batchwire.Dataset(server.address, transport="grpc"), 65_536, shuffle=True
            )
            return np.concatenate([batch["label"].numpy() for batch in loader])

    orders = {"Global shuffle (default mode)": served()}
    for groups in (250, 100, 25):
        window = 8 * group_rows * groups
        orders[f"Stream mode, {groups} row groups a window"] = served(mode="stream", window=window)
    orders["Shuffle buffer of 10,000 rows"] = list(shuffle_buffer(labels.tolist(), 10_000))
    print(f"| Order | Label entropy, of {math.log2(classes):.2f} bits |\n|---|---|")
    for name, order in orders.items():
        print(f"| {name} | {entropy(order):.2f} |")


def main():
    parts = {part.__name__: part for part in (rates, eight_ranks, first_batch, mixing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with object_store.running(DATA / "s3") as store:
        os.environ.update(store.env)
        for name in arguments.parts:
            parts[name](store, arguments.rounds)
            print(flush=True)


if __name__ == "__main__":
    main()
