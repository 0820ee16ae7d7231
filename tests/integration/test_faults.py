"""Seeded kills, restarts, freezes, cuts, hung workers and damaged caches, under two ranks.

There are three replicas of the whole dataset, or two of each of two shards.
Each replica serves its rows twice: as they are, and through a worker. The trainer reads both.
"""

import contextlib
import hashlib
import os
import random
import signal
import threading
from itertools import chain, islice, repeat

import numpy as np
import psutil
import pyarrow as pa
import pytest

from batchwire import Arrays, Dataset, Loader
from support.links import Link
from support.servers import TRANSPORTS, free_port, serve
from support.shards import save_files

FAULTS = int(os.environ.get("BATCHWIRE_TEST_FAULTS", 6))
KINDS = ["kill", "restart", "freeze", "silence", "reset", "worker", "hang", "damage"]
# What follows the first three faults. `make test` has every kind on some transport.
NEXT_KINDS = {
    "grpc": ["worker", "damage", "reset"],
    "socket": ["worker", "reset", "restart"],
    "shared_memory": ["hang", "worker", "damage"],
}
# A replica goes on serving after these.
BRIEF = None, "reset", "worker", "hang", "damage"
FLEETS = {"whole": [None] * 3, "shards": ["0/2", "0/2", "1/2", "1/2"]}
# Shards are left to `make fault-check`. test_shard_failures.py has their short cases.
TRIED = list(FLEETS) if "BATCHWIRE_TEST_FAULTS" in os.environ else ["whole"]
CONFIG = """
[datasets.plain]
path = "t"

[datasets.worked]
path = "t"
transform = "user_transforms:same"
transform_processes = true
transform_workers = 2
"""


class Replica:
    """All share one cache folder."""

    def __init__(self, folder, stack, shard):
        self.shard = shard
        self._folder, self._stack, self._ports = folder, stack, (free_port(), free_port())
        link = Link(f"127.0.0.1:{self._ports[0]}", self._ports[1])
        self.link = stack.enter_context(contextlib.closing(link))
        self.fault, self.workers_hit = None, 0
        self._start()

    def suffer(self, kind, chance):
        self.fault = kind
        if kind in ("silence", "reset"):
            getattr(self.link, kind)()
        elif kind in ("worker", "hang"):
            for worker in psutil.Process(self.server.process.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.send_signal(signal.SIGKILL if kind == "worker" else signal.SIGSTOP)
                    self.workers_hit += 1
        elif kind == "damage":
            damage(self._folder / ".cache", chance)
        else:
            signals = {"kill": signal.SIGKILL, "restart": signal.SIGTERM, "freeze": signal.SIGSTOP}
            self.server.process.send_signal(signals[kind])

    def recover(self):
        fault, self.fault = self.fault, None
        self.link.mend()
        if fault in ("kill", "restart"):
            self.server.process.wait(30)
            self._start()
        elif fault == "freeze":
            self.server.process.send_signal(signal.SIGCONT)

    def _start(self):
        ports = "--port", self._ports[0], "--socket-port", self._ports[1], "--http-port", 0
        shard = ["--shard", self.shard] if self.shard else []
        server = serve(self._folder, *ports, *shard, module="impatient")
        self.server = self._stack.enter_context(server)


def damage(cache, chance):
    """Overwrites a megabyte of rows in each entry, so that almost any batch would show it."""
    place = chance.random()
    for entry in cache.glob("*.entry"):
        # While an entry is being rebuilt, its files come and go.
        with contextlib.suppress(FileNotFoundError, ValueError):
            rows = max(entry.glob("*/*"), key=lambda file: file.stat().st_size)
            with rows.open("r+b") as file:
                if (room := os.fstat(file.fileno()).st_size - 2**20) > 0:
                    os.pwrite(file.fileno(), b"\xff" * 2**20, int(place * room))


def steps(addresses, transport):
    """A hash of both ranks' batches at each step, epoch after epoch."""
    options = {"shuffle": True, "world_size": 2, "collate_fn": Arrays(), "prefetch_bytes": 2**23}
    ranks = []
    for rank, name in enumerate(["plain", "worked"]):
        dataset = Dataset(addresses, name, row_ids=True, timeout=60, transport=transport)
        ranks.append(chain.from_iterable(repeat(Loader(dataset, 50, rank=rank, **options))))
    for batches in zip(*ranks, strict=True):
        yield hashlib.sha1(
            b"".join(a.tobytes() for batch in batches for a in batch.values())
        ).digest()


def schedule(chance, count, transport):
    """Each fault and its victim. The first three leave some rows no replica."""
    yield from zip(["kill", "silence", "freeze"], range(3), strict=True)
    kinds = chain(NEXT_KINDS[transport], iter(lambda: chance.choice(KINDS), None))
    for kind in islice(kinds, FAULTS - 3):
        yield kind, chance.randrange(count)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fleet", TRIED)
def test_batches_are_those_of_an_undisturbed_run(tmp_path, fleet, transport):
    generator = np.random.default_rng(0)
    lengths = generator.integers(2000, size=20_011)
    tokens = generator.integers(2**31, size=lengths.sum(), dtype=np.int32)
    rows = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), tokens)
    save_files(tmp_path / "t", {"x": rows}, 2, "arrow")
    (tmp_path / "batchwire.toml").write_text(CONFIG)
    chance, seen, outages = random.Random(TRANSPORTS.index(transport)), [], 0
    with contextlib.ExitStack() as stack:
        replicas = [Replica(tmp_path, stack, shard) for shard in FLEETS[fleet]]
        disturbed = stack.enter_context(
            contextlib.closing(steps([r.link.address for r in replicas], transport))
        )
        seen += islice(disturbed, 10)
        for kind, victim in schedule(chance, len(replicas), transport):
            replicas[victim].recover()
            replicas[victim].suffer(kind, chance)
            alike = [each for each in replicas if each.shard == replicas[victim].shard]
            rescue = threading.Timer(0.5, chance.choice(alike).recover)
            if outage := all(replica.fault not in BRIEF for replica in alike):
                outages += 1
                rescue.start()
            # More than can have been prefetched.
            seen += islice(disturbed, chance.randint(40, 80))
            if outage:
                rescue.join()
        whole = replicas[0] if fleet == "whole" else Replica(tmp_path, stack, None)
        whole.recover()
        assert seen == list(islice(steps(whole.server.address, "grpc"), len(seen)))
    assert outages
    assert any(replica.workers_hit for replica in replicas)
