"""The columns that have a value for each token, and go into packed rows with the tokens."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.tokens import IGNORED, LABELS, POSITIONS
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.packing import PackSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps.base import Rows

_REMEDY = "Set the dataset setting `columns` to a list that leaves it out"


class Carried:
    """A column that has one value for each token.

    Attributes:
        field: The column's name and type in the cache.
    """

    def __init__(self, field: pa.Field) -> None:
        self.name, kind = field.name, nesting.plain_type(field.type)
        item = nesting.plain_type(kind.field(0).type)
        is_number = pa.types.is_integer(item) or (
            self.name != LABELS and (pa.types.is_floating(item) or item == pa.bool_())
        )
        if not is_number or self.name == POSITIONS:
            why = "it makes its own" if is_number else f"{kind} is no list of numbers to pack"
            raise DataError(f"`pack` cannot carry the column {self.name!r}: {why}. {_REMEDY}.")
        if self.name == LABELS:
            item = pa.int32() if item.bit_width < 32 or item == pa.int32() else pa.int64()
        self._item, self._dtype = item, nesting.dtype_of(item)
        self.field = field.with_type(pa.large_list(item))

    def values(self, rows: Rows, lengths: Indices) -> Array:
        """The values of all rows, joined. `lengths` has the number of tokens in each row.

        Another length is an error and no malformed row, since the column may not be for tokens.
        """
        own, items = unnested(rows.arrays[self.name], self._item)
        for row in np.flatnonzero(own != lengths)[:1].tolist():
            raise self._refusal(rows.origin(row), f"{own[row]} values for {lengths[row]} tokens")
        if (valid := nesting.validity(items)) is not None:
            row = int(np.cumsum(own).searchsorted(valid.argmin(), "right"))
            raise self._refusal(rows.origin(row), "a null for a token")
        return nesting.values(items.cast(self._item), self._dtype)

    def extended(self, values: Array, places: Indices, is_empty: Array, end: int) -> Array:
        """Inserts a value for each end token at `places`: that of the document's last token.

        As a label, the end token is learned if the last token is.
        """
        added = np.full(len(places), IGNORED if self.name == LABELS else 0, self._dtype)
        added[~is_empty] = values[places[~is_empty] - 1]
        if self.name == LABELS:
            added[added != IGNORED] = end
        return np.insert(values, places, added)

    def _refusal(self, where: str, problem: str) -> DataError:
        return DataError(
            f"{where}: `pack` cannot carry {self.name!r}, which has {problem}. {_REMEDY}."
        )


def unnested(column: pa.Array, item: pa.DataType) -> tuple[Indices, pa.Array]:
    """The lengths and the items of a column of lists, which a file may lack."""
    column = nesting.plain(column)
    column = column.cast(pa.list_(item)) if pa.types.is_null(column.type) else column
    lengths, items = nesting.unnest(column)
    return lengths, nesting.plain(items)


def carried(schema: pa.Schema, pack: PackSettings, settings: DatasetSettings) -> list[Carried]:
    """The columns to pack with the tokens: `labels`, and the lists that `columns` names."""
    named = {LABELS, *(settings.rename.get(name, name) for name in settings.columns or ())}
    return [Carried(field) for field in lists_among(schema, named - {pack.column})]


def lists_among(schema: pa.Schema, names: Collection[str]) -> list[pa.Field]:
    """The list columns of `schema` that have one of these `names`."""
    return [f for f in schema if f.name in names and nesting.is_list(nesting.plain_type(f.type))]
