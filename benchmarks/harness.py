"""What the benchmarks share: servers, timing in turns, tables, memory and processes. Linux only."""

import contextlib
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import batchwire
import batchwire_service
from workloads import CACHE

ROOT = Path(__file__).resolve().parent.parent
TRANSPORTS = "grpc", "socket", "shared_memory"
MIB = 2**20
SPAWN = multiprocessing.get_context("spawn")

# Some benchmarks use the tests' `support` package, for MinIO, table writers and 32 shards.
sys.path.append(str(ROOT / "tests"))


def serve(data, **settings):
    """A server with every transport and the lasting cache."""
    return batchwire_service.local(data, **{"cache_dir": CACHE, "socket_port": 0} | settings)


def serve_workload(workload, **settings):
    return serve(workload.parquet(), **workload.settings | settings)


@contextlib.contextmanager
def fleet(data, count, sharded=False, **settings):
    """The addresses of so many replicas, or shards."""
    shards = [f"{index}/{count}" if sharded else None for index in range(count)]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serve(data, shard=each, **settings)).address for each in shards]


def connect(workload, address, transport="grpc", **options):
    return batchwire.Dataset(address, transport=transport, augment=workload.augment, **options)


def shuffled(data, batch_size, **options):
    return batchwire.Loader(data, batch_size, shuffle=True, device="cpu", **options)


def loader_for(workload, address, transport="grpc", seed=0, **options):
    return shuffled(
        connect(workload, address, transport, **options), workload.batch_size, seed=seed
    )


def rows_in(batch):
    return next(iter(batch.values())).shape[0]


def endless(loader):
    while True:
        yield from loader


def epoch_rate(loader):
    """Rows a second over one whole epoch."""
    began = time.perf_counter()
    return sum(map(rows_in, loader)) / (time.perf_counter() - began)


def window_rate(loader, start=None, seconds=1.5):
    """Rows a second from the time `start` on, which several processes can share."""
    rows, start = 0, start or time.time()
    for batch in endless(loader):
        if (now := time.time()) > start + seconds:
            break
        rows += rows_in(batch) * (now > start)
    return rows / seconds


def steady_rate(data, batch_size, seconds, lead=0.2):
    """Rows a second of a new shuffled loader, from `lead` seconds after its first batch.

    The time runs from one batch to another, so it suits a loader that delivers few. The loader is
    closed, so that it fetches nothing in the next one's turn.
    """
    with shuffled(data, batch_size) as loader, contextlib.closing(endless(loader)) as batches:
        next(batches)
        for length in (lead, seconds):
            rows, began = 0, time.perf_counter()
            while (spent := time.perf_counter() - began) < length:
                rows += rows_in(next(batches))
    return rows / spent


def in_turns(measure, contenders, rounds, warm_up=1):
    """Measures each contender in each round. Gives each one's results, without the warm-up."""
    results = [[measure(each) for each in contenders] for _ in range(warm_up + rounds)]
    return list(zip(*results[warm_up:], strict=True))


def median_ratio(ours, theirs):
    return np.median(np.divide(ours, theirs), axis=0)


def share(ours, theirs):
    """A cell with the median of the rounds' ratios, and their middle half in brackets."""
    low, middle, high = 100 * np.percentile(np.divide(ours, theirs), [25, 50, 75])
    return f"{middle:.1f}% ({low:.1f} to {high:.1f})"


def whole(values):
    """A cell with the median of `values`, as a whole number."""
    return f"{np.median(values):,.0f}"


def heading(*cells):
    """Starts a Markdown table."""
    print(f"\n| {' | '.join(cells)} |\n" + "|---" * len(cells) + "|", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def proc_mib(pid, file, *keys):
    """The sum of some lines of a file in /proc. It is 0 for a process that has ended."""
    try:
        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(keys)) / 1024


def anonymous_mib(pid="self"):
    return proc_mib(pid, "status", "RssAnon")


@contextlib.contextmanager
def peaks(*probes, every=0.02):
    """Gives a list that holds the highest value of each function during the block."""
    most, done = [probe() for probe in probes], threading.Event()

    def sample():
        while not done.wait(every):
            most[:] = [max(peak, probe()) for peak, probe in zip(most, probes, strict=True)]

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield most
    finally:
        done.set()
        sampler.join()


def cpu_seconds(pid):
    """A process's CPU time, by the clock of `clock_getcpuclockid`. /proc counts in 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def _train(workload, address, transport, seed, start, seconds):
    loader, before = loader_for(workload, address, transport, seed), time.process_time()
    with loader:
        return window_rate(loader, start, seconds), time.process_time() - before


@contextlib.contextmanager
def trainer_processes(most, seconds):
    """Gives a function that runs trainers at once, and sums their rates and their CPU seconds."""

    def together(count, workload, address, transport):
        start = time.time() + 0.7  # By then all are under way.
        same = _train, workload, address, transport
        jobs = [pool.submit(*same, seed, start, seconds) for seed in range(count)]
        return np.sum([job.result() for job in jobs], axis=0)

    with ProcessPoolExecutor(most, SPAWN, __import__, ["torch"]) as pool:
        list(pool.map(time.sleep, [2] * 3 * most))
        yield together
