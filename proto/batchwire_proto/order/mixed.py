"""The plan of a mixture, which draws from the plans of its sources in a fixed rhythm.

The sources are the leaves of a binary tree. Of the first n rows that reach a node, its left half
gets n times its share, rounded. So a source's count at any position has a closed form, and is off
its share by at most half a row for each level.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks, Plan

# Keeps every product within 64 bits.
_SCALE = 2**30


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """The weights as integers with a sum of about `_SCALE`. None that is positive becomes 0."""
    total = math.fsum(weights)
    return tuple(max(round(weight / total * _SCALE), int(weight > 0)) for weight in weights)


def are_whole(weights: Sequence[int]) -> bool:
    """Whether `whole_weights` may have given these."""
    return abs(sum(weights) - _SCALE) <= len(weights)


@dataclass(frozen=True)
class Blend:
    """The rhythm in which a mixture draws from its sources.

    `weights` have held since row `since` of the whole run, when `base` rows had been used.
    """

    weights: tuple[int, ...]
    since: int
    base: tuple[int, ...]

    def used(self, index: int) -> list[int]:
        """The rows that each source has given before row `index` of the whole run."""
        laps, rest = divmod(index - self.since, sum(self.weights))
        sources = zip(self.base, self.weights, _counts(self.weights, rest), strict=True)
        return [base + laps * weight + count for base, weight, count in sources]

    def deal(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Deals rows out: each source, its slots in `indices`, and the positions in its plan."""
        total = sum(self.weights)
        # NumPy vectorises division by a constant, but not the remainder.
        laps = (indices - self.since) // total
        rest, slots = indices - self.since - laps * total, np.arange(len(indices))
        for source, own, counts in _dealt(self.weights, 0, rest, slots):
            yield source, own, self.base[source] + laps.take(own) * self.weights[source] + counts


@dataclass(frozen=True)
class Mixed:
    """Maps positions in the whole run to the rows of `plans`, each of which runs through epochs.

    Attributes:
        with_epochs: Give the picks' laps and places too.
    """

    blend: Blend
    plans: Sequence[Plan]
    with_epochs: bool

    def __call__(self, positions: Indices) -> Picks:
        indices, sources = np.empty((2, len(positions)), np.int64)
        laps, places = np.zeros((2, len(positions)), np.int64) if self.with_epochs else (None, None)
        for source, slots, own in self.blend.deal(positions):
            picks = self.plans[source](own)
            indices[slots], sources[slots] = picks.indices, source
            for whole, part in (laps, picks.laps), (places, picks.places):
                if whole is not None and part is not None:
                    whole[slots] = part
        return Picks(indices, laps, places, sources)


def _counts(weights: Sequence[int], rows: int) -> Iterator[int]:
    """How many of the first `rows` that reach a node go to each source under it."""
    if len(weights) == 1:
        yield rows
    else:
        half, total = len(weights) // 2, sum(weights) or 1
        left = (rows * sum(weights[:half]) + total // 2) // total
        yield from _counts(weights[:half], left)
        yield from _counts(weights[half:], rows - left)


def _dealt(
    weights: Sequence[int], first: int, rows: Indices, slots: Indices
) -> Iterator[tuple[int, Indices, Indices]]:
    """Passes rows down from a node, whose sources begin at `first`. `rows` count those before."""
    if len(weights) == 1:
        yield first, slots, rows
        return
    half, total = len(weights) // 2, sum(weights)
    share = sum(weights[:half])
    scaled = rows * share + total // 2
    left = scaled // total
    goes_left = scaled - left * total >= total - share
    for part, number, counts, goes in (
        (weights[:half], first, left, goes_left),
        (weights[half:], first + half, rows - left, ~goes_left),
    ):
        # Several times quicker than indexing by an irregular mask.
        if len(at := np.flatnonzero(goes)):
            yield from _dealt(part, number, counts.take(at), slots.take(at))
