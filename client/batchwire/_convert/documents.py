"""Finding the documents and the padding in rows of tokens that lie end to end."""

import numpy as np

from batchwire_proto import nesting
from batchwire_proto.errors import BatchwireError
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.tokens import ATTENTION_MASK, POSITIONS


def attended(mask: Array) -> Array:
    """Turns a stored attention mask into booleans, which are False for padding."""
    flags = mask.astype(np.bool_)
    if (strays := mask[mask != flags]).size:
        raise BatchwireError(
            f"Column {ATTENTION_MASK!r} holds {strays[0]}, but flatten=True reads only 0 and 1. "
            f"Leave it out, and mark documents with {POSITIONS!r} that restart at 0."
        )
    return flags


def unpadded(lengths: Indices, tokens: Array, positions: Array, padding: int) -> Array | None:
    """A mask that is False for the padding at the end of packed rows, or None if there is none.

    Padding is the token `padding` at position 0.
    """
    offsets = nesting.offsets_of(lengths)
    lasts = offsets[1:][lengths > 0] - 1
    if positions[lasts].all():
        return None
    real: Array = (positions != 0) | (tokens != padding)
    # No row is all padding, but one may hold just the end token of the document before.
    real[offsets[:-1][lengths > 0]] = True
    suspects = np.flatnonzero(~real)
    # It is padding if there are only suspects from there to the row's end.
    ends = offsets[offsets.searchsorted(suspects, "right")]
    real[suspects] = suspects.searchsorted(ends) - np.arange(len(suspects)) != ends - suspects
    return real


def counts(lengths: Indices, places: Indices) -> Indices:
    """Counts the ascending token indices `places` that lie in each row."""
    return np.diff(places.searchsorted(nesting.offsets_of(lengths)))


def count_up(lengths: Indices) -> Indices:
    """Each token's position in its document, for documents of these lengths."""
    return nesting.expand(np.zeros_like(lengths), lengths)


def starts(lengths: Indices, positions: Array) -> Indices:
    """The index of each document's first token. Raises if the positions do not count up from 0.

    Some attention kernels go by these bounds and others by the positions, so the two must agree.
    """
    first = positions == 0
    follows = np.zeros(len(positions), np.bool_)
    follows[1:] = positions[1:] == positions[:-1] + 1
    follows[nesting.offsets_of(lengths)[:-1][lengths > 0]] = False
    if not (sound := first | follows).all():
        raise BatchwireError(
            f"Column {POSITIONS!r} holds {positions[~sound][0]} out of turn. flatten=True needs "
            "positions that count from 0 in each row and document. Leave the column out to make "
            "each row one document."
        )
    return np.flatnonzero(first)
