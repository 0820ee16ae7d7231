"""The batch that one rank gets at one step, worked out as a stream would."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import column_stats, filters, nesting, origins, splits
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Indices
from batchwire_proto.order.grouped import MAX_GROUP_ROWS
from batchwire_proto.order.plan import ORDER_VERSION
from batchwire_proto.steps import Runs, Steps
from batchwire_service.api import preview
from batchwire_service.api.http import problems
from batchwire_service.api.http.models import Batch, LocatedBatch, Place
from batchwire_service.cache import mapping
from batchwire_service.core.errors import DataError
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.datasets.view import View
from batchwire_service.serving.producer import Producer
from batchwire_service.serving.reading import Reading
from batchwire_service.tables.base import Check

_MAX_BATCH_SIZE = 65_536
# Limits on weight. In `preview`, a byte of text weighs 1, and a number 8.
_MAX_ANSWER, _MAX_VALUE, _MIN_VALUE = 2**19, 2**14, 64
# The memory for the answer's values, and for each of its ids, as Python objects and as JSON.
_VALUES_BYTES, _ID_BYTES = 8 * 2**20, 128
_SELECTING_SECONDS = 5
# Origins are given for so many rows, for so many documents of each, and for so many in all.
_MAX_TRACED_ROWS, _MAX_DOCUMENTS, _MAX_ORIGINS = 1024, 64, 4096
_TRACED_AT_ONCE, _ORIGIN_BYTES = 64, 2**10


class Query(BaseModel):
    """The arguments of `Dataset` and `Loader`. An unknown one is refused, as it may be a typo."""

    model_config = ConfigDict(extra="forbid")

    batch_size: int = Field(ge=1, le=_MAX_BATCH_SIZE)
    step: int = Field(0, ge=0)
    epoch: int = Field(0, ge=0, lt=2**64)
    seed: int = Field(0, ge=0, lt=2**64)
    shuffle: bool = False
    rank: int = Field(0, ge=0)
    world_size: int = Field(1, ge=1, lt=2**32)
    drop_last: bool = False
    columns: list[str] = Field([], description="Repeat it for each column. The default is all.")
    filters: str | None = Field(None, description='JSON, such as [["label", "in", [1, 2]]].')
    split: str | None = Field(None, description="A start and a stop, such as 0,0.9.")
    split_by: str | None = Field(None, description="A column whose equal values stay together.")
    weights: str | None = Field(None, description="A number column to draw rows by.")
    balance: str | None = Field(None, description="A column whose classes come equally often.")
    augment: bool = False
    group_by_length: str | None = Field(None, description="A column, or true for the ragged one.")
    group_rows: int = Field(65_536, ge=1, le=MAX_GROUP_ROWS)
    limit: int = Field(16, ge=0, le=1024, description="The most rows to give values for.")


class Step(NamedTuple):
    """One batch, and the producer that makes its values.

    Attributes:
        head: The positions of its first `limit` rows, whose values are shown.
    """

    located: LocatedBatch
    producer: Producer
    head: Runs


def as_json(catalog: Catalog, name: str, query: Query, check: Check) -> str:
    with locate(catalog, name, query, check, _VALUES_BYTES * bool(query.limit)) as step:
        rows, summarised = _values(step.producer, step.head)
        omitted = len(step.located.row_ids) - len(rows)
        return Batch(
            **dict(step.located), rows=rows, omitted_rows=omitted, summarised=summarised
        ).model_dump_json()


@contextlib.contextmanager
def locate(
    catalog: Catalog, name: str, query: Query, check: Check, extra_bytes: int = 0
) -> Iterator[Step]:
    """Finds the rows of the batch that `query` names.

    The memory of the row ids and origins, and `extra_bytes` more, is claimed until the block ends.
    """
    if (shard := catalog.find(name).shard) and shard.total > 1:
        raise DataError(
            f"This server is shard {shard}, and a trainer's batch has rows of every shard. "
            "See it with Loader.batch_at, on a Dataset that has the addresses of all."
        )
    selection = pb.Selection(
        dataset=name,
        columns=query.columns,
        filters=_filters(query.filters),
        split=splits.message(_split(query.split), query.split_by),
        split_by=query.split_by,
        weights=query.weights,
        balance=query.balance,
        augment=query.augment,
    )
    view = catalog.view(selection, _SELECTING_SECONDS)
    steps = _steps(view, query)
    run = steps.run(query.step)
    order = pb.Order(
        version=ORDER_VERSION,
        shuffle=query.shuffle,
        seed=query.seed,
        epoch=query.epoch,
        group_by=_grouping_column(view, query.group_by_length),
        group_rows=query.group_rows,
    )
    reading = Reading.in_order(view, order, check)
    producer = Producer(reading, catalog.budget, check)
    needed = reading.working_bytes + _ID_BYTES * run.length + extra_bytes
    needed += _ORIGIN_BYTES * min(_MAX_ORIGINS, _MAX_DOCUMENTS * run.length)
    with catalog.budget.claim(needed, "Showing a batch"), problems.recorded(view):
        row_ids = producer.row_ids(run)
        lines, omitted = _origins(view, row_ids[:_MAX_TRACED_ROWS])
        located = LocatedBatch(
            origins=lines.to_pylist(),
            omitted_origins=omitted,
            dataset=view.name,
            fingerprint=view.dataset.fingerprint,
            steps=len(steps),
            row_ids=row_ids.tolist(),
            repeated=steps.repeats_last and query.step == steps.full,
        )
        yield Step(located, producer, Runs(run.start, min(run.length, query.limit)))


def _origins(view: View, rows: Indices) -> tuple[pa.Table, list[int]]:
    """The origins of these rows, and for each row how many of its documents had no room."""
    most, pieces, omitted = min(_MAX_DOCUMENTS, _MAX_ORIGINS // len(rows)), [], []
    with mapping.Guard(view.table.stored.is_intact):
        for start in range(0, len(rows), _TRACED_AT_ONCE):
            found = view.table.origins(rows[start : start + _TRACED_AT_ONCE])
            pieces.append(pc.list_slice(found, 0, most))
            omitted += np.maximum(nesting.unnest(found)[0] - most, 0).tolist()
    return origins.lines(pa.concat_arrays(pieces), pa.repeat(view.name, len(rows))), omitted


def _values(producer: Producer, run: Runs) -> tuple[list[dict[str, Any]], list[Place]]:
    """The values of as many rows as fit in the answer, and the places of those only described."""
    # However many columns there are, one row fits in the answer.
    max_value = max(_MIN_VALUE, min(_MAX_VALUE, _MAX_ANSWER // len(producer.view.schema)))
    rows, places, room = list[dict[str, Any]](), list[Place](), _MAX_ANSWER
    with producer.batches(run) as pieces:
        for piece in pieces:
            shown = preview.abridged(piece, max_value, room)
            places += [Place(row=len(rows) + row, column=name) for row, name in shown.summarised]
            rows += shown.rows
            if (room := room - shown.weight) <= 0:
                break
    return rows, places


def _steps(view: View, query: Query) -> Steps:
    if query.rank >= query.world_size:
        raise OptionError(f"rank is {query.rank}, but must be below world_size {query.world_size}.")
    steps = Steps(view.table.rows, query.batch_size, query.rank, query.world_size, query.drop_last)
    if query.step >= len(steps):
        raise OptionError(
            f"There is no step {query.step}: an epoch of these {view.table.rows:,} rows has "
            f"{len(steps):,} steps, counted from 0."
        )
    return steps


def _filters(text: str | None) -> str | None:
    """Rewrites filters as a client sends them, so that both share one computed selection."""
    if text is None:
        return None
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        is_flat = isinstance(json.loads(text)[0][0], str)
        text = f"[{text}]" if is_flat else text
    return filters.encode(filters.decode(text))


def _split(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        start, stop = map(float, text.split(","))
        if 0 <= start <= stop <= 1:
            return start, stop
    raise OptionError(f"split must be a range within 0 to 1, such as 0,0.9, not {text!r}.")


def _grouping_column(view: View, given: str | None) -> str | None:
    if given is None or given in view.table.schema.names:
        return given
    if given.lower() != "true":
        return None if given.lower() == "false" else given
    ragged = column_stats.ragged(view.schema)
    if len(ragged) != 1:
        raise OptionError(
            f"group_by_length=true needs just one ragged column. {choices('', ragged)}"
        )
    return ragged[0]
