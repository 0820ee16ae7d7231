"""A selection of a dataset: its schema, its size and the row at each position."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.frames import LARGE_FRAME_BYTES
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache.rows import CachedRows, Gather
from batchwire_service.datasets.dataset import ServedDataset, fixed_seeds
from batchwire_service.datasets.selections import Chosen
from batchwire_service.order.sequence import EpochOrder
from batchwire_service.stages.image import Seeds
from batchwire_service.tables.windowed.bitmap import Bitmap
from batchwire_service.tables.windowed.rows import StreamedRows
from batchwire_service.tables.windowed.table import Walk

ROW_ID = ColumnStats().attach(pa.field("row_id", pa.int64(), nullable=False))

# However small its rows, a frame of a slow transform must come soon, and leave work for others.
_MAX_STAGED_ROWS = 256


class Cut(NamedTuple):
    """The rows of one frame, their positions, about how many bytes they are, and where."""

    rows: Indices
    positions: Indices
    size: int
    gather: Gather


class View:
    def __init__(
        self,
        name: str,
        source: ServedDataset,
        selection: pb.Selection,
        chosen: Chosen | None = None,
    ) -> None:
        self.name = name
        self.source = source
        self._names = _columns(name, source.schema, selection)
        self._row_ids = selection.row_ids
        self._augment = selection.augment
        # A transform sees every column. Its result is what is selected from.
        self._gather = source.gather(
            chosen, source.stored.names if source.transform else self._names
        )
        self._stored = pa.schema(self._gather.fields)
        self._chosen = None if source.documents else chosen
        self.rows = len(self._chosen.rows) if self._chosen else self._gather.rows
        self.schema = pa.schema([*map(source.schema.field, self._names)] + [ROW_ID] * self._row_ids)
        decoded = (
            source.image.row_bytes
            if source.image and source.image.field.name in self._stored.names
            else 0
        )
        self.staged = bool(decoded or source.transform)
        self.row_bytes = self._gather.row_bytes + 8 * self._row_ids
        self._min_bytes = self.rows_at_once = 0
        if self.staged:
            self.row_bytes = source.transform.row_bytes if source.transform else decoded
            self._min_bytes = int(
                max(self.row_bytes, decoded, LARGE_FRAME_BYTES // _MAX_STAGED_ROWS)
            )
            self.rows_at_once = source.workers * max(1, LARGE_FRAME_BYTES // self._min_bytes)
        dense = None if self.staged else self._gather.dense_bytes
        self.dense_bytes = dense and dense + [8] * self._row_ids

    @property
    def types(self) -> str:
        """A hash of all that decoding a frame depends on."""
        layouts = [self.source.layouts[name] for name in self._names]
        return xxhash.xxh3_64_hexdigest(json.dumps([layouts, self._row_ids]).encode())

    def sequence(self, asked: pb.Order, check: Callable[[], None] = lambda: None) -> EpochOrder:
        """`check` is called while rows are awaited, and may raise to give up."""
        table, column = self.source.table, asked.group_by
        if column:
            self._check_grouping(column)
        if isinstance(table, StreamedRows):
            kept = self._chosen.rows if self._chosen else None
            bitmap = kept if isinstance(kept, Bitmap) else None
            return Walk(table, bitmap, self._stored.names, asked, check)
        return EpochOrder(self.rows, asked, self._lengths(table, column) if column else None)

    def locate(self, sequence: EpochOrder, positions: Indices) -> Iterator[tuple[Indices, Gather]]:
        """The rows at these positions, in consecutive pieces that each have one gather."""
        if isinstance(sequence, Walk):
            for indices, gather in sequence.pieces(positions):
                yield self.rows_at(indices), gather
        else:
            yield self.rows_at(sequence(positions)), self._gather

    def head(self, rows: int) -> pa.RecordBatch:
        first = self.rows_at(np.arange(min(rows, self.rows)))
        return self.take(Cut(first, first, 0, self._gather))

    def rows_at(self, indices: Indices) -> Indices:
        """From indices among the selected rows to those in the whole dataset."""
        return self._chosen.rows[indices].astype(np.int64) if self._chosen else indices

    def sizes(self, gather: Gather, rows: Indices) -> Indices | int:
        """The bytes of each row, at its largest on the way."""
        sizes = gather.sizes(rows) + 8 * self._row_ids
        return np.maximum(sizes, self._min_bytes) if self.staged else sizes

    def seeds(self, sequence: EpochOrder, positions: Indices, rows: Indices) -> Seeds | None:
        if not self._augment:
            return None
        image, transform = (
            sequence.seeds(name, positions, rows) for name in ("image", "transform")
        )
        return Seeds(image, transform, augment=True)

    def take_into(self, cut: Cut, targets: list[Array]) -> None:
        cut.gather.take_into(cut.rows, targets)
        if self._row_ids:
            targets[-1].view(np.int64)[:] = cut.rows

    def take(self, cut: Cut, seeds: Seeds | None = None) -> pa.RecordBatch:
        rows, arrays = cut.rows, cut.gather.take(cut.rows)
        if self.staged:
            batch = pa.RecordBatch.from_arrays(arrays, schema=self._stored)
            arrays = (
                self.source.finish(batch, seeds or fixed_seeds(rows), rows)
                .select(self._names)
                .columns
            )
        if self._row_ids:
            arrays.append(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _check_grouping(self, column: str) -> None:
        table = self.source.table
        if self.source.documents:
            raise OptionError(
                f"Dataset {self.name!r} is packed, so group_by_length has nothing to do."
            )
        if column not in table.schema.names:
            known = choices(column, table.schema.names)
            raise OptionError(f"group_by_length names no stored column {column!r}. {known}")
        kind = nesting.plain_type(table.schema.field(column).type)
        is_ragged = nesting.is_list(kind) and not pa.types.is_fixed_size_list(kind)
        if not (is_ragged or nesting.is_text(kind) or nesting.is_bytes(kind)):
            raise OptionError(
                f"group_by_length takes ragged lists or text, which {column!r} is not."
            )

    def _lengths(self, table: CachedRows, column: str) -> Callable[[Indices], Indices]:
        offsets, _ = table.spans(column)

        def lengths(indices: Indices) -> Indices:
            rows = self.rows_at(indices)
            return offsets[rows + 1] - offsets[rows]

        return lengths


def _columns(name: str, schema: pa.Schema, selection: pb.Selection) -> list[str]:
    names: list[str] = list(selection.columns) or schema.names
    known = dict.fromkeys(schema.names)
    for column, count in Counter(names).items():
        if column not in known:
            raise OptionError(
                f"Dataset {name!r} has no column {column!r}. {choices(column, known)}"
            )
        if count > 1:
            raise OptionError(f"columns names {column!r} {count} times. List it once.")
    if selection.row_ids and ROW_ID.name in names:
        raise OptionError(
            f"row_ids=True would replace the column 'row_id' of dataset {name!r}. "
            "Leave that column out of columns=, or leave row_ids off."
        )
    return names
