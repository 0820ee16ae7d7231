"""Origins: the file that a row comes from, and which of that file's records it is.

A file's rows are its records 0, 1, 2 and so on, unless some were left out or joined. So the cache
keeps only the *jumps*: each row whose record does not follow that of the row before it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Indices
from batchwire_proto.origins import ORIGINS
from batchwire_service.storage.base import SourceFile

NO_JUMPS = np.empty((0, 2), np.int64)
_MOST_NAMED = 3


class FileStarts:
    """Where the rows of each of some files begin, among all of their rows in any order."""

    def __init__(self, files: Sequence[SourceFile], starts: Indices, counts: Indices) -> None:
        filled = np.flatnonzero(counts)
        self._files, self._order = files, filled[starts[filled].argsort()]
        self._starts = starts[self._order]

    def origins(self, places: Indices, jumps: Indices = NO_JUMPS) -> pa.Array:
        """The origin of each of these rows. `jumps` has pairs of a place and its record."""
        owners = self._starts.searchsorted(places, "right") - 1
        starts = self._starts[owners]
        records = places - starts
        if len(jumps):
            at, record = jumps[jumps[:, 0].searchsorted(places, "right") - 1].T
            records = np.where((starts <= at) & (at <= places), record + places - at, records)
        distinct, each = np.unique(self._order[owners], return_inverse=True)
        known = [self._files[number].origin() for number in distinct.tolist()]
        names = pa.array([name for name, _ in known], pa.string())
        firsts = np.array([first for _, first in known], np.int64)
        return of(names.take(each), firsts[each] + records)


def of(files: pa.Array, rows: Indices) -> pa.Array:
    """The origins of rows that each have one."""
    flat = pa.StructArray.from_arrays([files, pa.array(rows)], fields=list(ORIGINS.value_type))
    return grouped(flat, np.ones(len(rows), np.int64))


def grouped(flat: pa.Array, counts: Indices) -> pa.Array:
    """The origins of rows that have `counts` of these each."""
    return pa.ListArray.from_arrays(nesting.offsets_of(counts, np.int32), flat, ORIGINS)


def described(origins: Callable[[Indices], pa.Array], row: int, first_row: int) -> str:
    """Says which row is meant and where it comes from, to begin an error message.

    Args:
        first_row: What the whole dataset calls row 0.
    """
    own = origins(np.array([row])).flatten()
    shown = (each for each in own[:_MOST_NAMED].to_pylist() if each["file"] is not None)
    named = "; ".join(f"{each['file']}, row {each['row']}" for each in shown)
    more = f"; and {len(own) - _MOST_NAMED:,} more" * (len(own) > _MOST_NAMED)
    return f"Row {first_row + row}" + f" ({named}{more})" * bool(named)
