"""One epoch of a user's sampler: the indices that have been drawn, and how to draw them again.

A sampler's *items* are indices, or for a batch sampler lists of them. They are drawn some way ahead
of the trainer, a `Stretch` at a time. A state describes the stretches that are not yet used up.
Resuming draws those again, and goes on only if they come out the same.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from batchwire._data import indices
from batchwire._data.remote import DatasetSource
from batchwire._data.sampler import UserSampler
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Indices


class Stretch(NamedTuple):
    """Items that were drawn together.

    Attributes:
        start: The number of items before them in the epoch.
        bounds: Where each item begins among `indices`, and where the last ends.
        state: The sampler's state just before they were drawn.
    """

    start: int
    indices: Indices
    bounds: Indices
    state: Any

    @property
    def stop(self) -> int:
        return self.start + len(self.bounds) - 1

    def digest(self) -> str:
        numbers = np.append(self.indices, self.bounds).astype("<i8")
        return hashlib.sha256(numbers.data).hexdigest()[:16]


class Drawing:
    """Draws one epoch's items. Only the trainer's thread uses it, as with a `DataLoader`.

    Attributes:
        drawn: The number of items so far.
        has_ended: There are no more items.
        error: What ended the items early, if the sampler failed or gave a bad index.
    """

    def __init__(self, sampler: UserSampler, source: DatasetSource, epoch: int) -> None:
        self._sampler, self._source, self._epoch = sampler, source, epoch
        self.stretches = deque[Stretch]()
        self.drawn, self.has_ended = 0, False
        self.error: BaseException | None = None
        self._first_state, self._length = sampler.state(), sampler.length
        self._items: Iterator[Any] = iter(())

    def begin(self, position: int) -> None:
        """Starts the sampler's epoch, and passes over so many items."""
        sampler = self._sampler
        with sampler.in_use():
            self._items = _from_start(sampler) if sampler.has_own_state else iter(sampler.given)
            self.drawn = sum(1 for _ in islice(self._items, position))

    def draw(self, count: int) -> None:
        """Adds a stretch of up to `count` items. An error ends it, and is kept for its turn."""
        sampler, items = self._sampler, list[Any]()
        state, bounds = sampler.state(), [0]
        try:
            with sampler.in_use():
                if sampler.gives_batches:
                    for batch in islice(self._items, count):
                        items += _listed(batch)
                        bounds.append(len(items))
                else:
                    items.extend(islice(self._items, count))
        except BaseException as error:
            self.error = error
        found, bad = indices.checked(items, self._source, f"the {sampler.option}")
        ends = np.array(bounds) if sampler.gives_batches else np.arange(len(items) + 1)
        ends, self.error = ends[ends <= len(found)], bad or self.error
        self.stretches.append(Stretch(self.drawn, found[: ends[-1]], ends, state))
        self.drawn = self.stretches[-1].stop
        self.has_ended = len(ends) <= count
        if not isinstance(self.error, Exception | None):
            raise self.error

    def forget(self, position: int) -> None:
        """Drops the stretches that are used up at a position."""
        for _ in range(self._used_up(position)):
            self.stretches.popleft()

    def _used_up(self, position: int) -> int:
        """Counts the stretches before a position. The last with items stays, for `replay`."""
        later = islice(self.stretches, 1, None)
        return sum(each.start <= position and each.start < each.stop for each in later)

    def between(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """The indices of a range of items, and how many each item has."""
        found, sizes = [], []
        for stretch in self.stretches:
            bounds = stretch.bounds[
                max(0, start - stretch.start) : max(0, stop - stretch.start + 1)
            ]
            if len(bounds):
                found.append(stretch.indices[bounds[0] : bounds[-1]])
                sizes.append(np.diff(bounds))
        return np.concatenate(found), np.concatenate(sizes)

    def record(self, position: int) -> dict[str, Any]:
        """The drawing as JSON, from which `replay` can go on at a position."""
        stretches = [
            {"start": each.start, "stop": each.stop, "digest": each.digest(), "state": each.state}
            for each in islice(self.stretches, self._used_up(position), None)
        ]
        return {
            "epoch": self._epoch,
            "length": self._length,
            "first_state": self._first_state,
            "stretches": stretches,
            "drawn": self.drawn,
            "has_ended": self.has_ended and not self.error,
            "has_failed": self.error is not None,
        }

    def replay(self, record: dict[str, Any], latest: Any) -> bool:
        """Draws a record's stretches again, and gives whether they are the same.

        Args:
            latest: The sampler's state when the record was made. The trainer may have changed it
                since the last stretch.
        """
        self._first_state, self._length = record["first_state"], record["length"]
        # A sampler's own state may hold its place, or lag one item behind, or hold no place.
        for lag in (0, 1, None) if self._sampler.has_own_state else (None,):
            self._sampler.set_epoch(self._epoch)
            if self._draws_again(record, lag):
                self.drawn, self.has_ended = record["drawn"], record["has_ended"]
                # After an error, the sampler's latest state lies beyond items that were not kept.
                if not record["has_failed"] and not self._sampler.is_in(latest):
                    self._go_on_from(latest, lag)
                return True
        return False

    def _draws_again(self, record: dict[str, Any], lag: int | None) -> bool:
        """Tries one way to replay. With no `lag`, the sampler runs from the epoch's start."""
        self.stretches.clear()
        self.error = None
        for saved in record["stretches"]:
            is_first = not self.stretches
            if is_first and lag is None:
                self._sampler.load(self._first_state)
                self.begin(saved["start"])
            self.drawn = saved["start"]
            if (is_first and lag is not None) or not self._sampler.is_in(saved["state"]):
                self._go_on_from(saved["state"], lag)
            # The end is drawn again too, since a sampler may prepare its next epoch there.
            ends = record["has_ended"] and saved is record["stretches"][-1]
            self.draw(saved["stop"] - saved["start"] + ends)
            if self.error or self.stretches[-1].digest() != saved["digest"]:
                return False
        return True

    def _go_on_from(self, state: Any, lag: int | None) -> None:
        """Loads a state. If that holds the sampler's place, a new iterator takes over there."""
        self._sampler.load(state)
        if lag is not None:
            left = None if self._length is None else max(0, self._length - self.drawn)
            self._items = _continued(self._sampler, lag if self.drawn else 0, left)


def _from_start(sampler: UserSampler) -> Iterator[Any]:
    """An epoch's items. A state from an epoch's end may first give the empty rest of that one."""
    items = iter(sampler.given)
    first = list(islice(items, 1))
    yield from chain(first, items) if first else sampler.given


def _continued(sampler: UserSampler, lag: int, left: int | None) -> Iterator[Any]:
    """The `left` items after a loaded state. A state that holds no place would give too many."""
    items = islice(sampler.given, lag, None)
    yield from islice(items, left)
    state = sampler.state()
    if list(islice(items, 1)):
        sampler.load(state)


def _listed(batch: Any) -> list[Any]:
    batch = indices.as_plain(batch)
    if not isinstance(batch, Iterable) or isinstance(batch, str | bytes):
        raise OptionError(
            f"batch_sampler must give lists of indices, not a {type(batch).__name__}. "
            "For single indices use sampler=."
        )
    if not (found := list(batch)):
        raise OptionError("batch_sampler gave an empty list. A batch has at least one row.")
    return found
