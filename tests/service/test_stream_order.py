"""The order of stream mode, with no server."""

import hashlib
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchwire_proto import hashing
from batchwire_proto.nesting import offsets_of
from batchwire_proto.order import permutation
from batchwire_proto.order.windowed import RangeMap, Windows
from batchwire_service.core.budget import Budget
from batchwire_service.tables.windowed.bitmap import Bitmap


def epoch_of(weights, counts, window, shuffle):
    plan = Windows(np.array(weights, np.int64), offsets_of(np.array(counts, int)), window, shuffle)
    windows = []
    for number, size in enumerate(np.diff(plan.starts).tolist()):
        places = np.arange(size)
        places = permutation.shuffled(size, plan.seed(number), 0)(places) if shuffle else places
        windows.append(plan.indices(number)(places).tolist())
    return windows


def as_documented(weights, counts, window, seed, epoch):
    key = hashing.keys("row groups", seed, epoch)
    share = math.ceil(sum(weights) / math.ceil(sum(weights) / window))
    before, members = 0, {}
    for group in permutation.Permutation(len(weights), key)(np.arange(len(weights))):
        rows = range(sum(counts[:group]), sum(counts[: group + 1]))
        members.setdefault(before // share, []).extend(rows)
        before += weights[group]
    windows = []
    for number, rows in enumerate(filter(None, members.values())):
        own = int.from_bytes(hashing.keys("window", seed, epoch, number)[:8], "little")
        windows.append(
            [sorted(rows)[i] for i in permutation.shuffled(len(rows), own, 0)(np.arange(len(rows)))]
        )
    return windows


@given(
    st.lists(st.tuples(st.integers(1, 500), st.integers(0, 9)), min_size=1, max_size=30),
    st.integers(1, 3000),
    st.integers(0, 2**64 - 1),
    st.integers(0, 5),
)
def test_each_row_comes_once_as_the_manual_says(groups, window, seed, epoch):
    weights, counts = zip(*groups, strict=True)
    windows = epoch_of(weights, counts, window, (seed, epoch))
    assert windows == as_documented(weights, counts, window, seed, epoch)
    assert sorted(row for rows in windows for row in rows) == list(range(sum(counts)))
    in_order = epoch_of(weights, counts, window, None)
    assert [row for rows in in_order for row in rows] == list(range(sum(counts)))


def test_the_order_of_many_large_groups_never_changes():
    weights = [1000 + group * 37 % 500 for group in range(5000)]
    windows = epoch_of(weights, [20] * 5000, 400_000, (7, 3))
    assert (len(windows), windows[0][:4]) == (16, [11684, 81730, 60609, 42308])
    assert hashlib.sha256(repr(windows).encode()).hexdigest()[:12] == "886bab2793f4"


def test_the_last_window_is_as_large_as_the_others():
    sizes = [len(rows) for rows in epoch_of([10] * 101, [1] * 101, 500, (0, 0))]
    assert sizes == [34, 34, 33]


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=200), max_size=6))
def test_a_bitmap_stands_in_for_the_kept_rows(chunks):
    starts = offsets_of(np.array([len(chunk) for chunk in chunks], int)).tolist()
    bitmap = Bitmap(starts[-1], zip(starts, map(np.array, chunks), strict=False), Budget(2**30))
    kept = np.flatnonzero([flag for chunk in chunks for flag in chunk])
    assert bitmap[np.arange(len(bitmap))].tolist() == kept.tolist()
    every = np.arange(starts[-1] + 1)
    assert bitmap.searchsorted(every).tolist() == kept.searchsorted(every).tolist()


@given(st.lists(st.integers(0, 40) | st.just(2**40), min_size=1, max_size=9), st.integers(0, 99))
def test_shifts_map_each_piece_to_its_target(gaps, first):
    starts = first + offsets_of(np.array(gaps))[:-1]
    targets = np.arange(len(gaps))[::-1] * 2**41
    for start, gap, target in zip(starts, gaps, targets, strict=True):
        within = np.array([*range(min(gap, 40)), gap - 1] if gap else [], int)
        assert RangeMap(starts, targets)(start + within).tolist() == (target + within).tolist()
