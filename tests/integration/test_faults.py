"""Seeded kills, restarts, freezes and cuts among three replicas, under two ranks."""

import contextlib
import hashlib
import os
import random
import signal
import threading
from itertools import chain, islice, repeat

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Arrays, Dataset, Loader
from support.links import Link
from support.rows import save
from support.servers import free_port, serve

FAULTS = int(os.environ.get("BATCHWIRE_TEST_FAULTS", 15))
KINDS = ["kill", "restart", "freeze", "silence", "reset"]


class Replica:
    """All three share one cache folder."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._port = folder, stack, free_port()
        self.link = stack.enter_context(contextlib.closing(Link(f"127.0.0.1:{self._port}")))
        self.fault = None
        self._start()

    def suffer(self, kind):
        self.fault = kind
        if kind in ("silence", "reset"):
            getattr(self.link, kind)()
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
        arguments = "t.arrow", "--port", self._port, "--http-port", 0
        self.server = self._stack.enter_context(serve(self._folder, *arguments))


def steps(addresses):
    """A hash of both ranks' batches at each step, epoch after epoch."""
    dataset = Dataset(addresses, row_ids=True, timeout=60)
    options = {"shuffle": True, "world_size": 2, "collate_fn": Arrays(), "prefetch_bytes": 2**23}
    ranks = [chain.from_iterable(repeat(Loader(dataset, 50, rank=r, **options))) for r in range(2)]
    for batches in zip(*ranks, strict=True):
        yield hashlib.sha1(
            b"".join(a.tobytes() for batch in batches for a in batch.values())
        ).digest()


@pytest.mark.timeout(1800)
def test_batches_are_those_of_an_undisturbed_run(tmp_path):
    generator = np.random.default_rng(0)
    lengths = generator.integers(2000, size=20_011)
    tokens = generator.integers(2**31, size=lengths.sum(), dtype=np.int32)
    save(
        tmp_path / "t.arrow",
        {"x": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), tokens)},
    )
    chance, seen, outages = random.Random(1), [], 0
    with contextlib.ExitStack() as stack:
        replicas = [Replica(tmp_path, stack) for _ in range(3)]
        disturbed = stack.enter_context(
            contextlib.closing(steps([r.link.address for r in replicas]))
        )
        for kind in chance.sample(KINDS * (FAULTS // len(KINDS)), FAULTS):
            victim = chance.choice(replicas)
            victim.recover()
            victim.suffer(kind)
            rescue = threading.Timer(0.5, chance.choice(replicas).recover)
            if outage := all(replica.fault not in (None, "reset") for replica in replicas):
                outages += 1
                rescue.start()
            # More than can have been prefetched.
            seen += islice(disturbed, chance.randint(40, 80))
            if outage:
                rescue.join()
        replicas[0].recover()
        assert seen == list(islice(steps(replicas[0].server.address), len(seen)))
    assert outages
