"""Checking a loader's arguments that decide its order and its token budget."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchwire._convert.collate import Converter
from batchwire._core import checks
from batchwire._data import lengths
from batchwire._data.cursor import Cursor
from batchwire._data.mixed import MixedSource
from batchwire._data.mixture_cursor import MixtureCursor
from batchwire._data.remote import DatasetSource
from batchwire._data.sampler import UserSampler
from batchwire._data.sampler_cursor import SamplerCursor
from batchwire._data.source import Source
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import column_stats
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.order.budgeted import MAX_TOKENS, TokenBudget
from batchwire_proto.order.grouped import MAX_GROUP_ROWS
from batchwire_proto.tokens import PAIR_TOKENS


def order_of(
    source: Source, shuffle: Any, group_by: Any, group_rows: Any, *, is_budgeted: bool
) -> pb.Order:
    """The order that a loader asks for, without its seed and epoch."""
    order = pb.Order(shuffle=checks.flag("shuffle", shuffle))
    group_rows = checks.integer("group_rows", group_rows, 1, MAX_GROUP_ROWS)
    is_left_out = group_by is None or group_by is False
    if is_left_out and not is_budgeted:
        return order
    # The server judges a name, which need not be among the columns sent.
    if not (isinstance(group_by, str) and group_by):
        ragged = column_stats.ragged(source.routing.schema)
        if is_left_out and not ragged:
            raise OptionError(
                "max_tokens needs a column of lists that differ in length, and there is none. Make "
                "one with the dataset setting `tokenize` or `audio`, or name one that is not sent "
                "with group_by_length=. For packed rows, images and tables, give batch_size."
            )
        if is_left_out and len(ragged) > 1:
            raise OptionError(
                f"max_tokens counts one column, and {len(ragged)} are ragged. "
                f"Name it with group_by_length=. {choices('', ragged)}"
            )
        if not is_left_out and (group_by is not True or len(ragged) != 1):
            raise OptionError(
                "group_by_length must name a column, or be True if just one is ragged, "
                f"not {group_by!r}. {choices('', ragged)}"
            )
        group_by = ragged[0]
    order.group_by, order.group_rows = group_by, group_rows
    return order


def cursor_of(source: Source, order: pb.Order, seed: int, *, is_budgeted: bool) -> Cursor:
    if isinstance(source, MixedSource):
        return MixtureCursor(source, order, seed, is_budgeted=is_budgeted)
    return Cursor(source, order, seed, is_budgeted=is_budgeted)


def sampler_cursor(
    cursor: Cursor, sampler: Any, batch_sampler: Any, batch_size: Any, *, drop_last: bool
) -> SamplerCursor:
    """The cursor of either kind of sampler. Raises for whatever else would decide its rows."""
    source, option = cursor.source, "sampler" if batch_sampler is None else "batch_sampler"
    if not isinstance(source, DatasetSource):
        raise OptionError(f"A Mixture has no indices for a {option}. Give it a Dataset.")
    others = {
        "shuffle": cursor.order.shuffle,
        "max_tokens": cursor.is_budgeted,
        "group_by_length": cursor.order.group_by,
        "the Dataset's weights": source.selection.weights,
        "the Dataset's balance": source.selection.balance,
    }
    if batch_sampler is not None:
        others |= {"sampler": sampler is not None, "drop_last": drop_last}
        others["batch_size"] = batch_size not in (None, 1)
    for other in (name for name, given in others.items() if given):
        raise OptionError(f"{option} decides the rows by itself. Leave out {other}.")
    given = sampler if batch_sampler is None else batch_sampler
    return SamplerCursor(source, UserSampler(given, option), cursor.seed)


class Budgeter:
    """Makes one loader's token budgets, which follow how its `collate_fn` lays out the column."""

    def __init__(self, source: Source, column: str, collate: object) -> None:
        self._layout = TokenBudget(0)
        is_pair = any(
            column_stats.stats_of(f).pair for f in source.routing.schema if f.name == column
        )
        sides = PAIR_TOKENS if is_pair else [column]
        self._measure = "as twice its longer side" if is_pair else f"in {column!r}"
        if isinstance(collate, Converter):
            options = collate._options
            is_flat = options.one_sequence or column in options.jagged
            cuts = (options.max_lengths.get(key) or options.max_length for key in sides)
            self._layout = self._layout._replace(
                is_flat=is_flat,
                max_length=max(len(sides) * cut if cut else MAX_TOKENS for cut in cuts),
                multiple=1 if is_flat else len(sides) * options.multiple,
            )
        found = ((lengths.longest(part, column), part.name) for part in source.parts)
        (self._longest, self._origin), self._name = max(found)

    def __call__(self, max_tokens: Any, batch_size: int | None) -> TokenBudget:
        """The budget of these arguments. Raises if some row does not fit."""
        tokens = checks.integer("max_tokens", max_tokens, 1, MAX_TOKENS)
        needed = int(self._layout.sizes(np.array(self._longest)))
        if needed > tokens:
            raise OptionError(
                f"{self._origin} of dataset {self._name!r} has length {self._longest:,} "
                f"{self._measure}, which does not fit max_tokens={tokens}. Give at least "
                f"{needed}, leave such rows out with filters=, or cut them: with "
                "collate_fn=Tensors(max_length=...), tokenize.max_length or audio.max_seconds."
            )
        return self._layout._replace(
            tokens=tokens, rows=min(batch_size or MAX_GROUP_ROWS, MAX_GROUP_ROWS)
        )


def within_budget(collate: Callable[..., Any], column: str, tokens: int) -> Callable[..., Any]:
    """Wraps a user's `collate_fn`, to raise if it pads a column to more than so many tokens."""

    def checked(rows: Any) -> Any:
        batch = collate(rows)
        shape = getattr(batch.get(column), "shape", ()) if isinstance(batch, Mapping) else ()
        if (size := math.prod(shape[:2])) > tokens:
            raise OptionError(
                f"collate_fn has padded {column!r} to {size:,} tokens, over max_tokens={tokens}. "
                "It was taken to pad only to the longest row. Make it a subclass of Tensors, whose "
                "pad_to_multiple, max_length and flatten are counted."
            )
        return batch

    return checked
