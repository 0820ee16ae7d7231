"""Which positions of an epoch a rank takes at each step. Arithmetic only."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import joined


class Runs(NamedTuple):
    """`repeats` runs of `length` positions, `stride` apart."""

    start: int
    length: int
    stride: int = 0
    repeats: int = 1


@dataclass(frozen=True)
class Steps:
    """One rank's steps from position `start` to the end of an epoch of `rows` positions."""

    rows: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    start: int = 0

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    @property
    def full(self) -> int:
        """The number of steps in which every rank gets `batch_size` rows."""
        return (self.rows - self.start) // self.stride

    @property
    def leftover(self) -> int:
        """The rows of the last, short step, over all ranks."""
        return 0 if self.drop_last else (self.rows - self.start) % self.stride

    @property
    def repeats_last(self) -> bool:
        """Whether the short step has no row left for this rank, which then repeats one."""
        return 0 < self.leftover <= self.rank

    def __len__(self) -> int:
        return self.full + bool(self.leftover)

    def run(self, step: int) -> Runs:
        """This rank's positions at `step`."""
        first = self.start + step * self.stride
        if step < self.full:
            return Runs(first + self.rank * self.batch_size, self.batch_size)
        if self.repeats_last:
            return Runs(first + self.rank % self.leftover, 1)
        share, extra = divmod(self.leftover, self.world_size)
        return Runs(first + self.rank * share + min(self.rank, extra), share + (self.rank < extra))

    def runs(self) -> list[Runs]:
        """This rank's positions at all steps."""
        full = [self.run(0)._replace(stride=self.stride, repeats=self.full)] if self.full else []
        return full + ([self.run(self.full)] if self.leftover else [])


class UnevenSteps(NamedTuple):
    """One rank's part in some steps whose batches vary in size. Each array has a number a step.

    Attributes:
        starts, rows: The rank's positions.
        strides: The rows of all ranks.
        repeats_last: The last step has no row left for this rank, which then repeats one.
    """

    starts: Indices
    rows: Indices
    strides: Indices
    repeats_last: bool = False

    @classmethod
    def of(cls, bounds: Indices, rank: int, world_size: int) -> "UnevenSteps":
        """Deals out the batches between `bounds`, one to a rank and step.

        The batches of a short last step are divided, the largest first, until each rank has a part.
        """
        left = (len(bounds) - 1) % world_size
        whole, tail = bounds[: len(bounds) - left], bounds[len(bounds) - left - 1 :]
        starts, rows = whole[rank:-1:world_size], np.diff(whole)[rank::world_size]
        strides = np.diff(whole[::world_size])
        if not left:
            return cls(starts, rows, strides)
        sizes, parts, total = np.diff(tail), np.ones(left, np.int64), int(tail[-1] - tail[0])
        for _ in range(min(world_size, total) - left):
            parts[(sizes / parts).argmax()] += 1
        own = rank % int(parts.sum())
        batch = int(parts.cumsum().searchsorted(own, "right"))
        part = own - int(parts[:batch].sum())
        start, stop = tail[batch] + sizes[batch] * np.array([part, part + 1]) // parts[batch]
        starts, rows = np.append(starts, start), np.append(rows, stop - start)
        return cls(starts, rows, np.append(strides, total), repeats_last=rank >= total)


def blocks(runs: Iterable[Runs], rows: int) -> Iterator[tuple[Indices, Indices]]:
    """The starts and lengths of about `rows` positions at a time. Only longer runs are cut."""
    starts: list[int] = []
    sizes: list[int] = []
    held = 0
    for first, length, stride, repeats in runs:
        for index in range(repeats):
            for within in range(0, length, rows):
                starts.append(first + index * stride + within)
                sizes.append(min(rows, length - within))
                held += sizes[-1]
                if held >= rows:
                    yield np.array(starts), np.array(sizes)
                    starts, sizes, held = [], [], 0
    if held:
        yield np.array(starts), np.array(sizes)


def positions(runs: Iterable[Runs]) -> Indices:
    """Every position of the runs, in order."""
    each = [
        np.arange(start, start + length * repeats)
        if stride == length
        else (start + stride * np.arange(repeats)[:, None] + np.arange(length)).reshape(-1)
        for start, length, stride, repeats in runs
    ]
    return joined(each)


def batches(rows: int, batch_size: int) -> list[Runs]:
    """The first `rows` positions as runs of `batch_size`, or as one run if that is 0."""
    return Steps(rows, batch_size or rows).runs() if rows else []


def total(runs: Iterable[Runs]) -> int:
    return sum(group.length * group.repeats for group in runs)


def first(runs: Iterable[Runs], rows: int) -> list[Runs]:
    """At most the first `rows` positions of `runs`: whole runs, unless the first is too long."""
    taken: list[Runs] = []
    for group in runs:
        repeats = min(group.repeats, rows // group.length)
        if repeats:
            taken.append(group._replace(repeats=repeats))
        if repeats < group.repeats:
            return taken or [Runs(group.start, rows)]
        rows -= repeats * group.length
    return taken


def skip(runs: Iterable[Runs], rows: int) -> list[Runs]:
    """What is left of `runs` after their first `rows` positions."""
    left = []
    for start, length, stride, repeats in runs:
        done, within = divmod(min(rows, length * repeats), length)
        rows -= done * length + within
        if within:
            left.append(Runs(start + done * stride + within, length - within))
            done += 1
        if done < repeats:
            left.append(Runs(start + done * stride, length, stride, repeats - done))
    return left
