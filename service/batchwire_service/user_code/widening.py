"""Turning any number of users' rows into Arrow batches, in a layout that widens to hold them all.

The first rows give the layout. A later row that does not fit joins that sample, and the layout is
learned again. So each layout holds the rows of all earlier ones, and the last holds every row.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.ingest import schemas
from batchwire_service.user_code import learning, values
from batchwire_service.user_code.layouts import RecordLayout
from batchwire_service.user_code.learning import Known
from batchwire_service.user_code.values import MisfitError

_SAMPLE_ROWS, _SAMPLE_BYTES = 64, 16 * 2**20
# Until a batch is made, each of its values is a Python object of many times its size.
_BATCH_BYTES = 2**20
_MAX_WIDENINGS = 256


class WideningRows:
    """The rows of an iterator as batches. Where a batch ends depends on the rows alone.

    Attributes:
        count: How many rows have been taken, which is also the number of a row that fails.
    """

    def __init__(self, known: Mapping[str, Known]) -> None:
        self.count = 0
        self._known = known
        self._sample: list[Any] = []

    def batches(self, rows: Iterator[Any]) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yields each batch, with about its bytes. Raises `MisfitError` if no layout holds all."""
        first = self._first(rows)
        if not first:
            return
        self._sample, self.count = list(map(values.hollow, first)), 0
        layout, snapshots, size = self._learned(), list[Any](), 0
        for row in chain(first, rows):
            try:
                snapshot = layout.snapshot(row)
            except MisfitError as misfit:
                if snapshots:
                    yield _batch(layout, snapshots), size
                layout, snapshots, size = self._widened(layout, row, misfit), [], 0
                snapshot = layout.snapshot(row)
            snapshots.append(snapshot)
            size += _size(snapshot)
            self.count += 1
            if size >= _BATCH_BYTES:
                yield _batch(layout, snapshots), size
                snapshots, size = [], 0
        if snapshots:
            yield _batch(layout, snapshots), size

    def _first(self, rows: Iterator[Any]) -> list[Any]:
        first, size = [], 0
        for row in rows:
            first.append(values.copied(row))
            size += sum(_size(value) for _, value in values.leaves(first[-1]))
            self.count += 1
            if len(first) == _SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                break
        return first

    def _learned(self) -> RecordLayout:
        layout = learning.learn(self._sample, self._known, stored=True)
        if not layout.members:
            raise MisfitError("an empty dict. Give it a key")
        return layout

    def _widened(self, layout: RecordLayout, row: Any, misfit: MisfitError) -> RecordLayout:
        """The layout that holds this row too. Raises `misfit` if there is none."""
        if len(self._sample) >= _SAMPLE_ROWS + _MAX_WIDENINGS:
            raise MisfitError(
                f"yet another key or type, after {_MAX_WIDENINGS} rows that each brought one. "
                "Give a dict whose keys are data as a list of pairs",
                misfit.key,
            )
        self._sample.append(values.hollow(row))
        wider = self._learned()
        try:
            schemas.unify([(pa.schema(each.array([]).type), "") for each in (layout, wider)])
        except DataError:
            raise misfit from None
        # A row that was a tuple and is now one list has other columns, which would merge as nulls.
        if wider.container != layout.container:
            raise misfit
        return wider


def _batch(layout: RecordLayout, snapshots: list[Any]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(layout.columns(snapshots), schema=layout.schema())


def _size(value: Any) -> int:
    """Estimates the bytes of a row's snapshot, or of one of its values.

    It decides where a cached source's files end, which fingerprints follow. So it may not change.
    """
    kind = type(value)
    # The snapshot of numbers is their shape and their bytes.
    if kind is tuple and value and type(value[-1]) is bytes:
        return len(value[-1])
    if kind is list or kind is tuple:
        return 8 + sum(map(_size, value))
    return 8 + (len(value) if kind is bytes or kind is str else getattr(value, "nbytes", 0))
