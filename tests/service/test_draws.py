"""The arithmetic of `weights` and `balance`, against exact shares and against the manual."""

import hashlib
import math
import struct
from bisect import bisect_right
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire_proto.hashing import hash64
from batchwire_proto.order.draws import BalancedDraws, WeightedDraws
from batchwire_proto.order.permutation import Permutation

words = st.integers(0, 2**64 - 1)
weight = st.sampled_from([0, 1, 3, 0.1, 1e-3, 5e-324, 1.7e308]) | st.floats(0, 100)
weight_lists = st.lists(weight, min_size=1, max_size=60).filter(any)
class_lists = st.lists(st.integers(0, 6), min_size=1, max_size=60).map(
    lambda values: [list(dict.fromkeys(values)).index(value) for value in values]
)


def in_chunks(size):
    return lambda length: (slice(at, min(at + size, length)) for at in range(0, length, size))


def epochs(kind, values, chunk=2**16):
    values = np.array(values, np.float64 if kind is WeightedDraws else np.int32)
    draws = kind(np.arange(len(values), dtype=np.uint32), values, np.zeros, in_chunks(chunk))
    return lambda epoch, seed=0: draws(seed, epoch, np.arange(len(values)))


def counts(rows):
    return np.bincount(rows, minlength=len(rows))


def key(purpose, *numbers):
    packed = struct.pack(f"<{len(numbers)}Q", *numbers)
    return hashlib.sha256(f"batchwire/1/{purpose}".encode() + packed).digest()


def word(purpose, seed):
    return int.from_bytes(key(purpose, seed)[:8], "little")


def place(purpose, seed, epoch, size):
    return (word(purpose, seed) + epoch * 0x9E3779B97F4A7C15) % 2**64 * size // 2**64


def scattered(size):
    return Permutation(size, key("scatter"))(np.arange(size)).tolist()


def weighted_by_the_manual(weights, seed, epoch):
    size, shift = len(weights), 32 - math.frexp(max(weights))[1]
    shift += 62 - sum(math.ceil(math.ldexp(w, shift)) for w in weights).bit_length()
    shares = [math.floor(math.ldexp(w, shift)) for w in weights]
    step = sum(shares) // size
    certain = [row for row in range(size) for _ in range(shares[row] // step)]
    listed, line = [row for row in scattered(size) if shares[row] % step], []
    for number, start in enumerate(range(0, len(listed), 8)):
        first = int(hash64(key("rotate", seed, epoch), np.array([number]))[0]) % 8
        line += listed[start : start + 8][first:] + listed[start : start + 8][:first]
    ends = list(accumulate(shares[row] % step for row in line))
    teeth = (place("weights", seed, epoch, step) + j * step for j in range(size - len(certain)))
    return certain + [line[bisect_right(ends, tooth)] for tooth in teeth]


def balanced_by_the_manual(classes, seed, epoch):
    size, count, rows = len(classes), max(classes) + 1, []
    rings = [[row for row in scattered(size) if classes[row] == each] for each in range(count)]
    for draw in range(size):
        ring = rings[(word("classes", seed) + epoch * size + draw) % count]
        start = len(ring) * place("balance", seed, epoch, 2**32) // 2**32
        rows.append(ring[(start + draw // count) % len(ring)])
    return rows


@given(weight_lists, words, words, st.integers(1, 70))
def test_each_row_is_within_one_of_its_share(weights, seed, epoch, chunk):
    rows = epochs(WeightedDraws, weights, chunk)(epoch, seed)
    total = sum(map(Fraction, weights))
    for count, own in zip(counts(rows).tolist(), weights, strict=True):
        assert abs(count - len(weights) * Fraction(own) / total) < 1
    assert rows.tolist() == weighted_by_the_manual(weights, seed, epoch)


@given(class_lists, words, words, st.integers(1, 70))
def test_classes_and_their_rows_are_within_one_of_each_other(classes, seed, epoch, chunk):
    rows, labels = epochs(BalancedDraws, classes, chunk)(epoch, seed), np.array(classes)
    assert np.ptp(np.bincount(labels[rows], minlength=labels.max() + 1)) <= 1
    assert all(np.ptp(counts(rows)[labels == each]) <= 1 for each in set(classes))
    assert rows.tolist() == balanced_by_the_manual(classes, seed, epoch)


@pytest.mark.parametrize("rest", [1e-12, 1e-7, 1e-5])
def test_one_heavy_row_among_many_light_ones(rest):
    weights = np.append(1, np.full(200_000, rest))
    due = weights * len(weights) / weights.sum()
    assert np.abs(counts(epochs(WeightedDraws, weights)(3)) - due).max() < 1


def test_equal_weights_draw_each_row_once_in_order():
    assert epochs(WeightedDraws, [0.1] * 1000)(7).tolist() == list(range(1000))


def test_the_extra_draws_change_and_even_out():
    weights = np.tile([1, 3], 100)
    draw = epochs(WeightedDraws, weights)
    seen = np.array([counts(draw(epoch)) for epoch in range(300)])
    assert len(np.unique(seen, axis=0)) == len(seen)
    assert np.abs(seen.mean(0) - weights / 2).max() < 0.12
    assert counts(draw(0, seed=1)).tolist() != seen[0].tolist()


def test_rows_that_alternate_are_not_missed_together():
    draw = epochs(WeightedDraws, np.tile([1, 19], 5000))
    assert all(420 < counts(draw(epoch))[::2].sum() < 580 for epoch in range(20))


def test_a_large_class_is_seen_whole_within_a_few_epochs():
    labels = np.repeat([0, 1, 2], [900, 90, 10])
    seen = [epochs(BalancedDraws, labels)(epoch) for epoch in range(12)]
    assert len({counts(rows).tobytes() for rows in seen}) == len(seen)
    assert len(np.unique(seen[:5])) == len(labels)
    assert {int(np.bincount(labels[rows]).argmax()) for rows in seen[:3]} == {0, 1, 2}


@pytest.mark.parametrize(
    ("kind", "size", "expected"),
    [
        (WeightedDraws, 12, "3588df347a2e"),
        (WeightedDraws, 70_001, "963fb9c1f5a5"),
        (BalancedDraws, 12, "0dfff3044c10"),
        (BalancedDraws, 70_001, "dde4c919e2cd"),
    ],
)
def test_the_draws_never_change(kind, size, expected):
    index = np.arange(size)
    values = index * index % 11 / 7 if kind is WeightedDraws else np.minimum(index % 9, 3)
    rows = epochs(kind, values)(3, seed=5).astype("<i8")
    assert hashlib.sha256(rows.tobytes()).hexdigest()[:12] == expected
