"""What the positions of a Read stand for: places in an epoch, or rows that a client picked."""

from typing import NamedTuple, Self

import numpy as np

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.frames import LARGE_FRAME_BYTES
from batchwire_proto.nesting import Indices
from batchwire_proto.order import sequence
from batchwire_proto.steps import Runs
from batchwire_service.datasets.view import View
from batchwire_service.tables.base import Check, Locate


class Numbering(NamedTuple):
    """Gives the rows at a Read's positions, and what keys their seeds.

    Attributes:
        picks: If set, a position is an index into these.
        first_row: What the whole dataset calls this server's row 0.
    """

    view: View
    locate: Locate
    picks: "Picks | None" = None
    first_row: int = 0

    @classmethod
    def of(cls, view: View, order: pb.Order, picks: "Picks | None", check: Check) -> Self:
        sequence.check(order)
        if picks is None:
            return cls(view, view.table.order(order, view.columns, check))
        unshuffled = view.table.order(pb.Order(), view.columns, check)
        return cls(view, lambda at: unshuffled(picks.indices[at]), picks, picks.first_row)

    def laps(self, positions: Indices) -> Indices:
        """For each position, how many epochs past that of the order it is in."""
        if self.picks is None:
            return positions // self.view.table.rows
        return self.picks.laps[positions] if len(self.picks.laps) else np.zeros_like(positions)

    def places(self, positions: Indices) -> Indices | None:
        """Where in its epoch each is, if seeds follow that and not the row's number."""
        if self.picks is None:
            return positions % self.view.table.rows if self.view.table.repeats_rows else None
        return self.picks.places[positions] if len(self.picks.places) else None


class Picks(NamedTuple):
    """The fields of the message of this name."""

    indices: Indices
    laps: Indices
    places: Indices
    first_row: int
    frame_bytes: int

    @classmethod
    def of(cls, given: pb.Picks, rows: int) -> Self:
        fields = given.indices, given.laps, given.places
        if len(fields[0]) % 8 or not {0, len(fields[0])} >= set(map(len, fields)):
            raise OptionError("The picks must be arrays of int64, each as long or else empty.")
        indices, laps, places = (np.frombuffer(each, "<i8") for each in fields)
        if len(indices) and not 0 <= indices.min() <= indices.max() < rows:
            raise OptionError(f"The picks do not lie within the selection's {rows} rows.")
        if laps.min(initial=0) < 0 or given.first_row >= 2**62:
            raise OptionError("The picks have a negative lap, or too large a first row.")
        frame_bytes = min(given.frame_bytes or LARGE_FRAME_BYTES, LARGE_FRAME_BYTES)
        return cls(indices, laps, places, given.first_row, frame_bytes)

    @property
    def runs(self) -> list[Runs]:
        return [Runs(0, len(self.indices))] if len(self.indices) else []
