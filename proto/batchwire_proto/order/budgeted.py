"""The rule that cuts a group of rows into batches of at most so many tokens.

Rows are sorted into classes of nearly equal length, and only the classes decide the batches'
shapes. So the same lengths always give the same number of batches, and a key decides which rows of
a class go into which.
"""

from typing import NamedTuple

import numpy as np

from batchwire_proto import hashing, nesting
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Indices
from batchwire_proto.order.grouped import MAX_GROUP_ROWS

MAX_TOKENS = 2**40
# A class has the sizes whose first seven bits agree, which a float32 shows without its last 17.
_DROPPED_BITS = 17
# Lengths fall or rise over at most so many batches. A longer sweep would tie length more closely to
# the step, and a shorter one would give the ranks of a step less similar batches.
_SWEEP_BATCHES = 64
_INDEX_BITS = (MAX_GROUP_ROWS - 1).bit_length()


class TokenBudget(NamedTuple):
    """What one batch may hold.

    Attributes:
        rows: The most rows.
        is_flat: A batch takes the sum of its rows' sizes. Otherwise each is padded to the largest.
        max_length: A longer row is cut to this length.
        multiple: A padded batch is widened to a multiple of this.
    """

    tokens: int
    rows: int = MAX_GROUP_ROWS
    is_flat: bool = False
    max_length: int = MAX_TOKENS
    multiple: int = 1

    def sizes(self, lengths: Indices) -> Indices:
        """The tokens that rows of these lengths count for. An empty row counts for one."""
        sizes = np.clip(lengths, 1, self.max_length)
        return sizes if self.multiple == 1 else -(-sizes // self.multiple) * self.multiple


def count(lengths: Indices, budget: TokenBudget) -> int:
    """How many batches `cut` makes of rows of these lengths, whatever its key."""
    _, sizes, counts = _classes(lengths, budget)
    return int(_batch_of_each(sizes, counts, budget).max()) + 1


def cut(lengths: Indices, budget: TokenBudget, key: bytes) -> tuple[Indices, Indices]:
    """The rows' indices in the order in which they are served, and the rows of each batch."""
    classes, sizes, counts = _classes(lengths, budget)
    batches = _batch_of_each(sizes, counts, budget)
    if not budget.is_flat:
        # Classes of which a batch holds equally many rows can trade rows at no cost.
        classes = np.unique(budget.tokens // sizes, return_inverse=True)[1].take(classes)
    ties = hashing.hash64(key, np.arange(len(lengths))) >> np.uint64(64 - _INDEX_BITS)
    longest_first = _argsort(classes << _INDEX_BITS | ties.view(np.int64))
    steps = _in_sweeps(int(batches.max()) + 1, key).take(batches)
    return longest_first.take(_argsort(steps)), np.bincount(steps)


def _classes(lengths: Indices, budget: TokenBudget) -> tuple[Indices, Indices, Indices]:
    """Each row's class, and each class's largest size and its rows. Class 0 has the largest."""
    sizes = budget.sizes(lengths)
    if sizes.max() > budget.tokens:
        raise OptionError(f"A row of {sizes.max():,} tokens exceeds max_tokens={budget.tokens}.")
    codes = (sizes.astype(np.float32).view(np.int32) >> _DROPPED_BITS).astype(np.int64)
    codes = codes.max() - codes
    counts = np.bincount(codes)
    largest, is_used = np.zeros(len(counts), np.int64), counts > 0
    np.maximum.at(largest, codes, sizes)
    return (is_used.cumsum() - 1).take(codes), largest[is_used], counts[is_used]


def _batch_of_each(sizes: Indices, counts: Indices, budget: TokenBudget) -> Indices:
    """The batch of each row, largest first, given the size and the rows of each class."""
    if not budget.is_flat:
        return _padded(sizes, counts, budget)
    sizes = sizes.repeat(counts)
    batches, left, first = np.empty_like(sizes), np.arange(len(sizes)), 0
    while len(left):
        found = _levelled(sizes[left], budget)
        batches[left] = first + found
        left, first = left[found < 0], first + int(found.max()) + 1
    return batches


def _padded(sizes: Indices, counts: Indices, budget: TokenBudget) -> Indices:
    """Gives each batch the largest row that is left, and as many of the next as fit beside it."""
    capacities = np.minimum(budget.tokens // sizes, min(budget.rows, counts.sum()))
    taken, repeats = 0, []
    for capacity, end in zip(capacities.tolist(), counts.cumsum().tolist(), strict=True):
        repeats.append(max(0, -((taken - end) // capacity)))
        taken += repeats[-1] * capacity
    rows = capacities.repeat(repeats)
    return np.arange(len(rows)).repeat(rows)[: counts.sum()]


def _levelled(sizes: Indices, budget: TokenBudget) -> Indices:
    """Deals falling sizes to the emptiest of the fewest batches that might hold them all.

    Each batch gets some long rows and some short. A row that finds no room gets -1.
    """
    total = max(-(-int(sizes.sum()) // budget.tokens), -(-len(sizes) // budget.rows))
    room, places = np.full(total, budget.tokens), np.full(total, budget.rows)
    batches, rising, at = np.full(len(sizes), -1), -sizes, 0
    while True:
        most = int(room.max())
        if (at := max(at, int(rising.searchsorted(-most)))) == len(sizes):
            return batches
        size, left = int(sizes[at]), len(sizes) - at
        # While there is much room, a batch takes many rows in one round.
        each = max(1, most // (4 * size))
        takers = np.flatnonzero(room >= max(size, most - each * size + 1))[:left]
        each = min(each, left // len(takers), int(places[takers].min()))
        dealt = slice(at, at := at + each * len(takers))
        batches[dealt] = np.tile(takers, each)
        places[takers] -= each
        room[takers] -= sizes[dealt].reshape(each, -1).sum(0)
        room[takers[places[takers] == 0]] = 0


def _in_sweeps(batches: int, key: bytes) -> Indices:
    """The place of each batch, when they are dealt in turn to sweeps that go down and up."""
    sweeps = 4 * -(-batches // (4 * _SWEEP_BATCHES))
    numbers, (turn, flipped) = np.arange(batches), np.frombuffer(key, "<u4", 2, 8).tolist()
    sweep = (numbers + turn) % sweeps
    rows = np.bincount(sweep, minlength=sweeps)
    depth = np.where((sweep + flipped) % 2, rows[sweep] - 1 - numbers // sweeps, numbers // sweeps)
    places: Indices = nesting.offsets_of(rows)[sweep] + depth
    return places


def _argsort(keys: Indices) -> Indices:
    """A stable argsort. One sort of numbers that hold the indices too is several times quicker."""
    return np.sort(keys << _INDEX_BITS | np.arange(len(keys))) & (MAX_GROUP_ROWS - 1)
