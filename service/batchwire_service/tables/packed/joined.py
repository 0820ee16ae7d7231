"""Documents end to end, cut into rows wherever those end. Any row is found by a binary search."""

import numpy as np

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import SELECTION, Check
from batchwire_service.tables.packed.base import DOCUMENTS_AT_ONCE, Packing


class Joined(Packing):
    """Row r of a group is the bytes from `r * row_size` on of its chosen documents, joined."""

    def __init__(
        self,
        offsets: Indices,
        kept: Array | None,
        row_size: int,
        budget: Budget,
        check: Check,
        groups: Indices,
    ) -> None:
        self._offsets, self._kept, self._row_size = offsets, kept, row_size
        # Where each chosen document begins once they are joined.
        self._starts = offsets
        if kept is not None:
            self._starts = starts = budget.array(len(kept) + 1, np.int64, SELECTION)
            for at in range(0, len(kept), DOCUMENTS_AT_ONCE):
                check()
                rows = kept[at : at + DOCUMENTS_AT_ONCE].astype(np.int64)
                ends = np.cumsum(offsets[rows + 1] - offsets[rows]) + starts[at]
                starts[at + 1 : at + 1 + len(rows)] = ends
        # The same for each group, and its first row.
        self._bounds = self._starts[groups]
        self._first_rows = nesting.offsets_of(-(-np.diff(self._bounds) // row_size))
        self.rows = int(self._first_rows[-1])
        self.is_in_place = kept is None and len(self._bounds) == 2

    def pieces(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        starts, group = self._starts, self._first_rows.searchsorted(rows, "right") - 1
        low = self._bounds[group] + (rows - self._first_rows[group]) * self._row_size
        high = np.minimum(low + self._row_size, self._bounds[group + 1])
        first = starts.searchsorted(low, "right") - 1
        counts = starts.searchsorted(high, "left") - first
        members = nesting.expand(first, counts)
        begins = starts[members]
        cut = np.maximum(begins, np.repeat(low, counts))
        sizes = np.minimum(starts[members + 1], np.repeat(high, counts)) - cut
        if self._kept is not None:
            cut += self._offsets[self._kept[members]] - begins
        return counts, cut, sizes
