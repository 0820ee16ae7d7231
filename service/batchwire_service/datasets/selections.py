"""The subsets that clients select, and their longest rows.

Each is computed once, and kept until memory is needed.
"""

import threading
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import hashing, splits
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array
from batchwire_service.core.budget import Budget
from batchwire_service.datasets import filtering, sampling
from batchwire_service.datasets.served_lengths import LengthColumn
from batchwire_service.datasets.split_keys import SplitKeys
from batchwire_service.datasets.view import View
from batchwire_service.tables.base import SELECTION, Check, Masks, Sampling, Table

T = TypeVar("T")

_MAX_KEPT = 1024

# The whole table, the hash of the filters, the split, and the sampling or the measured column.
_Key = tuple[Table, bytes, object, object]


@dataclass
class SelectionJob(Generic[T]):
    """The computing of one subset or longest row, which may outlast the call that asked for it.

    Attributes:
        views: The latest views of the subset, which Reads get copies of.
        holders: The copies of views that are alive. While there is one, evicting frees nothing.
    """

    future: Future[T] = field(default_factory=Future)
    progress: float = 0.0
    reported: bool = False
    views: dict[object, View] = field(default_factory=dict)
    holders: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)

    def result(self, wait: float) -> T:
        """Waits for the result. A failure is reported once, since the cause may pass."""
        self.reported = self.future.exception(wait) is not None
        return self.future.result()


class SelectionCache:
    """Keeps the latest jobs of all tables. `tick` is called in long work, and may raise."""

    def __init__(self, tick: Check) -> None:
        self._tick = tick
        self._jobs: OrderedDict[_Key, SelectionJob[Any]] = OrderedDict()
        self._lock = threading.Lock()
        self._workers = ThreadPoolExecutor(2, "batchwire-select")

    def find(
        self, table: Table, selection: pb.Selection, budget: Budget
    ) -> SelectionJob[Table] | None:
        """The job of a selection, begun if need be. None if every row is kept, and comes once."""
        rule = sampling.parse(selection, table)
        text, split, column = selection.filters, _split(selection), splits.column(selection)
        if column and split is None:
            raise OptionError(splits.needs_split(column))
        if not text and split is None and rule is None:
            return None
        if split and not 0 <= split[0] <= split[1] <= 1:
            raise OptionError(f"split must lie within (0.0, 1.0), not {split}.")

        def begin(job: SelectionJob[Table]) -> Future[Table]:
            groups = filtering.parse(text, table.stored_schema("filters")) if text else []
            keys = SplitKeys(column, table.stored_schema("split_by")) if column else None
            masks = filtering.masks(table.stored, groups, split, keys)
            return self._workers.submit(self._compute, job, table, masks, rule, budget)

        return self._kept(table, selection, rule, begin)

    def longest(
        self, view: View, selection: pb.Selection, column: LengthColumn
    ) -> SelectionJob[pb.LongestRow]:
        """The job that finds the longest row of a selection's view, begun if need be."""

        def begin(job: SelectionJob[pb.LongestRow]) -> Future[pb.LongestRow]:
            advance = partial(self._advance, job)
            # The scan holds the view, so that the subset is not evicted under it.
            return self._workers.submit(lambda: column.longest(view.table, advance))

        return self._kept(view.dataset.table, selection, column, begin)

    def evict(self) -> bool:
        """Drops the idle subset that was used longest ago, if there is one."""
        with self._lock:
            idle = (key for key, job in self._jobs.items() if job.future.done() and not job.holders)
            key = next(idle, None)
            # Held until the lock is released, since freeing it takes the budget's.
            job = key and self._jobs.pop(key)
        return job is not None

    def forget(self, table: Table) -> None:
        """Drops the subsets of a table that is being replaced, which would keep its files."""
        with self._lock:
            jobs = [self._jobs.pop(key) for key in list(self._jobs) if _same_rows(key[0], table)]
        jobs.clear()

    def _kept(
        self,
        table: Table,
        selection: pb.Selection,
        kind: Sampling | LengthColumn | None,
        begin: Callable[[SelectionJob[T]], Future[T]],
    ) -> SelectionJob[T]:
        """The job of this kind for a selection's rows. It is begun if it is new, or has failed."""
        rows = _split(selection), splits.column(selection)
        key = table, hashing.keys(selection.filters), rows, kind
        with self._lock:
            job = self._jobs.get(key)
            if job is None or job.reported:
                job = SelectionJob[T]()
                job.future = begin(job)
                self._jobs[key] = job
            self._jobs.move_to_end(key)
        if len(self._jobs) > _MAX_KEPT:
            self.evict()
        return job

    def _advance(self, job: SelectionJob[Any], progress: float) -> None:
        self._tick()
        job.progress = progress

    def _compute(
        self,
        job: SelectionJob[Table],
        table: Table,
        masks: Masks,
        rule: Sampling | None,
        budget: Budget,
    ) -> Table:
        def watched() -> Iterator[tuple[int, Array]]:
            for start, kept in masks:
                self._tick()
                yield start, kept
                # Working out the draws comes after, and takes at least as long.
                job.progress = start / table.stored.rows / (2 if rule else 1)

        with budget.claim(table.stored.rows // 8 + filtering.CHUNK_BYTES, SELECTION):
            try:
                if rule:
                    return table.sampled(watched(), rule, budget, self._tick)
                return table.subset(watched(), budget)
            except Exception as error:
                # The job keeps the error, whose frames would keep a half-made subset claimed.
                traceback.clear_frames(error.__traceback__)
                raise


def _split(selection: pb.Selection) -> tuple[float, float] | None:
    return (selection.split.start, selection.split.stop) if selection.HasField("split") else None


def _same_rows(one: Table, other: Table) -> bool:
    """Whether two tables lie over one cache, as a shard's do, alone and as part of the whole."""
    return one.stored.notes is other.stored.notes
