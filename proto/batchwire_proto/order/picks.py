"""`Picks`: the rows that a plan has chosen, and their form in a Read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Indices

# The most in one Read.
MAX_PICKS = 2**19

# Maps the positions of one epoch to the indices of rows.
IndexMap = Callable[[Indices], Indices]


@dataclass(frozen=True)
class Picks:
    """Some rows in the order wanted. Each array has a number for each row, and None means zeros.

    Attributes:
        indices: The row's index in its source's selection.
        laps: How many epochs past that of the order the row is in.
        places: The number that keys the row's seeds. With None, the row's own number does.
        sources: Which of several sources has the row.
    """

    indices: Indices
    laps: Indices | None = None
    places: Indices | None = None
    sources: Indices | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, some: slice | Indices) -> "Picks":
        return self._with(lambda array: array[some])

    @classmethod
    def joined(cls, pieces: Sequence["Picks"]) -> "Picks":
        """The pieces end to end."""

        def whole(arrays: Sequence[Indices | None]) -> Indices | None:
            if all(each is None for each in arrays):
                return None
            pairs = zip(pieces, arrays, strict=True)
            return joined([np.zeros(len(p), np.int64) if own is None else own for p, own in pairs])

        _, *others = zip(*(vars(piece).values() for piece in pieces), strict=True)
        return cls(joined([piece.indices for piece in pieces]), *map(whole, others))

    def widened(self) -> "Picks":
        """The same picks as int64. A message's arrays may be narrower."""
        return self._with(lambda array: array.astype(np.int64, copy=False))

    def by_lap(self) -> Iterator[tuple[int, Indices]]:
        """Each stretch of indices that lie in one lap, with that lap."""
        if self.laps is None:
            return iter([(0, self.indices)])
        return keyed_runs(self.laps, self.indices)

    def write(self, message: pb.Picks) -> None:
        """Puts the picks in a Read, each array in the narrowest type that holds it."""
        message.count = len(self)
        for name, array in vars(self).items():
            if array is not None:
                narrow = np.min_scalar_type(array.max()).newbyteorder("<")
                setattr(message, name, array.astype(narrow).tobytes())

    @classmethod
    def from_message(cls, message: pb.Picks) -> "Picks":
        """Views of a message's arrays. Raises if they are malformed."""
        count = message.count or len(message.indices) // 8
        if count > MAX_PICKS:
            raise OptionError(f"A Read may pick {MAX_PICKS:,} rows, not {count:,}.")
        indices, *others = (
            _numbers(data, count) if data else None
            for data in (message.indices, message.laps, message.places, message.sources)
        )
        return cls(_numbers(b"", count) if indices is None else indices, *others)

    def _with(self, change: Callable[[Indices], Indices]) -> "Picks":
        indices, *others = vars(self).values()
        return Picks(change(indices), *(None if each is None else change(each) for each in others))


# Maps positions to rows. Positions count from the start of the order's epoch, and may pass its end.
Plan = Callable[[Indices], Picks]


def keyed_runs(keys: Indices, values: Indices) -> Iterator[tuple[int, Indices]]:
    """Cuts `values` wherever their key changes. Gives each stretch with its key."""
    bounds = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return ((int(keys[start]), values[start:stop]) for start, stop in pairwise(bounds))


def joined(arrays: list[Indices]) -> Indices:
    """The arrays end to end, with no copy if there is only one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _numbers(data: bytes, count: int) -> Indices:
    for kind in map(np.dtype, ("<i8", "<u4", "<u2", "u1")):
        if len(data) == count * kind.itemsize:
            numbers: Indices = np.frombuffer(data, kind)
            if kind.kind == "u" or numbers.min(initial=0) >= 0:
                return numbers
    raise OptionError(
        f"Each array of the picks must be empty, or hold {count} numbers that are not negative, "
        "of 1, 2, 4 or 8 bytes each."
    )
