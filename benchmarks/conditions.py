"""Many trainers, distance, a busy trainer, TLS and slow links, each beside the plain case."""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import trustme

import batchwire_service
from batchwire import Dataset, Loader
from link import link
from rates import SECONDS, heading, rate
from workloads import CACHE, WORKLOADS, Workload, dense

NAMES = "small", "tokens", "pixels"
COMPRESSED = "tabular", "ragged", "sparse"
ROUNDS = 5


def sparse(random, rows):
    values = random.random((rows, 256), np.float32)
    return {"x": dense(values * (values > 0.95))}


CASES = WORKLOADS | {"sparse": Workload(sparse, 262_144, 256, 32_768)}


def serve(name, **settings):
    return batchwire_service.local(CASES[name].parquet(), cache_dir=CACHE, **settings)


def loader(name, address, seed=0, transport="grpc", **options):
    dataset = Dataset(address, transport=transport, **options)
    return Loader(dataset, CASES[name].batch_size, shuffle=True, seed=seed, device="cpu")


def compare(label, plain, *others):
    rounds = [[run() for run in (plain, *others)] for _ in range(ROUNDS)]
    cells = [f"{statistics.median(each[0] for each in rounds):,.0f}"]
    for index in range(1, len(others) + 1):
        cells.append(f"{statistics.median(each[index] / each[0] for each in rounds):.0%}")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def train(name, address, seed, transport, start):
    """Rows a second, and CPU seconds. It begins before `start`, so that all are under way."""
    batches, before = loader(name, address, seed, transport), time.process_time()
    return rate(batches, start, 2 * SECONDS), time.process_time() - before


def trainers(names):
    costs = "CPU a row: server", "Trainers"
    heading("Workload", "Transport", "One trainer, rows/s", "Eight together", *costs)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(8, spawn, __import__, ["torch"]) as pool:

        def together(count, name, server, transport):
            start, process = time.time() + 0.7, psutil.Process(server.pid)
            before = sum(process.cpu_times()[:2])
            jobs = [
                pool.submit(train, name, server.address, seed, transport, start)
                for seed in range(count)
            ]
            rows, cpu = np.sum([job.result() for job in jobs], axis=0)
            return np.array([rows, (sum(process.cpu_times()[:2]) - before) / rows, cpu / rows])

        list(pool.map(time.sleep, [2] * 24))
        for name, transport in product(names, ("grpc", "socket")):
            with serve(name, socket_port=0) as server:
                _, *rounds = (
                    [together(count, name, server, transport) for count in (1, 8)]
                    for _ in range(ROUNDS + 1)
                )
            one = statistics.median(alone[0] for alone, _ in rounds)
            share, own, theirs = np.median([eight / alone for alone, eight in rounds], axis=0)
            print(
                f"| {name} | {transport} | {one:,.0f} | {share:.0%} | {own:.2f}x | {theirs:.2f}x |",
                flush=True,
            )


def distance(names):
    heading("Workload", "No delay, rows/s", "20 ms round trip")
    for name in names:
        with serve(name) as server, link(server.address) as near, link(server.address, 0.02) as far:
            compare(name, *(partial(rate, loader(name, address)) for address in (near, far)))


def spin(count):
    """Pure Python, which gives the GIL up only when it is made to."""
    for _ in range(count):
        pass


def busy(names):
    heading("Workload", "Step, ms", "Python alone, steps/s", "With loading")
    began = time.perf_counter()
    spin(10**7)
    per_second = 10**7 / (time.perf_counter() - began)

    def steps(batches, count):
        """From the first batch on."""
        times = []
        for _ in batches:
            times.append(time.perf_counter())
            if times[-1] - times[0] > SECONDS:
                break
            spin(count)
        return (len(times) - 1) / (times[-1] - times[0])

    for name in names:
        with serve(name) as server:
            batches = loader(name, server.address)
            # The trainer asks for a quarter of what the loader can deliver.
            step = 4 * batches.batch_size / max(rate(batches), rate(batches))
            alone, loading = (
                partial(steps, b, int(step * per_second)) for b in (range(10**9), batches)
            )
            compare(f"{name} | {1000 * step:.2f}", alone, loading)


def tls(names):
    heading("Workload", "Plain, rows/s", "TLS")
    with tempfile.TemporaryDirectory() as folder:
        authority, (ca, pair) = trustme.CA(), (Path(folder, name) for name in ("ca", "pair"))
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
        for name in names:
            with serve(name) as plain, serve(name, tls_cert=pair, tls_key=pair) as secure:
                loaders = loader(name, plain.address), loader(name, secure.address, tls=ca)
                compare(name, *(partial(rate, each) for each in loaders))


def compression(names):
    heading("Workload", "Link", "Uncompressed, rows/s", "lz4", "zstd")
    for name in names:
        for label, bits in (("100 Mbit/s", 1e8), ("1 Gbit/s", 1e9), ("loopback", 0)):
            with contextlib.ExitStack() as stack:
                address = stack.enter_context(serve(name)).address
                address = stack.enter_context(link(address, 0, bits)) if bits else address
                loaders = [loader(name, address, compression=c) for c in (None, "lz4", "zstd")]
                compare(f"{name} | {label}", *(partial(after_first, each) for each in loaders))


def after_first(batches):
    """From one batch to another. A slow link delivers few, and first drains the last call."""
    rows, began, iterator = 0, None, iter(batches)
    for batch in iterator:
        rows += next(iter(batch.values())).shape[0] * bool(began)
        began = began or time.perf_counter()
        if time.perf_counter() - began > 1:
            break
    spent = time.perf_counter() - began
    iterator.close()
    time.sleep(0.3)
    return rows / spent


def main():
    parts = {part.__name__: part for part in (trainers, distance, busy, tls, compression)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--workloads", nargs="*")
    given = parser.parse_args()
    for part in given.parts:
        parts[part](given.workloads or (COMPRESSED if part == "compression" else NAMES))


if __name__ == "__main__":
    main()
