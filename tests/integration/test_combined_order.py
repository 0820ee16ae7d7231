"""Every feature keeps the whole order contract, alone and combined."""

import functools
import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Dataset, Mixture
from support.ranks import job, rows_of

SELECTED = {"filters": [("id", "not in", [3, 4, 50])], "split": (0.2, 0.9)}
GROUPED = {"group_by_length": "input_ids", "group_rows": 26}

CASES = {
    "filter": (lambda d: d("plain", filters=[("kind", "!=", "bee")]), {}),
    "split": (lambda d: d("plain", split=(0.0, 0.5)), {}),
    "grouped": (lambda d: d("plain"), GROUPED),
    "grouped in order": (lambda d: d("tokenized"), {**GROUPED, "shuffle": False}),
    "packed": (lambda d: d("packed"), {}),
    "augmented": (lambda d: d("images", augment=True), {}),
    "transformed": (lambda d: d("noisy", augment=True), {}),
    "mixed": (
        lambda d: Mixture([(d("plain"), 2), (d("few"), 1), (d("plain"), 0.5)], rows_per_epoch=40),
        {},
    ),
    "selected and packed": (lambda d: d("packed", **SELECTED), {}),
    "selected, grouped and transformed": (lambda d: d("noisy", augment=True, **SELECTED), GROUPED),
    "mixed, selected and grouped": (
        lambda d: Mixture([(d("plain", **SELECTED), 3), (d("few"), 2)]),
        GROUPED,
    ),
    "mixed and packed": (
        lambda d: Mixture([(d("packed", split=(0, 0.2)), 1), (d("packed"), 1)]),
        {},
    ),
    "mixed and augmented": (
        lambda d: Mixture(
            [(d("images", augment=True, split=(0, 0.1)), 1), (d("images", **SELECTED), 1)]
        ),
        {},
    ),
    "packed whole": (lambda d: d("whole"), {}),
    "mixed, selected and packed whole": (
        lambda d: Mixture([(d("whole", **SELECTED), 2), (d("whole"), 1)]),
        {},
    ),
    "streamed": (lambda d: d("streamed"), {}),
    "streamed in order and grouped": (lambda d: d("streamed"), {**GROUPED, "shuffle": False}),
    "streamed and augmented": (lambda d: d("streamed images", augment=True), {}),
    "streamed, selected, grouped and transformed": (
        lambda d: d("streamed noisy", augment=True, **SELECTED),
        GROUPED,
    ),
    "streamed and mixed": (
        lambda d: Mixture([(d("streamed", split=(0, 0.3)), 3), (d("few"), 1), (d("streamed"), 1)]),
        {},
    ),
}

# Stored states resume into these orders, so they may never change: the first row ids of epoch 1,
# and a hash of two whole epochs without their pixels.
VECTORS = {
    "filter": ([53, 12, 45, 20, 44], "7433dfb365f2"),
    "split": ([10, 51, 16, 50, 6], "10cbe9d496ac"),
    "grouped": ([46, 30, 57, 8, 41], "8705b355d1b5"),
    "grouped in order": ([3, 6, 2, 5, 1], "31880655798e"),
    "packed": ([35, 41, 8, 30, 13], "e0470887ce5e"),
    "augmented": ([35, 41, 8, 30, 13], "2c4ed2bfa575"),
    "transformed": ([35, 41, 8, 30, 13], "62576e16adda"),
    "mixed": ([2, 60, 49, 4, 32], "dc98deb2908f"),
    "selected and packed": ([35, 8, 30, 13, 29], "63d6d59385b1"),
    "selected, grouped and transformed": ([23, 41, 58, 12, 42], "c9d4849261da"),
    "mixed, selected and grouped": ([6, 53, 3, 60, 18], "1955d740d895"),
    "mixed and packed": ([39, 3, 1, 0, 8], "e8d1e3098014"),
    "mixed and augmented": ([55, 0, 5, 14, 16], "958b128c8853"),
    "packed whole": ([8, 13, 5, 6, 1], "d23c7fe2f749"),
    "mixed, selected and packed whole": ([12, 4, 14, 16, 0], "b98526af486a"),
    "streamed": ([16, 4, 7, 5, 9], "72be7deac53a"),
    "streamed in order and grouped": ([3, 2, 1, 0, 7], "55f4f3d76ff7"),
    "streamed and augmented": ([13, 5, 8, 6, 10], "335351163469"),
    "streamed, selected, grouped and transformed": ([5, 35, 9, 6, 18], "1a1e614de955"),
    "streamed and mixed": ([28, 40, 19, 0, 32], "83aeed87759b"),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, replicas):
    make, options = CASES[request.param]
    copies = [make(functools.partial(Dataset, server.address, row_ids=True)) for server in replicas]
    whole = job(copies[0], options, 1000, 1)
    return request.param, copies, options, rows_of(whole) + rows_of(whole)


@settings(max_examples=4)
@given(*[st.integers(1, 9), st.integers(1, 3)] * 2, st.data())
def test_any_size_any_stop_any_replica(case, batch, world, later_batch, later_world, data):
    _, (here, there), options, expected = case
    assert len(expected) == 2 * len(here) == 2 * len(there)
    first, second = job(here, options, batch, world), job(there, options, later_batch, later_world)
    assert {len(loader) for loader in first} == {-(-len(here) // (batch * world))}
    seen = rows_of(first, data.draw(st.integers(0, len(first[0]))))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    for loader in second:
        loader.load_state_dict(json.loads(state))
    while len(seen) < len(expected):
        seen += rows_of(second)
    assert seen == expected


def test_resume_and_batch_at_at_every_step(case):
    _, (here, _), options, expected = case
    (loader,), (other,) = job(here, options, 3, 1), job(here, options, 2, 1)
    for step, batch in enumerate(loader):
        assert loader.batch_at(step).equals(batch)
        other.load_state_dict(loader.state_dict())
        position = loader.state_dict()["position"]
        following = rows_of([other], 1)
        assert following == expected[position : position + len(following)]


def vector(expected):
    numbers = [
        [row.get(key) for key in ("row_id", "source_id", "seed", "input_ids")] for row in expected
    ]
    firsts = [row["row_id"] for row in expected[len(expected) // 2 :][:5]]
    return firsts, hashlib.sha256(json.dumps(numbers).encode()).hexdigest()[:12]


def test_the_order_never_changes(case):
    name, _, _, expected = case
    assert vector(expected) == VECTORS[name]
