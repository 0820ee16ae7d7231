"""A selection of a dataset: its schema, its size and the row at each position."""

from collections import Counter
from collections.abc import Callable

import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.facts import Facts
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.steps import ORDER_VERSION
from batchwire_service import order
from batchwire_service.cache.table import Projection, Table

ROW_ID = Facts().attach(pa.field("row_id", pa.int64(), nullable=False))


class View:
    def __init__(self, name: str, table: Table, selection: pb.Selection) -> None:
        names = list(selection.columns) or table.schema.names
        known = dict.fromkeys(table.schema.names)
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
        self.name = name
        self.rows = table.rows
        self.fingerprint = table.fingerprint
        self._row_ids = selection.row_ids
        self._projection = Projection(table, names)
        self.schema = pa.schema(self._projection.fields + [ROW_ID] * self._row_ids)
        self.row_bytes = self._projection.row_bytes + 8 * self._row_ids
        dense = self._projection.dense_bytes
        self.dense_bytes = dense and dense + [8] * self._row_ids

    def ordering(self, asked: pb.Order) -> Callable[[Indices], Indices]:
        """The function from positions to rows."""
        if asked.version != ORDER_VERSION:
            raise OptionError(
                f"This server knows order version {ORDER_VERSION}, not {asked.version}. "
                "Upgrade the server."
            )
        if asked.shuffle:
            return order.shuffled(self.rows, asked.seed, asked.epoch)
        return lambda positions: positions

    def sizes(self, rows: Indices) -> Indices | int:
        return self._projection.sizes(rows) + 8 * self._row_ids

    def take_into(self, rows: Indices, targets: list[Array]) -> None:
        self._projection.take_into(rows, targets)
        if self._row_ids:
            targets[-1].view(rows.dtype)[:] = rows

    def take(self, rows: Indices) -> pa.RecordBatch:
        arrays = self._projection.take(rows)
        if self._row_ids:
            arrays.append(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)
