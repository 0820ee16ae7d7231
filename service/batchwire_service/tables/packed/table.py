"""Serving cached documents, each with its end token, as rows of one length."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array, Indices, dtype_of, offsets_of
from batchwire_proto.order.picks import Picks
from batchwire_proto.tokens import IGNORED, LABELS, POSITIONS, means_labels
from batchwire_service.cache import origins
from batchwire_service.cache.rows import CachedRows
from batchwire_service.config.packing import PackSettings
from batchwire_service.core.budget import Budget
from batchwire_service.tables.base import (
    SELECTION,
    Check,
    Fingerprint,
    Masks,
    Projection,
    Sampling,
    Table,
)
from batchwire_service.tables.cached import kept_rows
from batchwire_service.tables.packed.base import DOCUMENTS_AT_ONCE, group_bounds
from batchwire_service.tables.packed.best_fit import BestFit
from batchwire_service.tables.packed.columns import PackedColumn, PackedColumns, counting
from batchwire_service.tables.packed.joined import Joined


class CachedDocuments(NamedTuple):
    """The cached documents of the dataset `name`, and how they are to be packed.

    Attributes:
        ends: Where groups of documents end, of which no two may share a row. None if any may.
    """

    name: str
    stored: CachedRows
    settings: PackSettings
    ends: Indices | None
    fingerprint: Fingerprint


class PackedTable(Table):
    """Rows made of cached documents: all of them, or those whose numbers are in `kept`."""

    stored: CachedRows

    def __init__(
        self, documents: CachedDocuments, kept: Array | None, budget: Budget, check: Check
    ) -> None:
        self._documents = documents
        self._name, self.stored, self._settings, ends, self.fingerprint = documents
        stored, settings = self.stored, self._settings
        self._end_token: int = stored.notes["end_token"]
        self._tokens = self._values(settings.column)
        bounds, offsets = group_bounds(ends, stored.rows, kept), stored.spans(settings.column)[0]
        if stored.order is None:
            offsets = offsets[: stored.rows + 1]
        else:
            kept = _places(stored, kept, budget)
        kind, size = BestFit if settings.whole else Joined, settings.length * self._tokens.itemsize
        self._packing = kind(offsets, kept, size, budget, check, bounds)
        self.rows = self._packing.rows
        self._columns = {column.name: column for column in self._served()}
        self.schema = pa.schema(column.field for column in self._columns.values())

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
        return PackedTable(self._documents, kept, budget, lambda: None)

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> Table:
        raise OptionError(
            f"Dataset {self._name!r} is packed, so a row joins several documents and has no one "
            f"value for {sampling.option}. Draw from a Mixture of filtered datasets, by weight."
        )

    def over(self, stored: CachedRows, fingerprint: Fingerprint) -> Table:
        """The same packed rows as a shard's part of a whole dataset, without packing them again."""
        table = copy.copy(self)
        table.stored, table.fingerprint = stored, fingerprint
        table._documents = self._documents._replace(stored=stored, fingerprint=fingerprint)
        return table

    @property
    def row_ids(self) -> int:
        return self.rows

    def project(self, names: Sequence[str]) -> Projection:
        columns, length = [self._columns[name] for name in names], self._settings.length
        return PackedColumns(columns, self._packing, length, self._tokens, self.stored)

    def origins(self, rows: Indices) -> pa.Array:
        counts, starts, sizes = self._packing.pieces(rows)
        # An empty document is in no row, though it may be a piece.
        counts = np.diff(offsets_of(sizes > 0)[offsets_of(counts)])
        offsets = self.stored.spans(self._settings.column)[0]
        places = offsets.searchsorted(starts[sizes > 0], "right") - 1
        return origins.grouped(self.stored.origins_at(places).flatten(), counts)

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        raise OptionError(
            f"Dataset {self._name!r} is packed, so group_by_length has nothing to do."
        )


def with_packing(
    fingerprint: Fingerprint, settings: PackSettings | None, notes: Mapping[str, Any]
) -> Fingerprint:
    """Adds to the fingerprint of some documents how they are packed, if they are."""
    if not settings:
        return fingerprint
    packed = fingerprint.with_setting(
        "pack", [settings.column, settings.length, notes["end_token"]]
    )
    return packed.with_setting("pack.whole", True) if settings.whole else packed


def _places(stored: CachedRows, kept: Array | None, budget: Budget) -> Array:
    """Where the selected documents lie in the cache, which has them in another order."""
    count = stored.rows if kept is None else len(kept)
    places = budget.array(count, np.uint32 if stored.all_rows <= 2**32 else np.int64, SELECTION)
    for at in range(0, count, DOCUMENTS_AT_ONCE):
        some = np.arange(at, min(at + DOCUMENTS_AT_ONCE, count))
        places[some] = stored.places(some if kept is None else kept[some].astype(np.int64))
    return places
