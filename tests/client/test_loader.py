"""Epochs, ranks and resuming, through a real server."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import BatchwireError, Dataset, Loader
from batchwire_proto.order.permutation import shuffled
from conftest import SIZES
from support.rows import ids


def order(rows, seed=0, epoch=0):
    return shuffled(rows, seed, epoch)(np.arange(rows)).tolist()


def job(dataset, batch_size, world_size, **options):
    return [
        Loader(
            dataset, batch_size, rank=rank, world_size=world_size, **{"shuffle": True, **options}
        )
        for rank in range(world_size)
    ]


def joined(loaders, steps=None):
    """The rows of all ranks, step by step, without the repeated ones."""
    rows = []
    for batches in islice(zip(*loaders, strict=True), steps):
        rows += ids(b for b, loader in zip(batches, loaders, strict=True) if not loader.repeated)
    return rows


def resumed(loader, **options):
    fresh = Loader(loader.dataset, loader.batch_size, **{"shuffle": True, **options})
    fresh.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return fresh


@pytest.mark.parametrize("rows", SIZES)
@settings(max_examples=8)
@given(st.integers(1, 9) | st.integers(1, 9000), st.integers(1, 5), st.booleans(), st.booleans())
def test_every_row_arrives_once(counting, rows, batch_size, world_size, shuffle, drop_last):
    loaders = job(
        counting[rows], batch_size, world_size, shuffle=shuffle, drop_last=drop_last, seed=3
    )
    kept = rows - rows % (batch_size * world_size) if drop_last else rows
    assert joined(loaders) == (order(rows, 3) if shuffle else list(range(rows)))[:kept]
    assert {len(loader) for loader in loaders} == {-(-kept // (batch_size * world_size))}


@settings(max_examples=10)
@given(st.sampled_from([1, 5, 16, 17, 23]), *[st.integers(1, 4)] * 4)
def test_resume_at_every_stop_at_any_size(counting, rows, batch, world, later_batch, later_world):
    for stop in range(len(job(counting[rows], batch, world)[0]) + 1):
        first = job(counting[rows], batch, world, seed=9)
        seen = joined(first, stop)
        state = first[0].state_dict()
        assert all(loader.state_dict() == state for loader in first)
        second = job(counting[rows], later_batch, later_world)
        for loader in second:
            loader.load_state_dict(state)
        while len(seen) < 2 * rows:
            seen += joined(second)
        assert seen == order(rows, 9, 0) + order(rows, 9, 1)


def test_save_resume_save_resume(counting):
    loader, seen = Loader(counting[100], 7, shuffle=True), []
    for steps in (3, 0, 4, None):
        seen += ids(islice(loader, steps))
        loader = resumed(resumed(loader))
    assert seen == order(100)


def test_five_rows_take_two_steps_on_both_ranks(counting):
    seen = [
        [(batch["id"].tolist(), loader.repeated) for batch in loader]
        for loader in job(counting[5], 2, 2, shuffle=False)
    ]
    assert seen == [[([0, 1], False), ([4], False)], [([2, 3], False), ([4], True)]]


def test_an_epoch_begins_at_the_first_next(counting):
    loader = Loader(counting[100], 10, shuffle=True)
    before = loader.state_dict()
    iter(loader), iter(loader)
    assert loader.state_dict() == before
    batches = iter(loader)
    loader.set_epoch(4)
    assert ids(batches) == order(100, epoch=4)
    for _ in loader:
        break
    assert (loader.epoch, loader.state_dict()["position"]) == (5, 10)
    assert ids(loader) == order(100, epoch=6)


def test_set_epoch_keeps_only_the_loaded_epochs_position(counting):
    loader = Loader(counting[100], 10, shuffle=True)
    loader.set_epoch(2, step=3)
    same, other = resumed(loader), resumed(loader)
    same.set_epoch(2)
    other.set_epoch(1)
    assert ids(same) == ids(loader) == order(100, epoch=2)[30:]
    assert ids(other) == order(100, epoch=1)
    same.set_epoch(2)
    assert ids(same) == order(100, epoch=2)


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_state_after_the_last_batch(counting, drop_last):
    loader = Loader(counting[23], 10, shuffle=True, drop_last=drop_last)
    ids(islice(loader, len(loader)))
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 23)
    assert ids(resumed(loader)) == order(23, epoch=1)
    named = resumed(loader)
    named.set_epoch(0)
    assert ids(named) == []
    assert ids(named) == order(23, epoch=1)


def test_a_state_loaded_inside_the_loop_rolls_it_back(counting):
    loader, seen = Loader(counting[5], 1), []
    for batch in loader:
        seen += batch["id"].tolist()
        if len(seen) == 2:
            state = loader.state_dict()
        if len(seen) == 4:
            loader.load_state_dict(state)
    assert seen == [0, 1, 2, 3, 2, 3, 4]


def test_a_state_of_version_1_still_loads(counting):
    stored = {
        "version": 1,
        "fingerprint": "9c3c86c77c316208811c8efcd6fe7741",
        "selection": {"shuffle": True},
        "seed": 5,
        "epoch": 2,
        "position": 94,
    }
    loader = Loader(counting[100], 4, shuffle=True)
    loader.load_state_dict(stored)
    assert loader.state_dict() == stored | {"fingerprint": counting[100].fingerprint}
    assert ids(loader) == [25, 87, 6, 59, 20, 49]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, which is newer"),
        ({"fingerprint": "abc"}, "other data: its fingerprint is abc"),
        ({"selection": {"shuffle": True}}, "shuffle=True.*shuffle=False"),
        ({"selection": {"shuffle": False, "split": [0, 0.5]}}, "split="),
        ({"position": 101}, "position must be an integer from 0 to 100"),
        ({"seed": "1"}, "seed"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(counting, change, message):
    loader = Loader(counting[100], 4)
    before = loader.state_dict()
    with pytest.raises(BatchwireError, match=message):
        loader.load_state_dict({**before, "epoch": 3, **change})
    assert loader.state_dict() == before


def test_batch_at_gives_any_step_and_moves_nothing(counting):
    loader = Loader(counting[23], 3, shuffle=True, rank=1, world_size=2)
    loader.set_epoch(6)
    for step, batch in enumerate(loader):
        state = loader.state_dict()
        assert ids([loader.batch_at(step)]) == ids([batch])
        assert ids([loader.batch_at(0, epoch=1)]) == order(23, epoch=1)[3:6]
        assert loader.state_dict() == state
    with pytest.raises(BatchwireError, match="step must be an integer from 0 to 3"):
        loader.batch_at(4)


def test_ranks_come_from_the_environment_unless_given(counting, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(Loader(counting[16], 4)) == [4, 5, 6, 7, 12, 13, 14, 15]
    assert ids(Loader(counting[5], 4, world_size=1)) == [0, 1, 2, 3, 4]
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(BatchwireError, match="RANK must be an integer"):
        Loader(counting[5], 4)


def test_an_overtaken_iterator_says_so(counting):
    loader = Loader(counting[100], 10)
    old = iter(loader)
    next(old)
    new = iter(loader)
    next(new)
    with pytest.raises(BatchwireError, match="another pass"):
        next(old)
    assert ids(new) == list(range(10, 100))


def test_columns_and_row_ids(server):
    dataset = Dataset(server.address, "wide", columns=["image"], row_ids=True)
    batch = Loader(dataset, 5, shuffle=True).batch_at(1)
    assert list(batch) == dataset.schema.names == ["image", "row_id"]
    assert batch["row_id"].tolist() == batch["image"][:, 9].tolist() == order(3200)[5:10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer of at least 1, not 0"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"collate_fn": "pad"}, "collate_fn"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "device='auto'"),
        ({"pin_memory": "yes"}, "pin_memory"),
        ({"prefetch_bytes": "1GiB"}, "prefetch_bytes"),
    ],
)
def test_a_bad_argument_is_named(counting, options, message):
    with pytest.raises(BatchwireError, match=message):
        Loader(counting[5], **{"batch_size": 2, **options})
