"""A loader with time to spare receives the start of its next epoch early."""

import signal
import threading

import numpy as np
import pytest

from batchwire import Dataset, Loader, Mixture
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, get, serve


def hold(loader, condition):
    """One epoch, whose trainer keeps the last batch but one until `condition` holds."""
    for step, _ in enumerate(loader):
        if step == len(loader) - 2:
            eventually(condition)


def leisurely(loader):
    """Ends with an epoch in which the trainer has had time to spare."""

    def waited():
        return loader.stats()["wait_fraction"]

    eventually(lambda: hold(loader, lambda: waited() < 0.25) or waited() < 0.5)


def with_head_start(loader):
    leisurely(loader)
    hold(loader, lambda: loader._head_start._kept)
    return loader


def fresh_ids(data, loader, **options):
    """What a new loader gives from this one's state."""
    fresh = Loader(data, loader.batch_size, shuffle=True, **options)
    fresh.load_state_dict(loader.state_dict())
    return ids(fresh)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_rows_are_those_of_a_loader_without_it(server, wide, mixed):
    data = Mixture([(wide, 2), (wide, 1)], rows_per_epoch=999) if mixed else wide
    ranks = {"rank": 1, "world_size": 8}
    loader = with_head_start(Loader(data, 7, shuffle=True, **ranks))
    eventually(lambda: not get(server, "/memory").json()["streams"])
    expected = fresh_ids(data, loader, **ranks)
    assert ids(loader) == expected
    assert loader.stats()["bytes"] >= len(expected) * 2**16


@pytest.mark.parametrize("change", ["epoch", "step", "seed", "batch_size", "weights"])
def test_it_is_not_used_for_other_rows(counting, change):
    def mixture(weight):
        return Mixture([(counting[100], weight), (counting[4096], 1)], rows_per_epoch=400)

    loader = with_head_start(Loader(mixture(1), 50, shuffle=True))
    state = loader.state_dict()
    if change == "epoch":
        loader.set_epoch(loader.epoch + 2)
    elif change == "step":
        loader.set_epoch(loader.epoch + 1, step=1)
    elif change == "batch_size":
        loader.rewind(batch_size=30)
    elif change == "seed":
        loader.load_state_dict(state | {"seed": 5})
    else:
        other = Loader(mixture(9), 50, shuffle=True)
        other.set_epoch(loader.epoch, step=len(other))
        loader.load_state_dict(other.state_dict())
    expected = fresh_ids(mixture(1), loader)
    assert ids(loader) == expected


def test_the_first_batch_needs_no_server(tmp_path):
    path = save(tmp_path / "rows.arrow", {"id": np.arange(1_000_000)})
    with serve(tmp_path, path, *FREE_PORTS) as server:
        loader = with_head_start(Loader(Dataset(server.address, timeout=5), 100_000))
        server.process.send_signal(signal.SIGSTOP)
        batches = iter(loader)
        seen = ids([next(batches)])
        server.process.send_signal(signal.SIGCONT)
        assert seen + ids(batches) == list(range(1_000_000))


def test_a_single_pass_or_an_empty_budget_gets_none(counting):
    once, frugal = Loader(counting[100], 10), Loader(counting[100], 10, prefetch_bytes=0)
    others = set(threading.enumerate())

    def has_prefetched_all():
        return "batchwire-prefetch" not in {t.name for t in set(threading.enumerate()) - others}

    hold(once, has_prefetched_all)
    assert once._head_start._kept is None
    for _ in range(2):
        leisurely(frugal)
        assert frugal._head_start._kept is None


def test_first_rows_far_above_the_mean_size_are_not_all_kept(tmp_path):
    values = [bytes(2**20 if row < 40 else 1) for row in range(100_000)]
    path = save(tmp_path / "rows.arrow", {"id": np.arange(100_000), "value": values})
    with serve(tmp_path, path, *FREE_PORTS) as server:
        loader = with_head_start(Loader(Dataset(server.address), 1000))
        assert sum(len(frame.body) for frame in loader._head_start._kept[3]) < 7 * 2**20
        assert ids(loader) == list(range(100_000))
