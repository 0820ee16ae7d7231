"""The arithmetic of the order, with no server."""

import hashlib
import math
import struct

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from batchwire_proto import steps
from batchwire_proto.order.permutation import shuffled
from batchwire_proto.steps import Runs, Steps

powers = st.integers(0, 17).flatmap(lambda k: st.sampled_from([2**k - 1, 2**k, 2**k + 1]))
seeds = st.integers(0, 2**64 - 1)


def epoch_of(rows, seed=0, epoch=0):
    return shuffled(rows, seed, epoch)(np.arange(rows))


def positions(runs):
    return [
        r.start + i * r.stride + j for r in runs for i in range(r.repeats) for j in range(r.length)
    ]


@given(powers | st.integers(0, 50_000), seeds, seeds)
@example(0, 0, 0)
@example(1, 0, 0)
def test_a_shuffle_holds_every_row_once(rows, seed, epoch):
    assert np.array_equal(np.sort(epoch_of(rows, seed, epoch)), np.arange(rows))


@pytest.mark.parametrize(
    ("rows", "seed", "epoch", "first"),
    [
        (10, 0, 0, [4, 1, 0, 7, 5, 9, 3, 6, 8, 2]),
        (10, 0, 1, [8, 6, 2, 4, 7, 5, 9, 3, 0, 1]),
        (10, 1, 0, [2, 7, 1, 6, 8, 5, 4, 9, 0, 3]),
        (4096, 0, 0, [2773, 3436, 441, 707, 673, 3020]),
        (4097, 0, 0, [3227, 3407, 3600, 3313, 339, 2178]),
        (1000000, 42, 7, [219539, 475632, 821863, 294299, 984981, 985086]),
        (
            1099511627777,
            18446744073709551615,
            9223372036854775807,
            [466214768415, 59583269255, 24046414882],
        ),
    ],
)
def test_the_order_of_version_1_never_changes(rows, seed, epoch, first):
    assert shuffled(rows, seed, epoch)(np.arange(len(first))).tolist() == first


def test_a_whole_epoch_of_version_1_never_changes():
    digest = hashlib.sha256(epoch_of(100_003, 7, 3).astype("<i8").tobytes()).hexdigest()
    assert digest == "d0818354ca209b3021bfc8f28faf5a49cf2a205e37799b5a9aab597213b902f8"


def as_documented(rows, seed, epoch, position):
    """docs/reference/orders.md, in plain integers."""
    key = hashlib.sha256(b"batchwire/1/shuffle" + struct.pack("<QQ", seed, epoch)).digest()

    def splitmix(i):
        x = ((i + 1) * 0x9E3779B97F4A7C15 + int.from_bytes(key[:8], "little")) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def scramble(x, k):
        x = (x ^ k) * 0x9E3779B1 % 2**32
        x = (x ^ x >> 15) * 0x85EBCA6B % 2**32
        return (x ^ x >> 13) * 0xC2B2AE35 % 2**32

    if rows <= 4096:
        return sorted(range(rows), key=splitmix)[position]
    bits, k = (rows - 1).bit_length() // 2, struct.unpack("<8I", key)
    lines, (high, low) = -(-rows // 2**bits), divmod(position, 2**bits)
    while True:
        for i in (0, 2, 4, 6):
            low ^= scramble(high, k[i]) >> 32 - bits
            high = (high + (scramble(low, k[i + 1]) >> 1)) % lines
        if (row := high * 2**bits + low) < rows:
            return row


@given(st.integers(1, 9000) | st.integers(1, 2**60), seeds, seeds, st.data())
def test_the_order_is_the_documented_one(rows, seed, epoch, data):
    position = data.draw(st.integers(0, rows - 1))
    found = shuffled(rows, seed, epoch)(np.array([position]))[0]
    assert found == as_documented(rows, seed, epoch, position)


@pytest.mark.parametrize("rows", [4000, 4100, 65_540, 1_000_000])
def test_sorted_labels_mix_like_a_uniform_shuffle(rows):
    """The class counts of batches, and the gaps between neighbours, against NumPy's shuffle."""

    def statistics(order):
        labels = (order * 10 // rows)[: rows // 100 * 100].reshape(-1, 100)
        counts = (labels[:, :, None] == np.arange(10)).sum(axis=1)
        return ((counts - 10) ** 2).sum(axis=1), np.diff(order)[:20_000]

    epochs = range(max(1, 400_000 // rows))
    ours = [statistics(epoch_of(rows, 0, epoch)) for epoch in epochs]
    uniform = [statistics(np.random.default_rng(epoch).permutation(rows)) for epoch in epochs]
    for a, b in zip(zip(*ours, strict=True), zip(*uniform, strict=True), strict=True):
        assert stats.ks_2samp(np.concatenate(a), np.concatenate(b)).pvalue > 0.001


def test_every_arrangement_of_few_rows_is_as_likely():
    _, counts = np.unique(
        [epoch_of(4, 0, epoch) for epoch in range(2400)], axis=0, return_counts=True
    )
    assert len(counts) == math.factorial(4)
    assert stats.chisquare(counts).pvalue > 0.001


def test_seed_and_epoch_are_not_interchangeable():
    a, b = epoch_of(50_000, 0, 1), epoch_of(50_000, 1, 0)
    assert np.count_nonzero(a == b) < 10
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.02


@given(st.integers(0, 300), st.integers(1, 40), st.integers(1, 9), st.booleans(), st.data())
def test_the_ranks_share_every_position_once(rows, batch_size, world_size, drop_last, data):
    start = data.draw(st.integers(0, rows))
    ranks = [Steps(rows, batch_size, r, world_size, drop_last, start) for r in range(world_size)]
    assert len({len(rank) for rank in ranks}) == 1
    joined = []
    for step in range(len(ranks[0])):
        runs = [rank.run(step) for rank in ranks]
        assert max(run.length for run in runs) - min(run.length for run in runs) <= 1
        last = step == len(ranks[0]) - 1
        joined += positions(
            run for run, r in zip(runs, ranks, strict=True) if not (last and r.repeats_last)
        )
    dropped = (rows - start) % (batch_size * world_size) if drop_last else 0
    assert joined == list(range(start, rows - dropped))
    for rank in ranks:
        assert positions(rank.runs()) == positions(map(rank.run, range(len(rank))))


small = st.integers(1, 6)


@given(st.lists(st.builds(Runs, small, small, small, small), max_size=4), st.integers(0, 100))
def test_skipping_rows_leaves_exactly_the_rest(runs, rows):
    assert positions(steps.skip(runs, rows)) == positions(runs)[rows:]
