"""A selection of a dataset: its schema, its size and the row at each position."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.facts import Facts
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.nesting import Array, Indices
from batchwire_service.selections import Chosen
from batchwire_service.sequence import Sequence
from batchwire_service.source import Source, fixed_seeds
from batchwire_service.stages import Seeds

ROW_ID = Facts().attach(pa.field("row_id", pa.int64(), nullable=False))

# However small its rows, a frame of a slow transform must come soon, and leave work for others.
_MOST_STAGED_ROWS = 256


class View:
    def __init__(
        self, name: str, source: Source, selection: pb.Selection, chosen: Chosen | None = None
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
        self._least_bytes = self.rows_at_once = 0
        if self.staged:
            self.row_bytes = source.transform.row_bytes if source.transform else decoded
            self._least_bytes = int(max(self.row_bytes, decoded, FRAME_BYTES // _MOST_STAGED_ROWS))
            self.rows_at_once = source.workers * max(1, FRAME_BYTES // self._least_bytes)
        dense = None if self.staged else self._gather.dense_bytes
        self.dense_bytes = dense and dense + [8] * self._row_ids

    def sequence(self, asked: pb.Order) -> Sequence:
        return Sequence(self.rows, asked, self._lengths(asked.group_by) if asked.group_by else None)

    def rows_at(self, indices: Indices) -> Indices:
        """From indices among the selected rows to those in the whole dataset."""
        return self._chosen.rows[indices].astype(np.int64) if self._chosen else indices

    def sizes(self, rows: Indices) -> Indices | int:
        """The bytes of each row, at its largest on the way."""
        sizes = self._gather.sizes(rows) + 8 * self._row_ids
        return np.maximum(sizes, self._least_bytes) if self.staged else sizes

    def seeds(self, sequence: Sequence, positions: Indices, rows: Indices) -> Seeds | None:
        if not self._augment:
            return None
        image, transform = (
            sequence.seeds(name, positions, rows) for name in ("image", "transform")
        )
        return Seeds(image, transform, augment=True)

    def take_into(self, rows: Indices, targets: list[Array]) -> None:
        self._gather.take_into(rows, targets)
        if self._row_ids:
            targets[-1].view(rows.dtype)[:] = rows

    def take(self, rows: Indices, seeds: Seeds | None = None) -> pa.RecordBatch:
        arrays = self._gather.take(rows)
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

    def _lengths(self, column: str) -> Callable[[Indices], Indices]:
        table = self.source.table
        if self.source.documents:
            raise OptionError(
                f"Dataset {self.name!r} is packed, so group_by_length has nothing to do."
            )
        if column not in table.schema.names:
            known = choices(column, table.schema.names)
            raise OptionError(f"group_by_length names no stored column {column!r}. {known}")
        offsets, _ = table.spans(column)
        if len(offsets) != table.rows + 1:
            raise OptionError(
                f"group_by_length takes ragged lists or text, which {column!r} is not."
            )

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
