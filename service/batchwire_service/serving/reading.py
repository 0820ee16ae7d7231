"""`Reading`: from the positions of one Read to its rows, and what gathers them.

A trainer runs its own plan and sends the picks, so a position is a place among those. A Read by
runs, and the status page, have the same plan run here.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import LARGE_FRAME_BYTES, LARGEST_BODY
from batchwire_proto.nesting import Indices
from batchwire_proto.order import grouped
from batchwire_proto.order.picks import Picks
from batchwire_proto.order.plan import Extent, check_order, plan_of
from batchwire_service.datasets.view import View
from batchwire_service.serving import mixing
from batchwire_service.tables.base import Check, Gather, Locate


class FrameRows(NamedTuple):
    """Consecutive picks that one gather has. `framing` cuts them into the rows of frames.

    Attributes:
        rows: Their numbers in `gather`.
        ids: Their numbers in the whole dataset, which differ on a shard.
        size: About their bytes, once they are one frame's.
    """

    rows: Indices
    ids: Indices
    picks: Picks
    gather: Gather
    size: int = 0

    def part(self, start: int, stop: int, size: int) -> "FrameRows":
        some = slice(start, stop)
        return FrameRows(self.rows[some], self.ids[some], self.picks[some], self.gather, size)


@dataclass
class Reading:
    """The rows that one Read asks for.

    Attributes:
        view: The first source's view. The frames of any other sources are alike.
        order: Keys the rows' seeds.
        picks_at: Gives the picks of the runs of positions that have these starts and lengths.
        is_intact: False once the files behind the rows have been written to.
        working_bytes: The memory that finding and gathering rows takes, besides the frames.
        slab_bytes: How many bytes of rows should be located together, at the least.
        dense_bytes: For several sources, what `mixing.dense_bytes` gives.
    """

    view: View
    order: pb.Order
    picks_at: Callable[[Indices, Indices], Picks]
    locate: Callable[[Picks], Iterable[FrameRows]]
    is_intact: Callable[[], bool]
    working_bytes: int = 0
    frame_bytes: int = LARGE_FRAME_BYTES
    slab_bytes: int = 0
    dense_bytes: list[int] | None = None

    @classmethod
    def of_first_rows(cls, view: View) -> Self:
        """Reads an unfiltered view from its start. Stream mode then fills no window."""

        def locate(picks: Picks) -> list[FrameRows]:
            return [FrameRows(picks.indices, picks.indices, picks, view.columns)]

        def plan(starts: Indices, lengths: Indices) -> Picks:
            return Picks(nesting.expand(starts, lengths))

        return cls(view, pb.Order(), plan, locate, view.table.stored.is_intact)

    @classmethod
    def in_order(cls, view: View, order: pb.Order, check: Check) -> Self:
        """Reads a view by the positions of an order, whose plan is run here."""
        check_order(order)
        table = view.table
        measure = table.lengths(order, view.columns, check) if order.group_by else None

        def lengths(epoch: int, indices: Indices) -> Indices:
            laps = np.full(len(indices), epoch - order.epoch)
            return measure(Picks(indices, laps)) if measure else indices

        planned = plan_of(order, Extent(table.rows, lengths, table.groups), check)

        def plan(starts: Indices, lengths: Indices) -> Picks:
            picks = planned(nesting.expand(starts, lengths))
            return picks if table.repeats_rows else replace(picks, places=None)

        sorting = grouped.sorting_bytes(order.group_rows, table.rows) if order.group_by else 0
        locate = partial(_located, table.locator(order, view.columns, check), 0)
        return cls(view, order, plan, locate, table.stored.is_intact, sorting)

    @classmethod
    def of_picks(
        cls,
        request: pb.ReadRequest,
        picks: Picks,
        views: dict[int, View],
        memory: int,
        check: Check,
    ) -> Self:
        """Reads the rows that a request picks. `views` has each source's view by its number.

        Args:
            memory: The server's limit, of which several sources take a small share.
        """
        check_order(request.order)
        _check_picks(picks, views, request.sources)

        def plan(starts: Indices, lengths: Indices) -> Picks:
            return picks[starts[0] : starts[-1] + lengths[-1]].widened()

        members = {
            number: mixing.ReadSource(view, _order_of(request, number), source.first_row)
            for number, view in views.items()
            for source in [request.sources[number]]
        }
        view, order, first_row = next(iter(members.values()))
        frame_bytes = min(request.picks.frame_bytes or LARGE_FRAME_BYTES, LARGE_FRAME_BYTES)
        if len(members) == 1:
            located = order if request.picks.follow_order else _unshuffled(order)
            locate = partial(_located, view.table.locator(located, view.columns, check), first_row)
            return cls(view, order, plan, locate, view.table.stored.is_intact, 0, frame_bytes)
        slab, dense = mixing.slab_bytes(len(views), memory), mixing.dense_bytes([*views.values()])

        def mixed(picks: Picks) -> list[FrameRows]:
            gather = mixing.MixedGather(members, picks, slab, dense)
            return [FrameRows(np.arange(len(picks)), gather.ids, picks, gather)]

        # The gather checks the files itself, once for each slab.
        working = 2 * max(slab, LARGEST_BODY)
        return cls(view, order, plan, mixed, lambda: True, working, frame_bytes, slab, dense)


def _located(locate: Locate, first_row: int, picks: Picks) -> Iterator[FrameRows]:
    for rows, gather in locate(picks):
        yield FrameRows(rows, rows + first_row if first_row else rows, picks[: len(rows)], gather)
        picks = picks[len(rows) :]


def _order_of(request: pb.ReadRequest, source: int) -> pb.Order:
    order = copy.copy(request.order)
    order.seed = request.sources[source].seed
    return order


def _unshuffled(order: pb.Order) -> pb.Order:
    return pb.Order(seed=order.seed, epoch=order.epoch, group_by=order.group_by)


def _has_columns_of(view: View, other: View) -> bool:
    return view.types == other.types and (
        view.schema.equals(other.schema) or view.schema.types == other.schema.types
    )


def _check_picks(picks: Picks, views: dict[int, View], sources: Sequence[pb.Source]) -> None:
    sizes = np.zeros(len(sources), np.int64)
    sizes[list(views)] = [view.table.rows for view in views.values()]
    if (picks.indices >= (sizes[0] if picks.sources is None else sizes.take(picks.sources))).any():
        raise OptionError("The picks do not lie within their selection's rows.")
    if any(source.first_row >= 2**62 for source in sources):
        raise OptionError("The picks have too large a first row.")
    first, *others = views.values()
    if others and any(
        view.staging or view.table.groups or not _has_columns_of(view, first)
        for view in views.values()
    ):
        raise OptionError(
            "Sources can share a Read only if they have the same types, and none is streamed or "
            "has a stage. Make a Read for each."
        )
