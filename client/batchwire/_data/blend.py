"""Which source each position of a mixture draws from. Arithmetic only.

The sources are the leaves of a binary tree. Of the first n rows that reach a node, its left half
gets n times its share, rounded. So a source's count at any position has a closed form, and is off
its share by at most half a row for each level.

Loader states resume into this order, so **nothing computed here may ever change**.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchwire_proto.nesting import Indices

# Keeps every product within 64 bits.
_SCALE = 2**30


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    total = math.fsum(weights)
    return tuple(max(round(weight / total * _SCALE), int(weight > 0)) for weight in weights)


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
        counts = _counts(self.weights, np.array([rest]))
        sources = zip(self.base, self.weights, counts, strict=True)
        return [base + laps * weight + int(count[0]) for base, weight, count in sources]

    def used_by_each(self, indices: Indices) -> Iterator[Indices]:
        """Like `used`, for many indices: an array for one source after another."""
        laps, rest = np.divmod(indices - self.since, sum(self.weights))
        counts = _counts(self.weights, rest)
        for base, weight, count in zip(self.base, self.weights, counts, strict=True):
            yield base + laps * weight + count

    def slots(self, indices: Indices) -> list[Indices]:
        """For each source, which of `indices` draw from it."""
        rest, total = indices - self.since, sum(self.weights)
        # NumPy vectorises division by a constant, but not the remainder.
        rest -= rest // total * total
        return list(_slots(self.weights, rest, np.arange(len(indices))))


def _left(weights: Sequence[int], rows: Indices) -> Indices:
    total = sum(weights) or 1
    return (rows * sum(weights[: len(weights) // 2]) + total // 2) // total


def _counts(weights: Sequence[int], rows: Indices) -> Iterator[Indices]:
    if len(weights) == 1:
        yield rows
    else:
        left = _left(weights, rows)
        yield from _counts(weights[: len(weights) // 2], left)
        yield from _counts(weights[len(weights) // 2 :], rows - left)


def _slots(weights: Sequence[int], rows: Indices, slots: Indices) -> Iterator[Indices]:
    if len(weights) == 1:
        yield slots
    else:
        left = _left(weights, rows)
        goes_left = _left(weights, rows + 1) > left
        half = len(weights) // 2
        for part, counts, goes in (
            (weights[:half], left, goes_left),
            (weights[half:], rows - left, ~goes_left),
        ):
            # Several times quicker than indexing by an irregular mask.
            at = np.flatnonzero(goes)
            yield from _slots(part, counts.take(at), slots.take(at))
