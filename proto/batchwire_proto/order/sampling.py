"""`weights` and `balance`: from the values of a column, chunk by chunk, to the draws of an epoch.

A server does this for its own rows, and a client for those of all shards.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array
from batchwire_proto.order import draws
from batchwire_proto.order.draws import Allocate, Draws

# The vocabulary of an encoded column travels in the schema, to every trainer.
MAX_CLASSES = 1_000_000

# What Arrow's hash table takes for a class.
_CLASS_BYTES = 96


class Workspace(NamedTuple):
    """Where the draws get their memory.

    Attributes:
        allocate: Makes the arrays that the draws keep.
        scratch: Makes the arrays that are needed only while the draws are worked out.
        claim: Holds so many bytes for the length of a block.
        check: Called between chunks. It raises to give up.
    """

    allocate: Allocate = np.zeros
    claim: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    check: Callable[[], None] = lambda: None
    scratch: Allocate = np.empty

    def chunks(self, length: int) -> Iterator[slice]:
        for start in range(0, length, draws.AT_ONCE):
            self.check()
            yield slice(start, min(length, start + draws.AT_ONCE))


def too_many(option: str, rows: int) -> str | None:
    """The refusal of a selection that is too large to draw from."""
    if rows <= draws.MAX_ROWS:
        return None
    return (
        f"{option} takes at most {draws.MAX_ROWS:,} rows, not {rows:,}. "
        "Draw from a Mixture of filtered datasets."
    )


def by_weight(column: str, rows: Array, values: Iterable[pa.Array], space: Workspace) -> Draws:
    """Draws `rows` in proportion to `values`, which are float64, finite and not negative."""
    weights, at = space.scratch(len(rows), np.float64), 0
    for array in values:
        weights[at : (at := at + len(array))] = array.to_numpy()
    if not weights.any():
        raise OptionError(
            f"Every selected row has 0 in the weights column {column!r}. "
            "Give some row a positive weight, or select other rows."
        )
    return draws.WeightedDraws(rows, weights, space.allocate, space.chunks)


def by_class(column: str, rows: Array, values: Iterable[pa.Array], space: Workspace) -> Draws:
    """Draws each class in `values` equally often. Classes are numbered as they first appear."""
    classes, known, at = space.scratch(len(rows), np.int32), None, 0
    for array in values:
        known = array[:0] if known is None else known
        with space.claim(3 * known.nbytes + _CLASS_BYTES * len(known)):
            coded = pa.concat_arrays([known, array]).dictionary_encode()
            classes[at : (at := at + len(array))] = coded.indices[len(known) :].to_numpy()
            known = coded.dictionary
        if len(known) > MAX_CLASSES:
            raise OptionError(
                f"The balance column {column!r} has over {MAX_CLASSES:,} distinct values. "
                "Name a column of classes, or give weights=."
            )
    return draws.BalancedDraws(rows, classes, space.allocate, space.chunks)


BY_OPTION = {"weights": by_weight, "balance": by_class}
