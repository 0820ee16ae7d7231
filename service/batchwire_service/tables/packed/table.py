"""Serving cached documents, each with its end token, as rows of one length."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices, dtype_of
from batchwire_proto.order.picks import Picks
from batchwire_proto.tokens import IGNORED, LABELS, POSITIONS, means_labels
from batchwire_service.cache.rows import CachedRows
from batchwire_service.config.packing import PackSettings
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import (
    Check,
    Fingerprint,
    Masks,
    Projection,
    Sampling,
    Table,
)
from batchwire_service.tables.cached import kept_rows
from batchwire_service.tables.packed.best_fit import BestFit
from batchwire_service.tables.packed.columns import PackedColumn, PackedColumns, counting
from batchwire_service.tables.packed.joined import Joined


class PackedTable(Table):
    """Rows made of cached documents: all of them, or those whose numbers are in `kept`."""

    stored: CachedRows

    def __init__(
        self,
        name: str,
        stored: CachedRows,
        settings: PackSettings,
        kept: Array | None,
        budget: Budget,
        check: Check,
    ) -> None:
        self.stored, self._name, self._settings = stored, name, settings
        self._end_token: int = stored.notes["end_token"]
        self._tokens = self._values(settings.column)
        offsets, kind = stored.spans(settings.column)[0], BestFit if settings.whole else Joined
        # A shard packs each file alone, so that rows do not depend on the number of shards.
        ends, size = stored.notes.get("part_ends"), settings.length * self._tokens.itemsize
        groups = None if ends is None else np.array(ends, np.int64)
        self._packing = kind(offsets, kept, size, budget, check, groups)
        self.rows = self._packing.rows
        self._columns = {column.name: column for column in self._served()}
        self.schema = pa.schema(column.field for column in self._columns.values())
        described = [settings.column, settings.length, self._end_token]
        self.fingerprint = Fingerprint(stored.fingerprint, {"pack": described})
        if settings.whole:
            self.fingerprint = self.fingerprint.with_setting("pack.whole", True)

    def _served(self) -> Iterator[PackedColumn]:
        settings, carried = self._settings, self.stored.notes["carried"]
        tokens = self._tokens
        wide = ColumnStats(length=settings.length, children=(ColumnStats(int64=True),))
        yield PackedColumn(settings.column, tokens.dtype, wide, tokens, self._end_token)
        padded = replace(wide, padding_token=self._end_token)
        yield PackedColumn(POSITIONS, counting(settings.length).dtype, padded, None, 0)
        if LABELS in carried or (settings.whole and settings.column != LABELS):
            labels = self._values(LABELS) if LABELS in carried else tokens
            dtype = np.dtype(np.int32 if np.can_cast(labels.dtype, np.int32) else np.int64)
            # A model is asked for each label from the token before, which is another document's.
            yield PackedColumn(LABELS, dtype, wide, labels, IGNORED, first=IGNORED)
        for name in (name for name in carried if name != LABELS):
            values, stored = self._values(name), stats_of(self.stored.schema.field(name))
            dtype, fill = values.dtype, 0
            if settings.whole and dtype.kind in "iu" and means_labels((name,)):
                dtype, fill = np.dtype(np.int64) if dtype.kind == "u" else dtype, IGNORED
            yield PackedColumn(name, dtype, replace(wide, children=stored.children), values, fill)

    def _values(self, name: str) -> Array:
        item = self.stored.schema.field(name).type.value_type
        return np.frombuffer(self.stored.spans(name)[1], dtype_of(item))

    def subset(self, masks: Masks, budget: Budget) -> Table:
        kept = kept_rows(masks, self.stored.rows, budget)
        return PackedTable(self._name, self.stored, self._settings, kept, budget, lambda: None)

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        raise OptionError(
            f"Dataset {self._name!r} is packed, so a row joins several documents and has no one "
            f"value for {sampling.option}. Draw from a Mixture of filtered datasets, by weight."
        )

    def over(self, stored: CachedRows, content: str) -> Table:
        table = copy.copy(self)
        table.stored, table.fingerprint = stored, self.fingerprint._replace(content=content)
        return table

    @property
    def row_ids(self) -> int:
        return self.rows

    def project(self, names: Sequence[str]) -> Projection:
        columns, length = [self._columns[name] for name in names], self._settings.length
        return PackedColumns(columns, self._packing, length, self._tokens, self.stored.piece)

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        raise OptionError(
            f"Dataset {self._name!r} is packed, so group_by_length has nothing to do."
        )
