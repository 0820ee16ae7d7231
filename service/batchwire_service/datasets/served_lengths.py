"""The lengths that `max_tokens` goes by: the items of a stored list, or the samples of a clip."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks
from batchwire_proto.tokens import PAIR_TOKENS
from batchwire_service.cache import layout
from batchwire_service.cache.origins import described
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.datasets.dataset import ServedDataset
from batchwire_service.tables.base import Table

SERVED_LENGTHS = "served_lengths"

# The arrays of so many rows stay in the processor's cache.
_ROWS_AT_ONCE = 2**14


@dataclass(frozen=True)
class LengthColumn:
    """A column whose rows' served lengths are known without making the rows.

    Attributes:
        unit: What one item counts for in `Table.lengths`, which gives the bytes of most lists.
    """

    name: str
    unit: int

    @classmethod
    def of(cls, name: str, owner: str, dataset: ServedDataset, settings: DatasetSettings) -> Self:
        """The column `name` of the dataset called `owner`. Raises if it has no such lengths."""
        if settings.pack:
            raise OptionError(
                f"Dataset {owner!r} is packed, so every row of {name!r} has one length. "
                "Give batch_size in place of max_tokens."
            )
        stored = dataset.table.stored_schema(f"max_tokens, to count {name!r},")
        if name not in stored.names and name in dataset.schema.names:
            raise OptionError(
                f"max_tokens must know every row's length in advance, but column {name!r} of "
                f"{owner!r} is made by a `map` or `transform` as rows are read. Store the column, "
                "as the dataset setting `tokenize` does, or give batch_size in place of max_tokens."
            )
        if name not in stored.names:
            known = choices(name, stored.names)
            raise OptionError(f"Dataset {owner!r} has no column {name!r} for max_tokens. {known}")
        if settings.audio and name == settings.audio.column:
            return cls(name, 1)
        counted = PAIR_TOKENS[0] if stats_of(stored.field(name)).pair else name
        kind = nesting.plain_type(stored.field(counted).type)
        if nesting.is_list(kind) and not pa.types.is_fixed_size_list(kind):
            return cls(name, layout.width(kind.field(0).type) or 1)
        remedy = "Name a column of ragged lists with group_by_length"
        if nesting.is_text(kind):
            remedy = "Make tokens of it with the dataset setting `tokenize`"
        elif nesting.is_bytes(kind):
            remedy = "If it holds clips, decode them with the dataset setting `audio`"
        raise OptionError(
            f"max_tokens counts the items of ragged lists or the samples of audio, but column "
            f"{name!r} of {owner!r} is stored as {kind}. {remedy}, or give batch_size in place of "
            "max_tokens."
        )

    def served(self, lengths: Indices) -> pa.Array:
        """The served lengths of rows for which `Table.lengths` gives these."""
        return pa.array(lengths // self.unit, pa.uint32())

    def longest(self, table: Table, advance: Callable[[float], None]) -> pb.LongestRow:
        """Scans a table for its first longest row. `advance` is told the share that is done."""
        if not table.rows:
            return pb.LongestRow()
        order, start, most, index = pb.Order(group_by=self.name), 0, 0, 0
        measure = table.lengths(order, table.project([]), lambda: advance(start / table.rows))
        for start in range(0, table.rows, _ROWS_AT_ONCE):
            advance(start / table.rows)
            lengths = measure(Picks(np.arange(start, min(start + _ROWS_AT_ONCE, table.rows))))
            if lengths[at := int(lengths.argmax())] > most:
                most, index = int(lengths[at]), start + at
        (row,) = table.rows_at(order, Picks(np.array([index]))).tolist()
        origin = described(table.origins, row, table.stored.first_row)
        return pb.LongestRow(length=most // self.unit, origin=origin)
