"""Which rows a filter and a split keep. Each answer is computed once and kept within the budget."""

import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import filters, nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.filters import Condition
from batchwire_proto.nesting import Array, Indices
from batchwire_service.cache.rows import CachedRows, Gather
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import LimitError, NotReadyError
from batchwire_service.core.sizes import human
from batchwire_service.order import permutation
from batchwire_service.tables.windowed.bitmap import Bitmap
from batchwire_service.tables.windowed.rows import StreamedRows

MAX_FILTER_BYTES = 2 * 2**20
MAX_CONDITIONS = 256

AnyTable = CachedRows | StreamedRows

_PURPOSE = "This selection"
_MAX_KEPT = 1024
_CHUNK_BYTES, _MAX_CHUNK_ROWS = 4 * 2**20, 2**17
_SPLIT_KEY = permutation.keys("split")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(eq=False)
class Chosen:
    """Its memory goes back to the budget when neither the cache nor a stream holds it.

    Attributes:
        rows: The rows kept, in order.
        starts: For packing, where each one's tokens begin once they are joined, in bytes.
    """

    rows: Array | Bitmap
    starts: Indices | None


@dataclass
class Job:
    future: "Future[Chosen]" = field(default_factory=Future)
    progress: float = 0.0
    reported: bool = False

    def result(self, wait: float) -> Chosen:
        """A failure is reported once. The memory that it lacked may be there next time."""
        self.reported = self.future.exception(wait) is not None
        return self.future.result()


class Selections:
    def __init__(self, budget: Budget, stopping: threading.Event) -> None:
        self.ticks = 0
        self._budget = budget
        self._stopping = stopping
        self._jobs: OrderedDict[object, Job] = OrderedDict()
        self._lock = threading.Lock()
        self._workers = ThreadPoolExecutor(2, "batchwire-select")
        budget.reclaim = self._evict

    def find(self, table: AnyTable, selection: pb.Selection, offsets: Indices | None) -> Job | None:
        """None if every row is kept. `offsets` bound the documents of a packed dataset."""
        split = (
            (selection.split.start, selection.split.stop) if selection.HasField("split") else None
        )
        if not selection.filters and split is None:
            return None
        if split and not 0 <= split[0] <= split[1] <= 1:
            raise OptionError(f"split must lie within (0.0, 1.0), not {split}.")
        groups = _parse(selection.filters, table) if selection.filters else None
        # A streamed table's fingerprint does not cover its values, so two may have the same one.
        content = table.fingerprint if isinstance(table, CachedRows) else table
        key = content, permutation.keys(selection.filters), split, offsets is None
        with self._lock:
            job = self._jobs.get(key)
            if job is None or job.reported:
                self._jobs[key] = job = Job()
                job.future = self._workers.submit(self._compute, job, table, groups, split, offsets)
            self._jobs.move_to_end(key)
        if len(self._jobs) > _MAX_KEPT:
            self._evict()
        return job

    def _evict(self) -> bool:
        with self._lock:
            key = next((key for key, job in self._jobs.items() if job.future.done()), None)
            job = self._jobs.pop(key, None)
        return job is not None

    def _compute(
        self,
        job: Job,
        table: AnyTable,
        groups: list[list[Condition]] | None,
        split: tuple[float, float] | None,
        offsets: Indices | None,
    ) -> Chosen:
        def chunks() -> Iterator[tuple[int, Array]]:
            for start, kept in _kept(table, groups, split):
                if self._stopping.is_set():
                    raise NotReadyError("The server is stopping.")
                yield start, kept
                job.progress, self.ticks = start / table.rows, self.ticks + 1

        if isinstance(table, CachedRows):
            with self._budget.claim(table.rows // 8 + _CHUNK_BYTES, _PURPOSE):
                return self._listed(table.rows, chunks(), offsets)
        size = Bitmap.size(table.rows)
        self._budget.take(size, _PURPOSE)
        try:
            with self._budget.claim(table.rows // 8 + _CHUNK_BYTES, _PURPOSE):
                chosen = Chosen(Bitmap(table.rows, chunks()), None)
        except BaseException:
            self._budget.give(size)
            raise
        weakref.finalize(chosen, self._budget.give, size)
        return chosen

    def _listed(
        self, total: int, chunks: Iterator[tuple[int, Array]], offsets: Indices | None
    ) -> Chosen:
        packed, count = [], 0
        for start, kept in chunks:
            packed.append((start, np.packbits(kept)))
            count += int(np.count_nonzero(kept))
        dtype = np.dtype(np.uint32 if total <= 2**32 else np.int64)
        size = count * (dtype.itemsize + 8 * (offsets is not None))
        self._budget.take(size, _PURPOSE)
        listed = np.empty(count, dtype)
        chosen = Chosen(listed, None if offsets is None else np.zeros(count + 1, np.int64))
        weakref.finalize(chosen, self._budget.give, size)
        at = 0
        for start, bits in packed:
            rows = np.flatnonzero(np.unpackbits(bits)) + start
            listed[at : at + len(rows)] = rows
            if offsets is not None and chosen.starts is not None:
                ends = np.cumsum(offsets[rows + 1] - offsets[rows]) + chosen.starts[at]
                chosen.starts[at + 1 : at + 1 + len(rows)] = ends
            at += len(rows)
        return chosen


def _kept(
    table: AnyTable, groups: list[list[Condition]] | None, split: tuple[float, float] | None
) -> Iterator[tuple[int, Array]]:
    """For each chunk of rows: its first, and which are kept."""
    names = _columns(groups or [])
    selected = table.select(names)
    step = int(np.clip(_CHUNK_BYTES / 4 / max(1, selected.row_bytes), 1, _MAX_CHUNK_ROWS))
    for first, end, gather in table.in_order(names):
        for start in range(first, end, step):
            rows = np.arange(start, min(start + step, end))
            kept = np.ones(len(rows), np.bool_)
            if groups:
                kept = _matching(selected.fields, gather, rows, groups)
            if split:
                # Membership is part of the stored order, and may never change.
                place = (permutation.hash64(_SPLIT_KEY, rows) >> np.uint64(11)) / 2**53
                kept &= (split[0] <= place) & (place < split[1])
            yield start, kept


def _columns(groups: list[list[Condition]]) -> list[str]:
    return list(dict.fromkeys(column for group in groups for column, _, _ in group))


def _matching(
    fields: list[pa.Field], gather: Gather, rows: Indices, groups: list[list[Condition]]
) -> Array:
    """Columns go by number here, so that no name can be mistaken for a path or for the index."""
    numbers = {name: str(number) for number, name in enumerate(_columns(groups))}
    arrays = map(_comparable, fields, gather.take(rows))
    chunk = pa.table([*arrays, np.arange(len(rows))], names=[*numbers.values(), "index"])
    renamed = [[(numbers[column], op, value) for column, op, value in group] for group in groups]
    kept = np.zeros(len(rows), np.bool_)
    try:
        kept[chunk.filter(pq.filters_to_expression(renamed))["index"].to_numpy()] = True
    except (pa.ArrowException, TypeError, OverflowError) as error:
        kinds = ", ".join(f"{field.name!r} is {field.type}" for field in fields)
        reason = str(error).splitlines()[0]
        raise OptionError(
            f"A filter's value does not fit its column ({kinds}): {reason}."
        ) from error
    return kept


def _comparable(column: pa.Field, array: pa.Array) -> pa.Array:
    array, stats = nesting.plain(array), ColumnStats.of(column)
    if stats and stats.classes is not None:
        return pc.if_else(pc.equal(array, -1), pa.scalar(None, array.type), array)
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def _parse(text: str, table: AnyTable) -> list[list[Condition]]:
    if len(text) > MAX_FILTER_BYTES:
        raise LimitError(
            f"The filters take over {human(MAX_FILTER_BYTES)}. Filter on a flag column."
        )
    groups = filters.decode(text)
    if sum(map(len, groups)) > MAX_CONDITIONS:
        raise LimitError(f"The filters have over {MAX_CONDITIONS} conditions. Join some with 'in'.")
    for column in _columns(groups):
        if column not in table.schema.names:
            raise OptionError(
                f"filters names no column {column!r}. {choices(column, table.schema.names)}"
            )
        stats = ColumnStats.of(table.schema.field(column))
        if stats and (stats.children or stats.bfloat16):
            raise OptionError(f"filters takes columns of single values, which {column!r} is not.")
    return [[_with_codes(condition, table.schema) for condition in group] for group in groups]


def _with_codes(condition: Condition, schema: pa.Schema) -> Condition:
    """On an encoded column, text stands for classes and numbers for their codes."""
    column, op, value = condition
    stats = ColumnStats.of(schema.field(column))
    values = value if isinstance(value, list) else [value]
    names = [name for name in values if name is not None]
    if not values:
        return column, op, pa.array([], nesting.plain_type(schema.field(column).type))
    if not stats or not stats.classes or {type(name) for name in names} not in ({str}, {bool}):
        return condition
    if op in _ORDERINGS:
        kept = [i for i, name in enumerate(stats.classes) if _ORDERINGS[op](str(name), str(value))]
        return column, "in", pa.array(kept, pa.int64())
    codes: dict[Any, int | None] = {name: code for code, name in enumerate(stats.classes)}
    for missing in set(names) - codes.keys():
        known = choices(str(missing), map(str, stats.classes))
        raise OptionError(f"Column {column!r} has no class {missing!r}. {known}")
    found = [codes.get(name) for name in values]
    return column, op, found if isinstance(value, list) else found[0]
