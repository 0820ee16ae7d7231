"""One loader that reads from four replicas, or from four shards."""

from functools import partial

from harness import (
    TRANSPORTS,
    connect,
    epoch_rate,
    fleet,
    heading,
    in_turns,
    loader_for,
    median_ratio,
    row,
    share,
    steady_rate,
    whole,
)
from workloads import WORKLOADS, Workload, ids


def shards(workloads=("tokens", "pixels", "small", "ragged"), transports=TRANSPORTS, rounds=7):
    """Four shards beside four replicas."""
    heading("Workload", "Transport", "Replicas, rows/s", "Shards, rows/s", "Ratio (middle half)")
    for workload in map(WORKLOADS.get, workloads):
        four = partial(fleet, workload.files(), 4, **workload.settings)
        turn = partial(steady_rate, batch_size=workload.batch_size, seconds=1)
        with four() as replicas, four(sharded=True) as parts:
            for transport in transports:
                datasets = [connect(workload, group, transport) for group in (replicas, parts)]
                theirs, ours = in_turns(turn, datasets, rounds)
                row(workload.name, transport, whole(theirs), whole(ours), share(ours, theirs))


def sleeping(rounds=7):
    """Four replicas and four shards beside one server, when a sleeping transform is the limit."""

    def turn(addresses):
        with loader_for(workload, addresses) as loader:
            return epoch_rate(loader)

    workload = Workload(ids, 32_768, 64, 4096)
    four = partial(fleet, workload.files(), 4, transform="workloads:sleepy", transform_workers=2)
    with four() as replicas, four(sharded=True) as parts:
        one, *others = in_turns(turn, (replicas[:1], replicas, parts), rounds)
    heading("One server, rows/s", "Four replicas", "Four shards")
    row(whole(one), *(f"{median_ratio(rates, one):.2f}x" for rates in others))
