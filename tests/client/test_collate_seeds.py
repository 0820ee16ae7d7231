"""A `collate_fn` with a parameter named `seeds`."""

import functools
import operator
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Loader, Mixture


def pairs(batch, seeds):
    assert (seeds.dtype, seeds.shape) == (np.uint64, (len(batch),))
    return list(zip(batch["id"].to_pylist(), seeds.tolist(), strict=True))


def job(data, batch_size, world_size=1, seed=5):
    options = {"shuffle": True, "seed": seed, "collate_fn": pairs, "world_size": world_size}
    return [Loader(data, batch_size, rank=rank, **options) for rank in range(world_size)]


def rows_of(loaders, steps=None):
    rows = []
    for batches in islice(zip(*loaders, strict=True), steps):
        for batch, loader in zip(batches, loaders, strict=True):
            rows += [] if loader.repeated else batch
    return rows


@settings(max_examples=12)
@given(st.booleans(), *[st.integers(1, 9), st.integers(1, 3)] * 2, st.integers(0, 9))
def test_seeds_do_not_depend_on_sizes_or_stops(counting, mix, batch, world, later, ranks, steps):
    data = Mixture([(counting[5], 3), (counting[17], 1)]) if mix else counting[23]
    whole, first, second = job(data, 99), job(data, batch, world), job(data, later, ranks, seed=0)
    expected = rows_of(whole) + rows_of(whole)
    seen = rows_of(first, steps)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    while len(seen) < len(expected):
        seen += rows_of(second)
    assert seen == expected
    assert job(data, 3)[0].batch_at(2, epoch=1) == expected[len(data) + 6 :][:3]
    everything = expected + rows_of(job(data, 99, seed=6))
    assert len({seed for _, seed in everything}) == len(everything)


def test_the_seeds_never_change(counting):
    batch = job(counting[100], 2)[0].batch_at(7, epoch=3)
    assert [seed for _, seed in batch] == [9872560397526559849, 14200326467693510338]


def given_seeds(batch, seeds=None):
    return seeds


class Collator:
    def __call__(self, batch, *, seeds):
        return seeds


@functools.wraps(given_seeds)
def passes_on(*arguments, **keywords):
    return given_seeds(*arguments, **keywords)


@functools.wraps(given_seeds)
def gives_its_own(batch):
    return given_seeds(batch, "own")


@pytest.mark.parametrize(
    "collate",
    [
        given_seeds,
        Collator(),
        passes_on,
        functools.partial(lambda scale, batch, seeds: seeds, 2),
        functools.partial(lambda batch, scale, seeds: seeds, scale=2),
    ],
)
def test_any_callable_may_ask(counting, collate):
    assert Loader(counting[5], 5, collate_fn=collate).batch_at(0).dtype == np.uint64


def test_a_torch_module_may_ask(counting):
    class Module(pytest.importorskip("torch").nn.Module):
        def forward(self, batch, seeds):
            return seeds

    assert Loader(counting[5], 5, collate_fn=Module()).batch_at(0).dtype == np.uint64


@pytest.mark.parametrize(
    ("collate", "expected"),
    [
        (functools.partial(given_seeds, seeds="own"), "own"),
        (functools.partial(given_seeds, seeds=None), None),
        (functools.partial(lambda seeds, batch: seeds, "own"), "own"),
        (lambda batch, seeds="own": seeds, "own"),
        (gives_its_own, "own"),
        (lambda batch, **keywords: keywords, {}),
        (lambda batch, **seeds: seeds, {}),
        (lambda seeds: len(seeds), 5),
        (operator.attrgetter("num_rows"), 5),
    ],
)
def test_a_function_that_does_not_ask_is_called_as_ever(counting, collate, expected):
    assert Loader(counting[5], 5, collate_fn=collate).batch_at(0) == expected
