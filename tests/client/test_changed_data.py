"""`load_state_dict(state, strict=False)`."""

import copy
import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import BatchwireError, Dataset, Loader, Mixture
from support.rows import as_is, ids


@pytest.fixture(scope="module")
def data(server):
    return {n: Dataset(server.address, f"n{n}", row_ids=True) for n in (0, 5, 16, 17, 23, 100)}


def loader_of(source, **options):
    return Loader(source, 4, **{"shuffle": True, "seed": 3, "collate_fn": as_is, **options})


def mixed(data, sizes, rows=None, **options):
    return loader_of(Mixture([(data[n], 1) for n in sizes], rows_per_epoch=rows), **options)


def after(loader, steps, epoch=0):
    loader.set_epoch(epoch)
    list(islice(loader, steps))
    return json.loads(json.dumps(loader.state_dict()))


def place(loader):
    return loader.epoch, loader.state_dict()["position"]


def by_source(batches, count):
    pairs = [pair for b in batches for pair in zip(ids([b], "source_id"), ids([b]), strict=True)]
    return [[row for source, row in pairs if source == index] for index in range(count)]


def test_unchanged_data_resumes_exactly_and_quietly(data, caplog):
    for make in (lambda: loader_of(data[23]), lambda: mixed(data, [5, 23])):
        loader = make()
        loader.load_state_dict(after(make(), 2), strict=False)
        assert ids(loader) == ids(make())[8:]
    assert not caplog.text


@pytest.mark.parametrize(("steps", "epoch"), [(0, 2), (1, 3), (10, 3), (25, 3)])
@pytest.mark.parametrize("size", [17, 100])
def test_a_changed_dataset_begins_its_next_epoch(data, caplog, size, steps, epoch):
    state = after(loader_of(data[100 if size == 17 else 23]), steps, 2)
    loader, fresh = loader_of(data[size], seed=0), loader_of(data[size])
    with pytest.raises(BatchwireError, match=r"other data.*strict=False"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert place(loader) == (epoch, 0)
    assert "other data" in caplog.text
    assert f"start of epoch {epoch}" in caplog.text
    fresh.set_epoch(epoch)
    assert ids(loader) == ids(fresh)


def test_a_changed_selection_does_too(server, data, caplog):
    state = after(loader_of(data[100]), 3)
    for loader in (
        loader_of(data[100], shuffle=False),
        loader_of(Dataset(server.address, "n100", split=(0, 0.5))),
        loader_of(Dataset(server.address, "n100", weights="id")),
    ):
        with pytest.raises(BatchwireError, match=r"another selection.*strict=False"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        assert place(loader) == (1, 0)
    assert caplog.text.count("another selection") == 3


@pytest.mark.parametrize("make", [lambda d, n: loader_of(d[n]), lambda d, n: mixed(d, [5, n])])
def test_a_loop_over_epochs_repeats_none(data, make):
    state, runs = after(make(data, 16), 2, 1), []
    for first in (lambda loader: loader.epoch, lambda _: state["epoch"]):
        loader, seen = make(data, 23), []
        loader.load_state_dict(state, strict=False)
        for epoch in range(first(loader), 4):
            loader.set_epoch(epoch)
            seen += ids(loader)
        runs.append(seen)
    assert runs[0] == runs[1]
    assert len(runs[0]) == 2 * len(loader.dataset)


def test_a_grown_mixture_says_what_it_did(data, caplog):
    state = after(mixed(data, [5, 16, 100], 60), 3, 1)
    loader = mixed(data, [17, 100, 5, 23], 60)
    with pytest.raises(BatchwireError, match=r"3 datasets, not 4.*strict=False"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert place(loader) == (1, 12)
    assert [source["used"] for source in loader.state_dict()["sources"]] == [0, 24, 24, 0]
    assert caplog.messages == [
        "The state is from a mixture of 3 datasets, not 4. The mixture goes on from row 12 of "
        "epoch 1. Sources that keep their places: 1 ('n100') after 24 rows, 2 ('n5') after 24 "
        "rows. Sources that are new or changed, and start: 0 ('n17'), 3 ('n23'). Sources of the "
        "state that are gone or changed: 1."
    ]


@pytest.mark.parametrize("damage", [{"sources": []}, {"weights_since": "soon"}])
def test_a_damaged_state_is_not_taken_for_a_changed_mixture(data, damage):
    state = after(mixed(data, [5, 16], 60), 3, 1) | damage
    with pytest.raises(BatchwireError, match=f"state's {next(iter(damage))}"):
        mixed(data, [17, 5, 16], 60).load_state_dict(state, strict=False)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from([5, 16, 17]), min_size=1, max_size=4),
            st.sampled_from([None, 30]),
            st.integers(0, 9),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_sources_may_come_go_move_and_double(data, legs):
    """Every source that stays gives whole passes, each row once, across all the changes."""
    state, histories, everything = None, {}, []
    for sizes, rows, steps in legs:
        loader, strict = mixed(data, sizes, rows), mixed(data, sizes, rows, seed=9)
        if state:
            loader.load_state_dict(state, strict=False)
        strict.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        batches = list(islice(loader, steps))
        assert batches == list(islice(strict, steps))
        names = [(size, sizes[:index].count(size)) for index, size in enumerate(sizes)]
        everything += [(name[0], histories.setdefault(name, [])) for name in names]
        histories = {name: histories[name] for name in names}
        for name, own in zip(names, by_source(batches, len(sizes)), strict=True):
            histories[name] += own
        state = loader.state_dict()
        assert [s["used"] for s in state["sources"]] == [len(histories[name]) for name in names]
    for size, rows in everything:
        laps = [rows[start : start + size] for start in range(0, len(rows), size)]
        assert all(len(set(lap)) == len(lap) for lap in laps)


def test_a_source_that_moves_keeps_its_shuffle_and_a_twin_gets_another(data):
    unbroken = by_source(mixed(data, [5, 100], 200), 2)[1]
    loader = mixed(data, [100, 100], 200)
    loader.load_state_dict(after(mixed(data, [5, 100], 200), 5), strict=False)
    state = loader.state_dict()
    earlier = loader.state_dict()
    for source, number in zip(earlier["sources"], [1, 2], strict=True):
        source["fingerprint"], mark = source["fingerprint"].split("#")
        assert mark == str(number)
        source["selection"] = {"shuffled_as": number}
    loader = mixed(data, [100, 100], 200)
    loader.load_state_dict(earlier)
    assert loader.state_dict() == state
    moved, twin = by_source(loader, 2)
    assert moved == unbroken[10:]
    assert twin != unbroken[:90]


def test_a_source_that_is_added_last_leaves_a_state_in_the_released_form(data):
    loader = mixed(data, [5, 16, 17])
    loader.load_state_dict(after(mixed(data, [5, 16]), 2), strict=False)
    assert place(loader) == (1, 0)
    assert [(s["selection"], s["used"]) for s in loader.state_dict()["sources"]] == [
        ({}, 4),
        ({}, 4),
        ({}, 0),
    ]


def test_in_another_order_each_source_begins_its_next_pass(data):
    sources = Mixture([(data[5], 1), (data[23], 1), (data[0], 0)])
    loader = loader_of(sources, shuffle=False)
    loader.load_state_dict(after(loader_of(sources), 3), strict=False)
    assert [source["used"] for source in loader.state_dict()["sources"]] == [10, 23, 0]


def test_a_dataset_keeps_its_place_when_it_joins_a_mixture(data):
    alone, loader = loader_of(data[23]), mixed(data, [5, 23], 30)
    loader.load_state_dict(after(alone, 2, 1), strict=False)
    alone.set_epoch(1)
    assert by_source(loader, 2)[1] == ids(alone)[8:]
    alone.load_state_dict(loader.state_dict(), strict=False)
    assert place(alone) == (3, 0)


@pytest.mark.parametrize("of_mixture", [False, True])
@pytest.mark.parametrize("into_mixture", [False, True])
def test_a_malformed_state_is_still_refused(data, of_mixture, into_mixture):
    good = after(mixed(data, [5, 16]) if of_mixture else loader_of(data[16]), 2)
    loader = mixed(data, [5, 23]) if into_mixture else loader_of(data[23])
    before = loader.state_dict()
    paths = [(key,) for key in ("version", "fingerprint", "selection", "seed", "epoch", "position")]
    if of_mixture and into_mixture:
        paths += [("sources",), ("selection", "rows_per_epoch")]
        keys = ("fingerprint", "selection", "used")
        paths += [("sources", index, key) for index in (0, 1) for key in keys]
    for *parents, key in paths:
        for value in ("missing", None, -1, 1.5, 10**5000, np.arange(3), {1: 2}):
            state = holder = copy.deepcopy(good)
            for parent in parents:
                holder = holder[parent]
            holder[key] = value
            if isinstance(value, str):
                del holder[key]
            with pytest.raises(BatchwireError, match=key):
                loader.load_state_dict(state, strict=False)
    for change in ({"epoch": 2**63 - 1}, {"version": 2}):
        with pytest.raises(BatchwireError, match=next(iter(change))):
            loader.load_state_dict(good | change, strict=False)
    with pytest.raises(BatchwireError, match="strict must be True or False"):
        loader.load_state_dict(good, strict="no")
    assert loader.state_dict() == before
