"""One epoch of a user's sampler: the indices that have been drawn, and how to draw them again.

A sampler's *items* are indices, or for a batch sampler lists of them. They are drawn some way ahead
of the trainer, a `Stretch` at a time. A state describes the stretches that are not yet used up.
Resuming draws those again, and goes on only if they come out the same.
"""

import hashlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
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
        start: The items before them in the epoch.
        bounds: Where each begins among `indices`, and where the last ends.
        state: The sampler's own from just before, or else its generators' from the epoch's start.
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
        drawn: The items so far.
        has_ended: There are no more.
        error: Why not, if the sampler failed or gave a bad index.
    """

    def __init__(self, sampler: UserSampler, source: DatasetSource) -> None:
        self._sampler, self._source = sampler, source
        self.stretches = deque[Stretch]()
        self.drawn, self.has_ended = 0, False
        self.error: BaseException | None = None
        self._first_state, self._length = sampler.state(), sampler.length
        self._items: Iterator[Any] = iter(())

    def begin(self, position: int) -> None:
        """Starts the sampler, and passes over so many items."""
        self._items = iter(self._sampler.given)
        self.drawn = sum(1 for _ in islice(self._items, position))

    def draw(self, count: int) -> None:
        """Adds a stretch of up to `count` items. An error ends it, and is kept for its turn."""
        sampler, items = self._sampler, list[Any]()
        state = sampler.state() if sampler.has_own_state else self._first_state
        bounds = [0]
        try:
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
        """Drops the stretches that lie wholly before an item."""
        while len(self.stretches) > 1 and self.stretches[0].stop <= position:
            self.stretches.popleft()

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

    def record(self) -> dict[str, Any]:
        """What `replay` needs. Each stretch has the sampler's state only if it has its own."""
        stretches = [
            {
                "start": stretch.start,
                "count": stretch.stop - stretch.start,
                "digest": stretch.digest(),
                "state": stretch.state if self._sampler.has_own_state or not number else None,
            }
            for number, stretch in enumerate(self.stretches)
            if stretch.stop > stretch.start
        ]
        ended = self.has_ended and not self.error
        return {"stretches": stretches, "length": self._length, "has_ended": ended}

    def replay(self, record: dict[str, Any], latest: Any) -> bool:
        """Draws a record's stretches again. Gives whether they are the same.

        Args:
            latest: The sampler's state when the record was made, which the trainer may have changed
                since the last stretch.
        """
        sampler, skipped = self._sampler, None
        for number, saved in enumerate(record["stretches"]):
            if number and not sampler.has_own_state:
                if not self._draws_again(saved):
                    return False
                continue
            # Its own state may hold its place, lag one item behind, or hold none.
            ways = dict.fromkeys([*[0, 1] * sampler.has_own_state, saved["start"]])
            skipped = next((way for way in ways if self._restarts_at(saved, way)), None)
            if skipped is None:
                return False
        sampler.load(latest)
        self.has_ended, self._length = record["has_ended"], record["length"]
        if sampler.has_own_state and not self.has_ended and skipped in (0, 1):
            # A state of nothing but a generator gives the right items, and then too many.
            left = None if self._length is None else skipped + max(0, self._length - self.drawn)
            self._items = islice(sampler.given, skipped, left)
        return True

    def _restarts_at(self, saved: dict[str, Any], skipped: int) -> bool:
        self._sampler.load(saved["state"])
        self._first_state = saved["state"]
        self.begin(skipped)
        self.drawn = saved["start"]
        if is_same := self._draws_again(saved):
            self.stretches[-1] = self.stretches[-1]._replace(state=saved["state"])
        return is_same

    def _draws_again(self, saved: dict[str, Any]) -> bool:
        self.draw(saved["count"])
        if saved["digest"] in (None, self.stretches[-1].digest()):
            return True
        self.stretches.pop()
        self.error = None
        return False


def _listed(batch: Any) -> list[Any]:
    batch = indices.as_plain(batch)
    if not isinstance(batch, list | tuple | range):
        raise OptionError(
            f"batch_sampler must give lists of indices, not a {type(batch).__name__}. "
            "For single indices use sampler=."
        )
    if not batch:
        raise OptionError("batch_sampler gave an empty list. A batch has at least one row.")
    return list(batch)
