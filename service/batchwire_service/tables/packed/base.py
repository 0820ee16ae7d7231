"""`Packing`: which parts of which documents make each row."""

from typing import Protocol

import numpy as np

from batchwire_proto.nesting import Array, Indices

DOCUMENTS_AT_ONCE = 2**17


class Packing(Protocol):
    """An arrangement of some documents in rows. Loader states resume into it, so it never changes.

    A kind is made from the bounds of the cached documents, in bytes, the places of those that are
    selected, and the `group_bounds`. No two groups share a row.

    Attributes:
        is_in_place: Full rows lie in the cache as they are, one after another.
    """

    rows: int
    is_in_place: bool = False

    def pieces(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        """How many pieces each row has, and where each piece begins and its size, in bytes.

        A piece is a document or a part of one. What a row's pieces leave of it is padding.
        """


def group_bounds(ends: Indices | None, documents: int, kept: Array | None) -> Indices:
    """Where each group begins among the selected documents, and where the last ends."""
    bounds = np.array([0, documents]) if ends is None else np.append(0, ends)
    return bounds if kept is None else kept.searchsorted(bounds)
