"""A batch as one sequence of tokens, in the form that transformers takes without padding.

A frame's padding is removed and its documents are found once, when it is decoded. Each key is then
a list for each row, and a batch is some of those lists, end to end.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._convert import bfloat16, documents
from batchwire._convert.jagged import is_flattenable, joined, joined_mask, read_lists
from batchwire._convert.leaves import Leaf, Path
from batchwire._convert.memory import Allocator
from batchwire._convert.options import Options
from batchwire._convert.outputs import Decoded, Numeric, defaults, limited
from batchwire._convert.padding import Lists
from batchwire_proto import nesting
from batchwire_proto.casts import DType
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import BatchwireError, OptionError, choices
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.tokens import (
    ATTENTION_MASK,
    BOUNDS,
    IGNORED,
    LABELS,
    LONGEST,
    POSITIONS,
    TOKENS,
)

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_COMPANIONS = LABELS, POSITIONS, ATTENTION_MASK


class TokenSequence:
    """The output for `flatten=True`: the tokens, labels, positions and bounds of documents.

    Attributes:
        columns: The columns with a value for each token, by name. Other outputs make the rest.
    """

    ragged = True

    def __init__(
        self, leaves: Mapping[str, Leaf], stats: Sequence[ColumnStats], options: Options
    ) -> None:
        lists = {key: leaf for key, leaf in leaves.items() if len(leaf.path) == 1 and leaf.levels}
        packed = POSITIONS in lists
        self._padding = stats[lists[POSITIONS].column].padding_token if packed else None
        self._tokens = _token_column(lists, self._padding is not None)
        self.columns = _per_token(lists, self._tokens, options)
        # A `labels` of single values belongs to the rows, and stays as it is.
        labelled = LABELS in self.columns or LABELS not in leaves
        names = dict.fromkeys([self._tokens, *[LABELS] * labelled, POSITIONS, *self.columns])
        for option, given in options.by_key().items():
            for name in given:
                _refuse_option(option, name, per_token=name in names, stored=name in leaves)
        names.pop(ATTENTION_MASK, None)
        self._keys = {
            name: _PerToken(name, self.columns.get(name), self._tokens, options) for name in names
        }
        self.paths: dict[str, list[Path]] = {n: key.paths[n] for n, key in self._keys.items()}
        self.paths |= {name: [(name,)] for name in (*BOUNDS, *LONGEST)}

    def decode(self, batch: pa.RecordBatch, into: Decoded) -> None:
        found = self._without_padding(self._read(batch))
        tokens = found[self._tokens]
        lengths = tokens.lengths[0]
        if POSITIONS in found:
            starts = documents.starts(lengths, found[POSITIONS].values)
        else:
            starts = nesting.offsets_of(lengths)[:-1][lengths > 0]
            found[POSITIONS] = Lists([lengths], documents.count_up(lengths), None)
        for name, key in self._keys.items():
            key.emit(found.get(name, tokens), starts, into)
        sizes = np.diff(starts, append=len(tokens.values))
        per_row = Lists([documents.counts(lengths, starts)], sizes, None)
        into.ragged.append(((*BOUNDS, *LONGEST), _bounds, per_row))

    def _read(self, batch: pa.RecordBatch) -> dict[str, Lists]:
        found = {name: read_lists(leaf, batch) for name, leaf in self.columns.items()}
        lengths = found[self._tokens].lengths[0]
        for name, lists in found.items():
            if (wrong := np.flatnonzero(lists.lengths[0] != lengths)).size:
                raise BatchwireError(
                    f"Column {name!r} has {lists.lengths[0][wrong[0]]} values in a row of "
                    f"{lengths[wrong[0]]} tokens, but flatten=True needs one for each token. "
                    "Leave it out with columns=, or use flatten=[keys]."
                )
            needed = name in (self._tokens, POSITIONS, ATTENTION_MASK)
            if needed and lists.valid is not None and not lists.valid.all():
                raise BatchwireError(
                    f"Column {name!r} has a null inside a list, where flatten=True needs a "
                    "number. Remove or replace it in the data."
                )
        return found

    def _without_padding(self, found: dict[str, Lists]) -> dict[str, Lists]:
        if ATTENTION_MASK in found:
            found = _kept(found, documents.attended(found[ATTENTION_MASK].values))
        if self._padding is not None:
            tokens, positions = found[self._tokens], found[POSITIONS].values
            real = documents.unpadded(tokens.lengths[0], tokens.values, positions, self._padding)
            found = found if real is None else _kept(found, real)
        return found


class _PerToken(Numeric):
    """Makes one key of the shape `[1, tokens, ...]`. `leaf` is None if the key is not stored."""

    def __init__(self, name: str, leaf: Leaf | None, tokens: str, options: Options) -> None:
        dtype: DType = _INT64
        gaps, fill = False, IGNORED if name == LABELS else None
        if leaf and name not in (tokens, LABELS, POSITIONS):
            gaps = leaf.null_values
            dtype, fill = defaults(leaf, gaps, options)
        elif leaf and np.dtype(leaf.dtype).kind not in "biu":
            dtype = np.dtype(leaf.dtype)
        super().__init__((name,), dtype, gaps, options, fill)
        if name == LABELS and not self._holds(IGNORED):
            raise OptionError(f"{LABELS} must hold {IGNORED}. Give it a signed type in dtypes.")

    def emit(self, lists: Lists, starts: Indices, into: Decoded) -> None:
        values = self._filled(lists.values, lists.valid)
        if self.name == LABELS:
            # A model is asked for each label from the token before, which is another document's.
            values = values.astype(self._dtype)
            values[starts] = bfloat16.element(IGNORED, self._dtype)
        into.ragged.append((self._keys, self._lay_out, Lists(lists.lengths, values, lists.valid)))

    def _lay_out(self, pieces: Sequence[Lists], memory: Allocator) -> tuple[Any, ...]:
        values = joined([piece.values for piece in pieces], (1,), self._dtype, memory)
        return (values,) if self._mask_key is None else (values, joined_mask(pieces, (1,), memory))


def _bounds(pieces: Sequence[Lists], memory: Allocator) -> tuple[Any, ...]:
    """Makes the keys `BOUNDS` and `LONGEST` from the lengths of the documents."""
    sizes = np.concatenate([piece.values for piece in pieces])
    offsets, longest = nesting.offsets_of(sizes), int(sizes.max(initial=0))
    if offsets[-1] >= 2**31:
        raise BatchwireError("This batch has more tokens than int32 can count. Lower batch_size.")
    return memory.copy(offsets, _INT32), memory.copy(offsets, _INT32), longest, longest


def _kept(found: dict[str, Lists], keep: Array) -> dict[str, Lists]:
    before = next(iter(found.values())).lengths[0]
    lengths = [before - documents.counts(before, np.flatnonzero(~keep))]
    return {
        name: Lists(lengths, lists.values[keep], None if lists.valid is None else lists.valid[keep])
        for name, lists in found.items()
    }


def _is_plain_list(leaf: Leaf, kinds: str) -> bool:
    """Whether a leaf is a list of single numbers, whose dtype is of one of these kinds."""
    first, *others = leaf.levels
    flat = not others and len(first.shape or ()) <= 1
    return flat and leaf.dtype is not None and leaf.dtype.kind in kinds


def _token_column(lists: Mapping[str, Leaf], packed_by_server: bool) -> str:
    integers = [k for k, leaf in lists.items() if _is_plain_list(leaf, "iu")]
    if TOKENS in integers:
        return TOKENS
    # The setting `pack.column` gives the tokens another name.
    others = [name for name in integers if name not in _COMPANIONS]
    if packed_by_server and len(others) == 1:
        return others[0]
    raise OptionError(
        f"flatten=True needs a column {TOKENS!r} with a list of integers in each row. "
        f"For other lists, use flatten=[keys]. {choices(TOKENS, lists)}"
    )


def _per_token(lists: Mapping[str, Leaf], tokens: str, options: Options) -> dict[str, Leaf]:
    """Finds the columns that have a value for each token, and cuts all to one `max_length`."""
    for name in lists.keys() & _COMPANIONS:
        if not _is_plain_list(lists[name], "iu" if name == POSITIONS else "biuf"):
            raise OptionError(
                f"flatten=True needs one number for each token in column {name!r}. "
                "Leave it out with columns=."
            )
    shape = lists[tokens].levels[0].shape
    columns = {
        name: leaf
        for name, leaf in lists.items()
        if name in _COMPANIONS or (is_flattenable(leaf) and leaf.levels[0].shape == shape)
    }
    limits = {options.max_lengths[name] for name in columns.keys() & options.max_lengths}
    if len(limits) > 1:
        raise OptionError(
            f"flatten=True cuts {', '.join(columns)} alike. Give max_length for just one of them."
        )
    limit = limits.pop() if limits else options.max_length
    if limit and POSITIONS in columns and shape and limit < shape[0]:
        raise OptionError(
            f"max_length would cut whole documents off these packed rows of {shape[0]} tokens. "
            "Leave it out, and lower the dataset's `pack` length or `tokenize.max_length`."
        )
    return {name: limited(leaf, limit, None) for name, leaf in columns.items()}


def _refuse_option(option: str, name: str, *, per_token: bool, stored: bool) -> None:
    if name in (*BOUNDS, *LONGEST) or (name == ATTENTION_MASK and per_token):
        fault = "removes" if name == ATTENTION_MASK else "gives as transformers takes it"
        raise OptionError(f"{option} names {name!r}, which flatten=True {fault}. Leave it out.")
    if option == "masks" and per_token:
        raise OptionError(
            f"masks names {name!r}, but flatten=True leaves no padding to mask, and with an "
            "attention mask transformers would attend across documents. Leave it out."
        )
    if option == "max_length" and per_token and not stored:
        raise OptionError(f"max_length names {name!r}, which is no column. Name the tokens.")
