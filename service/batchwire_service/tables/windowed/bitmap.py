"""The rows that a selection keeps, at two bits for each row of the dataset."""

import numpy as np

from batchwire_proto.nesting import Indices
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import SELECTION, Masks


class Bitmap:
    """A set of row numbers, which is indexed and searched as their sorted array would be.

    It has a bit for each row and, for each 64 rows, a count of the kept rows before them.
    """

    def __init__(self, rows: int, masks: Masks, budget: Budget) -> None:
        self._words = budget.array(rows // 64 + 1, "<u8", SELECTION)
        self._before: Indices = budget.array(len(self._words) + 1, np.int64, SELECTION)
        octets = self._words.view(np.uint8)
        for start, kept in masks:
            bits = np.packbits(np.pad(kept, (start % 8, 0)), bitorder="little")
            octets[start // 8 : start // 8 + len(bits)] |= bits
        np.cumsum(np.bitwise_count(self._words), out=self._before[1:])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, indices: Indices) -> Indices:
        """The numbers of the kept rows at these indices."""
        words = self._before.searchsorted(indices, "right") - 1
        bits, left, rows = self._words[words], indices - self._before[words], words * 64
        for half in (32, 16, 8, 4, 2, 1):
            below = np.bitwise_count(bits & np.uint64(2**half - 1))
            above = left >= below
            left -= below * above
            bits >>= above * np.uint64(half)
            rows += above * half
        return rows

    def searchsorted(self, rows: Indices) -> Indices:
        """How many kept rows come before each of `rows`."""
        words, places = np.divmod(rows, 64)
        lower = (np.uint64(1) << places.astype(np.uint64)) - np.uint64(1)
        counts: Indices = self._before[words] + np.bitwise_count(self._words[words] & lower)
        return counts
